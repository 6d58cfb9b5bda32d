//! A client on TCP never runs on over lost writes.

use crate::support::{self, Cluster, assert_contains, wait_until};
use crate::tcp::{Session, TcpHost};

/// Leaves a flushed block and an unflushed one. Returns the export's name and the client.
fn start_writing(host: &TcpHost) -> (String, Session) {
    host.run(&["create", "disk", "--size", "1M"]);
    let export = format!("disk/{}", host.token(&["disk"]).1);
    let mut session = Session::start(host.qemu_io(&export));
    assert!(session.run("write -P 1 0 4k") && session.run("flush"));
    assert!(session.run("write -P 2 4k 4k"));
    (export, session)
}

#[test]
fn a_crash_that_loses_nothing_leaves_no_attachment() {
    let mut host = TcpHost::start();
    let (export, _session) = start_writing(&host);
    host.restart();
    assert!(host.attachments("disk").is_empty());
    support::run(host.qemu_io(&export).args(["-c", "read -P 2 4k 4k"]));
}

#[test]
fn after_a_crash_that_may_lose_writes_the_token_waits_for_a_detach() {
    let cluster = Cluster::start();
    let (mut host, other) = (TcpHost::join(&cluster, &[]), TcpHost::join(&cluster, &[]));
    let (export, _session) = start_writing(&host);
    for _ in 0..2 {
        host.restart();
        assert_contains(&support::fail(&mut host.qemu_io(&export)), "may be lost");
    }
    assert_contains(&support::fail(&mut other.qemu_io(&export)), "coppice detach disk");
    host.run(&["detach", "disk"]);
    support::run(host.qemu_io(&export).args(["-c", "read -P 1 0 4k"]));
}

#[test]
fn a_new_token_takes_over_from_a_dead_host_and_the_old_one_does_not() {
    let cluster = Cluster::start();
    let (mut host, other) = (TcpHost::join(&cluster, &[]), TcpHost::join(&cluster, &[]));
    let (export, _session) = start_writing(&host);
    host.kill();
    // This waits until the host counts as gone, and must not clear the way for the old token.
    let reader = format!("disk/{}", other.token(&["disk", "--read-only"]).1);
    support::run(other.qemu_io(&reader).args(["-r", "-c", "read -P 1 0 4k"]));
    assert_contains(&support::fail(&mut other.qemu_io(&export)), "coppice detach disk");
    let successor = format!("disk/{}", other.token(&["disk"]).1);
    support::run(other.qemu_io(&successor).args(["-c", "read -P 1 0 4k", "-c", "write 0 4k"]));
    wait_until("the attachment ends", || other.attachments("disk").is_empty());
}

#[test]
fn a_host_that_stops_cleanly_lets_the_client_move_to_another() {
    let cluster = Cluster::start();
    let (mut host, other) = (TcpHost::join(&cluster, &[]), TcpHost::join(&cluster, &[]));
    let (export, _session) = start_writing(&host);
    host.stop();
    support::run(other.qemu_io(&export).args(["-c", "read -P 2 4k 4k"]));
}
