//! Slow and idle clients, against a host whose memory is capped.

use std::io::Read;
use std::net::TcpStream;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::bounds::capped;
use super::{Service, Token, connect};
use crate::support::{self, assert_contains, noise};

/// More than a port has places for.
const CROWD: usize = 1200;

fn allow_many_descriptors() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
}

/// Makes the volumes `NAME-disk` and `NAME-files`, each with more than sockets can buffer.
fn tenant(service: &Service, name: &str, data: &[u8]) -> [Token; 2] {
    let [disk, files] = ["disk", "files"].map(|kind| format!("{name}-{kind}"));
    std::fs::write(service.path("image"), data).unwrap();
    service.run(&["import", &disk, "image"]);
    service.run(&["create", &files, "--files"]);
    let tokens = [service.issue(&[&disk]), service.issue(&[&files])];
    assert_eq!(service.s3(&tokens[1], &format!("PUT /{files}/large"), data).0, 200);
    tokens
}

fn assert_served(service: &Service, [disk, files]: &[Token; 2], data: &[u8]) {
    service.json_as(disk, &["export", "good-disk", "copy"]);
    assert!(std::fs::read(service.path("copy")).unwrap() == data);
    assert!(service.nbd(disk, "good-disk", "read 0 8M"));
    let mut client = service.keys(files).connect();
    client.ok("PUT /good-files/again", data);
    assert!(client.ok("GET /good-files/large", b"") == data);
}

fn is_open(stream: &TcpStream) -> bool {
    stream.set_nonblocking(true).unwrap();
    loop {
        match (&*stream).read(&mut [0; 4096]) {
            Ok(0) => return false,
            Ok(_) => {}
            Err(error) => return error.kind() == std::io::ErrorKind::WouldBlock,
        }
    }
}

#[test]
fn strangers_give_way_to_those_who_have_a_token() {
    allow_many_descriptors();
    let (service, data) = (capped(), noise(1, 8 << 20));
    let good = tenant(&service, "good", &data);
    let form = "POST /good-files HTTP/1.1\r\nhost: a\r\ncontent-length: 9999\r\n\
                content-type: multipart/form-data; boundary=b\r\n\r\n--b\r\n";
    // Left alone, these would stay for 30 s or more.
    let crowds = [(service.nbd, ""), (service.s3, form)]
        .map(|(port, first)| Vec::from_iter((0..CROWD).map(|_| connect(port, first.as_bytes()))));
    let starts = [&b""[..], b"\x16\x03", b"GET /v1/vol"].into_iter().cycle();
    let _waiting = Vec::from_iter(starts.take(CROWD).map(|first| connect(service.api, first)));
    assert_served(&service, &good, &data);
    for crowd in &crowds {
        assert!(crowd.iter().filter(|stream| is_open(stream)).count() <= 1024);
    }
}

#[test]
fn tenants_that_stall_take_nothing_that_another_needs() {
    allow_many_descriptors();
    let (service, data) = (capped(), noise(1, 16 << 20));
    let (good, mut stalled) = (tenant(&service, "good", &data), Vec::new());
    // Together they ask for every export's turn and every transfer's buffer, many times over.
    for name in ["one", "two", "three", "four", "five"] {
        let [disk, files] = tenant(&service, name, &data);
        for _ in 0..4 {
            stalled
                .push(service.begin(disk.bearer(), &format!("GET /v1/volumes/{name}-disk/image")));
            let [mut download, mut upload] = [(); 2].map(|()| service.keys(&files).connect());
            download.start(&format!("GET /{name}-files/large"), 0, b"").unwrap();
            upload.start(&format!("PUT /{name}-files/slow"), data.len(), b"x").unwrap();
            stalled.extend([download.into_socket(), upload.into_socket()]);
        }
    }
    assert_served(&service, &good, &data);
    assert!(service.contents("good-disk") == data);
}

fn dripping_crowd(service: &Service, token: &Token) -> Vec<TcpStream> {
    let drip = |_| {
        let mut client = service.keys(token).connect();
        client.start("PUT /greedy-files/slow", 1000, b"x").unwrap();
        client.into_socket()
    };
    (0..CROWD).map(drip).collect()
}

/// Which of them is refused depends on the order in which the host gets to them.
fn first_refusal(crowd: &[TcpStream]) -> String {
    let (mut reply, mut length) = ([0; 4096], None);
    support::wait_until("one is refused", || {
        length = crowd.iter().find_map(|stream| {
            stream.set_nonblocking(true).unwrap();
            stream.peek(&mut reply).ok().filter(|length| reply[..*length].ends_with(b"</Error>"))
        });
        length.is_some()
    });
    String::from_utf8_lossy(&reply[..length.unwrap()]).into_owned()
}

#[test]
fn one_token_cannot_take_all_connections() {
    allow_many_descriptors();
    let (service, data) = (capped(), noise(1, 8 << 20));
    let (good, [_, greedy]) = (tenant(&service, "good", &data), tenant(&service, "greedy", b"x"));
    let crowd = dripping_crowd(&service, &greedy);
    assert_contains(&first_refusal(&crowd), "limit of 256 connections");
    assert_served(&service, &good, &data);
    support::wait_until("the rest are gone", || {
        crowd.iter().filter(|it| is_open(it)).count() <= 256
    });
}

#[test]
fn tenants_that_fill_a_port_leave_room_for_a_modest_one() {
    allow_many_descriptors();
    let (service, data) = (capped(), noise(1, 8 << 20));
    let (good, [_, greedy]) = (tenant(&service, "good", &data), tenant(&service, "greedy", b"x"));
    service.run(&["limit", "greedy-files", "--connections=5000"]);
    let crowd = dripping_crowd(&service, &greedy);
    assert_contains(&first_refusal(&crowd), "too many connections on this port");
    assert_served(&service, &good, &data);
}
