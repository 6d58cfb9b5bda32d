//! What programs rely on in the HTTP API.

mod audit;
mod document;
mod pages;
mod repeats;

use serde_json::json;

use crate::support::{Host, MIB, Nbd, noise, wait_until};

/// A data frame of the image stream.
fn frame(offset: u64, data: &[u8]) -> Vec<u8> {
    let length = data.len() as u32;
    [&1_u32.to_le_bytes()[..], &length.to_le_bytes(), &offset.to_le_bytes(), data].concat()
}

const END: [u8; 16] = 2_u128.to_le_bytes();

#[test]
fn every_error_has_a_status_and_a_code() {
    let host = Host::start();
    host.create("disk", "1M");
    let volume = |name, size_bytes: i64| Some(json!({"name": name, "size_bytes": size_bytes}));
    let relative = Some(json!({"protocol": "nbd", "socket": "relative.nbd"}));
    for (method, path, body, status, code) in [
        ("POST", "/v1/volumes", volume("disk", 4096), 409, "exists"),
        ("POST", "/v1/volumes", volume("Bad Name", 4096), 400, "invalid"),
        ("POST", "/v1/volumes", volume("new", -1), 400, "invalid"),
        ("POST", "/v1/volumes", volume("new", i64::MAX), 400, "invalid"),
        ("POST", "/v1/volumes", None, 400, "invalid"),
        ("PUT", "/v1/volumes", None, 400, "invalid"),
        ("GET", "/v1/volumes/absent", None, 404, "not_found"),
        ("GET", "/v1/volumes/absent/image", None, 404, "not_found"),
        ("GET", "/v1/volumes/disk/diff/absent", None, 404, "not_found"),
        ("GET", "/v2/volumes", None, 404, "not_found"),
        ("DELETE", "/v1/volumes/disk", None, 409, "in_use"),
        ("DELETE", "/v1/volumes/disk/attachments?soket=/misspelt", None, 400, "invalid"),
        ("POST", "/v1/volumes/disk/attachments", relative, 400, "invalid"),
    ] {
        let (found, reply) = host.api().call(method, path, body);
        assert_eq!((found, &reply["error"]["code"]), (status, &json!(code)), "{path}: {reply}");
        assert!(!reply["error"]["message"].as_str().unwrap().is_empty());
    }
    assert_eq!(host.names(), ["disk"]);
}

#[test]
fn only_a_whole_image_stream_makes_a_volume() {
    let mut host = Host::start();
    let path = format!("/v1/volumes/disk/image?size_bytes={MIB}");
    let data = frame(4096, &noise(1, 4096));
    let put = |host: &Host, length: usize, body: &[u8]| {
        let mut api = host.api();
        api.send("PUT", &path, length, body);
        api
    };
    let past_end = [frame(MIB, &[1; 512]), END.into()].concat();
    let unaligned = [frame(1, &[1; 512]), END.into()].concat();
    for bad in [data.clone(), past_end, unaligned, noise(2, 4096), frame(0, &[1; 2 << 20])] {
        let (status, reply) = put(&host, bad.len(), &bad).receive();
        assert_eq!((status, &reply["error"]["code"]), (400, &json!("invalid")), "{reply}");
    }
    // More than a socket holds, so the host is storing it when it is killed or the client leaves.
    let start = data.repeat(1000);
    let _unfinished = put(&host, 2 * start.len(), &start);
    assert!(host.names().is_empty());
    host.restart();
    drop(put(&host, 2 * start.len(), &start));
    let _unfinished = put(&host, 2 * start.len(), &start);
    host.stop();
    host.restart();
    assert!(host.names().is_empty());

    let whole = [&data[..], &END].concat();
    assert_eq!(put(&host, whole.len(), &whole).receive().0, 200);
    assert_eq!(put(&host, start.len(), &start).receive().0, 409);
    assert!(host.contents("disk")[4096..8192] == noise(1, 4096));
    host.run(&["fsck"]);
}

#[test]
fn a_client_that_hangs_up_leaves_an_attachment_whole_or_absent() {
    let host = Host::start();
    host.run(&["create", "disk", "--size", "1M"]);
    let (path, socket) = ("/v1/volumes/disk/attachments", host.nbd_socket("disk"));
    let attach = json!({"protocol": "nbd", "socket": socket});
    let text = attach.to_string();
    let mut api = host.api();
    for round in 0..50 {
        let mut impatient = host.api();
        match round % 2 {
            0 => impatient.send("POST", path, text.len(), text.as_bytes()),
            _ => impatient.send("DELETE", path, 0, b""),
        }
        std::thread::sleep(std::time::Duration::from_micros(round * 20));
        drop(impatient);
        // The abandoned request may still take effect, between any two of these.
        wait_until("the socket serves", || {
            api.post(path, attach.clone());
            Nbd::connect(&socket).is_ok()
        });
        wait_until("the volume is detached", || {
            assert!(matches!(api.call("DELETE", path, None).0, 200 | 404));
            !socket.exists() && api.get("/v1/volumes/disk")["attachments"] == json!([])
        });
    }
}
