//! The fixed limits, against a host whose memory and processor time are capped.

use std::io::Write;

use super::{Service, connect, rest_of};
use crate::support::{self, MIB, assert_contains};

/// A host that dies if it takes more than 1 GiB of private memory, stacks included, or 100 s of processor.
pub fn capped() -> Service {
    let service = Service::start(&["--memory=64M"]);
    let pid = format!("--pid={}", service.pid());
    support::run(service.tool("prlimit").args([&pid, "--data=1073741824", "--cpu=100"]));
    service
}

#[test]
fn the_api_takes_what_is_at_a_limit_and_refuses_what_is_past_it() {
    let service = capped();
    let [longest, too_long] = [63, 64].map(|length| "a".repeat(length));
    service.run(&["create", &longest, "--size=256T"]);
    service.run(&["checkpoint", &longest, &longest]);
    let (admin, tenant) = (service.issue(&["--admin"]), service.issue(&[&longest]));
    let create = |name: &str, size: u64| {
        format!(r#"POST /v1/volumes {{"name":"{name}","size_bytes":{size}}}"#)
    };
    let checkpoint = |label: &str, padding| {
        format!(
            r#"POST /v1/volumes/{longest}/checkpoints {{"label":"{label}"}}{}"#,
            " ".repeat(padding)
        )
    };
    assert_eq!(service.call(tenant.bearer(), &checkpoint("padded", 63 << 10)).0, 200);
    for (token, request, cause) in [
        (&admin, create("disk", (256 << 40) + 1), "256 TiB"),
        (&admin, create("disk", u64::MAX), "256 TiB"),
        (&admin, create("disk", 0), "from 1 byte"),
        (&admin, create(&too_long, 1), "3 to 63"),
        (&admin, create("ab", 1), "3 to 63"),
        (&tenant, checkpoint(&too_long, 0), "1 to 63"),
        (&tenant, checkpoint("padded", 64 << 10), "64 KiB"),
        (&admin, checkpoint("padded", 2 << 20), "limit"),
    ] {
        let (status, reply) = service.call(token.bearer(), &request);
        assert!(status == 400 && reply.contains(cause), "{cause}: {reply}");
    }
    for port in [service.api, service.s3] {
        for headers in ["a: b\r\n".repeat(257), format!("a: {}\r\n", "b".repeat(256 << 10))] {
            let request = format!("GET / HTTP/1.1\r\nhost: a\r\n{headers}\r\n");
            assert_contains(&rest_of(&mut connect(port, request.as_bytes())), "HTTP/1.1 431");
        }
    }
    // A body without end is cut off.
    let head = format!(
        "POST /v1/volumes/{longest}/checkpoints HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {}\r\n\
         content-length: 9000000000000\r\n\r\n",
        tenant.bearer()
    );
    let mut endless = connect(service.api, head.as_bytes());
    support::wait_until("the host hangs up", || endless.write_all(&[b' '; 1 << 20]).is_err());
    assert_eq!(service.names().len(), 3);
}

#[test]
fn s3_takes_what_is_at_a_limit_and_refuses_what_is_past_it() {
    let service = capped();
    service.run(&["create", "vol", "--files"]);
    let token = service.issue(&["vol"]);
    let upload = service.keys(&token).connect().begin_upload("/vol/key");
    let key = |length: usize| {
        format!("{}/", "k".repeat(255)).repeat(3) + "d/" + &"k".repeat(length - 770)
    };
    let metadata = |length| format!("PUT /vol/key\nx-amz-meta-a:{}", "m".repeat(length));
    let part = |number| format!("PUT /vol/key?partNumber={number}&uploadId={upload}");
    for (at, past, code) in [
        (format!("PUT /vol/{}", key(1024)), format!("PUT /vol/{}", key(1025)), "KeyTooLongError"),
        (
            format!("PUT /vol/{}", "n".repeat(255)),
            format!("PUT /vol/{}", "n".repeat(256)),
            "KeyTooLongError",
        ),
        (metadata(2047), metadata(2048), "MetadataTooLarge"),
        (part(10_000), part(10_001), "InvalidArgument"),
    ] {
        assert_eq!(service.s3(&token, &at, b"x").0, 200, "{code}");
        assert_contains(&service.s3(&token, &past, b"x").1, code);
    }
    let xml = vec![b' '; (4 << 20) + 1];
    assert_contains(&service.s3(&token, "POST /vol?delete=", &xml).1, "MaxMessageLengthExceeded");
    let mut client = service.keys(&token).connect();
    client.start("PUT /vol/huge", (5 << 30) + 1, b"").unwrap();
    assert_contains(&rest_of(&mut client.into_socket()), "EntityTooLarge");
}

#[test]
fn nbd_and_mounts_take_what_is_at_a_limit_and_refuse_what_is_past_it() {
    let service = capped();
    let mut disk = service.create("disk", "1G");
    disk.write(0, &vec![7; 32 << 20]).unwrap();
    assert_eq!(disk.read(0, 32 << 20).unwrap().last(), Some(&7));
    for length in [511, (32 << 20) + 512, 1 << 30] {
        assert_eq!(disk.read(0, length).unwrap_err().raw_os_error(), Some(libc::EINVAL));
    }
    disk.send(support::NbdCommand::Write, 0, 0, 33 * MIB, b"").unwrap();
    disk.receive().unwrap_err();
    let huge_option =
        [&[0, 0, 0, 3][..], b"IHAVEOPT", &[0, 0, 0, 7], &u32::MAX.to_be_bytes()].concat();
    assert_contains(&rest_of(&mut connect(service.nbd, &huge_option)), "NBDMAGIC");

    let _mount = service.mounted(["a"]);
    service.python(
        r#"
import errno, fcntl, os
def limited(act, most, code):
    act(most)
    try:
        act(most + 1)
    except OSError as error:
        assert error.errno == code, error
    else:
        raise AssertionError(most)
limited(lambda length: os.mkdir("a/" + "n" * length), 255, errno.ENAMETOOLONG)
limited(lambda length: os.symlink("t" * length, f"a/{length}"), 4095, errno.ENAMETOOLONG)
file = os.open("a/file", os.O_CREAT | os.O_RDWR)
limited(lambda length: os.setxattr(file, "user.0", b"v" * length), 60 << 10, errno.ENOSPC)
limited(lambda count: [os.setxattr(file, f"user.{n}", b"") for n in range(count)], 256, errno.ENOSPC)
limited(lambda count: [fcntl.lockf(file, fcntl.LOCK_EX, 1, 2 * n) for n in range(count)], 1024, errno.ENOLCK)
"#,
    );
}
