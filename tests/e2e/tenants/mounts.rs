//! The connections of tokens' mounts.

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use super::{Service, connect, rest_of};
use crate::support::{self, Host, Mount, assert_contains, noise};

/// The reply's head, and the connection.
fn upgrade(address: SocketAddr, bearer: &str, more_headers: &str) -> (String, TcpStream) {
    let request = format!(
        "GET /v1/volumes/vol/files HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {bearer}\r\n\
         connection: upgrade\r\nupgrade: {}\r\n{more_headers}\r\n",
        coppice_files::protocol::NAME
    );
    let (mut stream, mut head, mut byte) = (connect(address, request.as_bytes()), Vec::new(), [0]);
    while !head.ends_with(b"\r\n\r\n") {
        stream.read_exact(&mut byte).unwrap();
        head.extend(byte);
    }
    (String::from_utf8(head).unwrap(), stream)
}

#[test]
fn a_mount_comes_back_past_the_limit_on_connections_and_a_new_one_stays_out() {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let mut host = Host::start_with(&[&format!("--listen={address}")]);
    host.run(&["create", "vol", "--files"]);
    let bearer = host.json(&["token", "create", "vol"])["token"].as_str().unwrap().to_owned();
    let mount = |host: &Host| {
        let mut command = host.command(&["mount", "vol"]);
        command.env("COPPICE_URL", format!("http://{address}")).env("COPPICE_TOKEN", &bearer);
        command
    };
    let _mount = Mount::start(&mut mount(&host), host.path("a"));
    host.shell("echo old > a/file; sync a/file; $COPPICE limit vol --connections 1");
    host.restart();
    host.shell("echo new > a/file; $COPPICE checkpoint vol after; mkdir c");
    let _checkpoint = host.mount("vol@after", "b", &[]);
    assert_eq!(fs::read_to_string(host.path("b/file")).unwrap(), "new\n");

    assert_contains(&support::fail(mount(&host).arg("c")), "limit of 1 connections");
    assert_contains(&upgrade(address, &bearer, "coppice-ticket: 1.2\r\n").0, " 429 ");
}

#[test]
fn calls_that_stall_take_bounded_memory_keep_no_writer_waiting_and_are_cut_off() {
    let service = Service::start(&["--memory=64M"]);
    service.run(&["create", "vol", "--files"]);
    let (reader, length) = (service.issue(&["vol", "--read-only"]), 8 << 20);
    let header = [1, 8, length as u32 - 8].map(u32::to_be_bytes).concat();
    let most = [header, vec![0; length - 1]].concat();
    let stall = |patience| {
        let (head, mut stream) = upgrade(service.api, reader.bearer(), "");
        assert_contains(&head, " 101 ");
        stream.set_write_timeout(Some(patience)).unwrap();
        (stream.write_all(&most).is_ok(), stream)
    };
    let (is_taken, mut first) = stall(support::PATIENCE);
    // It has the family's whole share, so this stays in the socket.
    let (is_second_taken, _second) = stall(Duration::from_secs(1));
    assert!(is_taken && !is_second_taken);

    let _mount = service.mount_as(&service.issue(&["vol"]), "vol", "a", &[]);
    let _queue = [(); 6].map(|()| stall(Duration::from_millis(10)));
    fs::write(service.path("a/file"), noise(1, 8 << 20)).unwrap();
    service.shell("timeout 100 sync a/file");
    assert_eq!(rest_of(&mut first), "");
}
