//! `--listen`, and the command line through COPPICE_URL.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use crate::support::{self, Cluster, Host, PATIENCE, assert_contains, noise};
use crate::tcp::TcpHost;

#[test]
fn commands_and_streams_work_over_tls_and_on_loopback_without() {
    let host = TcpHost::start();
    let ((_, admin), image) = (host.token(&["--admin"]), noise(1, 24 << 20));
    fs::write(host.path("image"), &image).unwrap();
    for (name, url) in [("secure", host.url("https")), ("plain", host.url("http") + "/")] {
        let run = |arguments: &[&str]| {
            support::run(host.remote(&format!("{admin}\r\n"), arguments).env("COPPICE_URL", &url))
        };
        run(&["import", name, "image"]);
        run(&["checkpoint", name, "one"]);
        run(&["export", name, "copy"]);
        assert!(fs::read(host.path("copy")).unwrap() == image);
        assert_contains(&run(&["diff", &format!("{name}@one"), name]), "0 range(s)");
        run(&["fsck"]);
    }
    let (_, tenant) = host.token(&["plain"]);
    let import = |token| support::fail(&mut host.remote(token, &["import", "new", "image"]));
    assert_contains(&import(&tenant), "needs an admin token");
    assert_contains(&import("wrong"), "wrong or revoked");
    assert_contains(&import(""), "needs COPPICE_TOKEN");
    let untrusting = support::fail(host.remote(&admin, &["list"]).env_remove("COPPICE_CA"));
    assert_contains(&untrusting, "COPPICE_CA");
}

#[test]
fn off_loopback_only_tls_is_served() {
    let host = TcpHost::start_on("0.0.0.0", &[]);
    host.run(&["create", "disk", "--size", "1M"]);
    let (_, token) = host.token(&["disk"]);
    let (status, body) = host.curl(&host.url("http"), &token, "GET /v1/volumes");
    assert_eq!(status, 400);
    assert_contains(&body, "needs TLS");
    assert_eq!(host.curl(&host.url("https"), &token, "GET /v1/volumes").0, 200);

    let export = format!("disk/{token}");
    let plain = support::fail(host.tool("qemu-img").args(["info", &host.nbd_uri(&export)]));
    assert_contains(&plain, "needs TLS");
    support::run(host.qemu_io(&export).args(["-c", "write 0 4k"]));

    let wildcard = format!("http://0.0.0.0:{}", host.ports()[0]);
    let unsent = support::fail(host.remote(&token, &["list"]).env("COPPICE_URL", wildcard));
    assert_contains(&unsent, "in plain text");
}

#[test]
fn without_a_certificate_only_loopback_is_served() {
    let host = Host::start_with(&["--listen=127.0.0.1:0", "--nbd=127.0.0.1:0"]);
    for option in ["--listen=0.0.0.0:0", "--nbd=0.0.0.0:0"] {
        assert_contains(&host.fail(&["serve", "--data=other", option]), "so it needs TLS");
    }
}

#[test]
fn users_get_the_operators_certificate_while_hosts_keep_theirs() {
    let cluster = Cluster::start();
    let first = TcpHost::join(&cluster, &[]);
    first.run(&["cluster", "init", "--secrets=own"]);
    let path = |name: &str| first.path(&format!("own/{name}")).display().to_string();
    let [chain, key, ca] = ["host.crt", "host.key", "ca.crt"].map(path);
    let second = TcpHost::join(&cluster, &["--tls-cert", &chain, "--tls-key", &key]);
    let (_, admin) = first.token(&["--admin"]);
    support::fail(&mut second.remote(&admin, &["list"]));
    support::run(second.remote(&admin, &["list"]).env("COPPICE_CA", &ca));
    second.create("disk", "1M").write(0, &[7; 512]).unwrap();
    first.run(&["checkpoint", "disk", "forwarded"]);

    let serve =
        |key| first.fail(&["serve", "--data=other", "--tls-cert", &chain, "--tls-key", key]);
    assert_contains(&serve("own/node.key"), "its own key");
    assert_contains(&serve("own/ca.crt"), "holds no private key");
}

#[test]
fn silent_clients_are_dropped_and_do_not_hold_up_a_stop() {
    let mut host = TcpHost::start();
    let connect = |port, first: &[u8]| {
        let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(first).map(|()| stream).unwrap()
    };
    let [api, nbd] = host.ports();
    for mut stream in [&b""[..], b"\x16\x03", b"GET /v1/vol"].map(|first| connect(api, first)) {
        stream.read_to_end(&mut Vec::new()).unwrap();
    }
    let _waiting = [connect(api, b"GET"), connect(nbd, b"")];
    host.stop();
    assert!(!host.log().contains("abandoning"));
}

#[test]
fn revoking_a_token_cuts_its_export_short() {
    let host = TcpHost::start();
    fs::write(host.path("image"), noise(2, 48 << 20)).unwrap();
    host.run(&["import", "disk", "image"]);
    let (id, token) = host.token(&["disk", "--read-only"]);
    let mut stream = TcpStream::connect(("127.0.0.1", host.ports()[0])).unwrap();
    let head = format!("GET /v1/volumes/disk/image HTTP/1.1\r\nauthorization: Bearer {token}");
    write!(stream, "{head}\r\nhost: a\r\n\r\n").unwrap();
    let (mut piece, mut received_bytes) = (vec![0; 32 << 10], 0);
    stream.read_exact(&mut piece).unwrap();
    host.run(&["token", "revoke", &id]);
    support::wait_until("the stream ends", || {
        let bytes = stream.read(&mut piece).unwrap_or(0);
        received_bytes += bytes;
        bytes == 0
    });
    assert!(received_bytes < 47 << 20);
}
