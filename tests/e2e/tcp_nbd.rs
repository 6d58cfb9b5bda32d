//! `--nbd` with stock clients.

use std::fs;

use crate::support::{self, assert_contains, noise, wait_until};
use crate::tcp::{Session, TcpHost};

fn host_with_disk() -> TcpHost {
    let host = TcpHost::start();
    host.run(&["create", "disk", "--size", "64M"]);
    host
}

#[test]
fn large_copies_survive_tls_and_leave_no_attachment() {
    let (host, image) = (host_with_disk(), noise(1, 64 << 20));
    let export = format!("disk/{}", host.token(&["disk"]).1);
    fs::write(host.path("image"), &image).unwrap();
    support::run(host.tool("nbdcopy").args([
        "--connections=4",
        "--threads=4",
        "image",
        &host.nbd_uri(&export),
    ]));
    let port = host.ports()[1];
    let secure = format!("nbds://127.0.0.1:{port}/{export}?tls-certificates=.");
    host.shell(&format!("nbdcopy image '{secure}' && nbdcopy '{secure}' - | cmp image"));
    let source = format!("driver=nbd,host=127.0.0.1,port={port},tls-creds=tls,export={export}");
    let convert = "qemu-img convert --object tls-creds-x509,id=tls,endpoint=client,dir=. -m 16";
    host.shell(&format!("{convert} --image-opts {source} copy && cmp image copy"));
    let commands = ["write -P 9 512 30M", "aio_write 40M 4k", "aio_flush", "read -P 9 512 30M"];
    support::run(host.qemu_io(&export).args(commands.iter().flat_map(|it| ["-c", it])));
    host.run(&["delete", "disk"]);
}

#[test]
fn an_export_needs_a_token_that_reaches_it() {
    let host = host_with_disk();
    let (_, outlived) = host.token(&["disk"]);
    host.run(&["delete", "disk"]);
    host.run(&["create", "disk", "--size", "1M"]);
    host.run(&["create", "other", "--size", "1M"]);
    let ((_, other), (id, revoked)) = (host.token(&["other"]), host.token(&["disk"]));
    host.run(&["token", "revoke", &id]);
    for (export, cause) in [
        (String::new(), "REF/TOKEN"),
        ("disk".to_owned(), "REF/TOKEN"),
        ("disk/".to_owned(), "wrong or revoked"),
        (format!("disk/{revoked}"), "wrong or revoked"),
        (format!("disk/{outlived}"), "wrong or revoked"),
        (format!("disk/{other}"), "reaches only `other`"),
        (format!("absent/{other}"), "reaches only `other`"),
    ] {
        support::fail(host.tool("nbdinfo").args(["--size", &host.nbd_uri(&export)]));
        let refusal = support::fail(host.tool("qemu-img").args(["info", &host.nbd_uri(&export)]));
        assert_contains(&refusal, cause);
    }
    let listed = support::output(host.tool("nbdinfo").args(["--list", &host.nbd_uri("")]));
    assert!(!String::from_utf8_lossy(&listed.stdout).contains("disk"));
    let uri = host.nbd_uri(&format!("other/{other}"));
    assert_contains(&support::run(host.tool("nbdinfo").args(["--map", &uri])), "hole");
}

#[test]
fn a_reader_changes_nothing_and_is_in_nobodys_way() {
    let host = host_with_disk();
    let ((_, writer), (_, reader)) = (host.token(&["disk"]), host.token(&["disk", "--read-only"]));
    let mut writing = Session::start(host.qemu_io(&format!("disk/{writer}")));
    assert!(writing.run("write -P 1 0 4k"));
    host.run(&["checkpoint", "disk", "one"]);
    fs::write(host.path("image"), [5; 4096]).unwrap();
    let readers = [format!("disk/{reader}"), format!("disk@one/{writer}")].map(|export| {
        let uri = host.nbd_uri(&export);
        support::run(host.tool("nbdinfo").args(["--is", "read-only", &uri]));
        support::fail(host.tool("nbdcopy").args(["image", &uri]));
        let mut qemu_io = host.qemu_io(&export);
        qemu_io.arg("-r");
        Session::start(qemu_io)
    });
    assert!(writing.run("write -P 2 0 4k"));
    drop(writing);
    host.run(&["restore", "disk@one"]);
    for mut reading in readers {
        assert!(reading.run("read -P 1 0 4k"));
    }
}

#[test]
fn one_token_writes_at_a_time_on_any_number_of_connections() {
    let host = host_with_disk();
    let [mine, rival] = [(); 2].map(|()| format!("disk/{}", host.token(&["disk"]).1));
    let [mut first, mut second] = [(); 2].map(|()| Session::start(host.qemu_io(&mine)));
    assert!(first.run("write -P 3 0 4k"));
    drop(first);
    assert_contains(&support::fail(&mut host.qemu_io(&rival)), "is attached at");
    assert_contains(&host.fail(&["attach", "disk", "--nbd", "socket"]), "is attached at");
    assert!(second.run("read -P 3 0 4k"));
    assert_eq!(host.attachments("disk")[0]["protocol"], "nbd-tcp");
    host.run(&["detach", "disk"]);
    assert!(!second.run("read 0 4k"));
    host.attach_nbd("disk");
    assert_contains(&support::fail(&mut host.qemu_io(&mine)), "is attached at");
}

#[test]
fn revoking_a_token_ends_its_connections() {
    let host = host_with_disk();
    for options in [&["disk"][..], &["disk", "--read-only"]] {
        let (id, token) = host.token(options);
        let mut qemu_io = host.qemu_io(&format!("disk/{token}"));
        qemu_io.arg("-r");
        let mut session = Session::start(qemu_io);
        assert!(session.run("read 0 4k"));
        host.run(&["token", "revoke", &id]);
        wait_until("the connection ends", || !session.run("read 0 4k"));
        wait_until("the attachment ends", || host.attachments("disk").is_empty());
    }
}
