//! A 200 means durable, and nothing less than a 200 leaves anything behind.

use std::io::{Read, Write, sink};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use rustix::process::Signal;

use super::run_boto3_tests;
use crate::support::{
    Cluster, GIB, Host, LoopMount, MIB, S3_ARGUMENT, S3Access, noise, wait_until,
};

/// Some take several chunks.
fn body(index: u64) -> Vec<u8> {
    noise(index, if index % 16 == 3 { 2 * MIB as usize + 1 } else { 3000 })
}

/// Writes from several connections until `blow` strikes. Returns what was acknowledged before that.
fn write_until(access: &S3Access, next: &AtomicU64, blow: impl FnOnce()) -> Vec<u64> {
    let (is_whole, goal) = (AtomicBool::new(true), next.load(Ordering::SeqCst) + 60);
    let write = || {
        let (mut s3, mut acknowledged) = (access.connect(), Vec::new());
        loop {
            let index = next.fetch_add(1, Ordering::SeqCst);
            let status =
                s3.exchange(&format!("PUT /work/{}/{index}", index % 3), &body(index), &mut sink());
            if !is_whole.load(Ordering::SeqCst) {
                return acknowledged;
            }
            assert_eq!(status.unwrap(), 200);
            acknowledged.push(index);
        }
    };
    std::thread::scope(|scope| {
        let writers = [(); 4].map(|()| scope.spawn(write));
        wait_until("enough is written", || next.load(Ordering::SeqCst) >= goal);
        is_whole.store(false, Ordering::SeqCst);
        blow();
        writers.into_iter().flat_map(|writer| writer.join().unwrap()).collect()
    })
}

/// What was not acknowledged may be absent, but not partial.
fn check(access: &S3Access, next: &AtomicU64, acknowledged: &[u64]) {
    let mut s3 = access.connect();
    for index in 0..next.load(Ordering::SeqCst) {
        let mut found = Vec::new();
        match s3.exchange(&format!("GET /work/{}/{index}", index % 3), b"", &mut found).unwrap() {
            404 => assert!(!acknowledged.contains(&index), "{index} is lost"),
            status => assert!(status == 200 && found == body(index), "{index}: {status}"),
        }
    }
}

#[test]
fn puts_survive_power_cuts() {
    let disk = LoopMount::ext4(GIB);
    let mut host = Host::start_at(disk.path().join("data"), &[S3_ARGUMENT, "--memory=128M"]);
    host.run(&["create", "work", "--files"]);
    let (next, mut acknowledged) = (AtomicU64::new(0), Vec::new());
    for _ in 0..3 {
        acknowledged.extend(write_until(&host.s3(), &next, || {
            disk.cut_power();
            host.signal(Signal::KILL);
        }));
        host.kill();
        disk.remount();
        host.restart();
        check(&host.s3(), &next, &acknowledged);
    }
    host.run(&["fsck"]);
}

#[test]
fn puts_survive_the_loss_of_a_zone_and_of_the_owner() {
    let mut cluster = Cluster::start();
    let [mut first, second] = [(); 2].map(|()| cluster.host_with(&[S3_ARGUMENT]));
    first.run(&["create", "work", "--files"]);
    let (next, access) = (AtomicU64::new(0), first.s3());
    let mut acknowledged = write_until(&access, &next, || cluster.nodes[0].wipe());
    acknowledged.extend(write_until(&access, &next, || first.kill()));
    check(&second.s3(), &next, &acknowledged);
}

#[test]
fn conditions_are_atomic_across_hosts() {
    let cluster = Cluster::start();
    let hosts = [(); 2].map(|()| cluster.host_with(&[S3_ARGUMENT]));
    let sides = hosts.each_ref().map(Host::s3);
    sides[0].connect().ok("PUT /work", b"");
    sides[0].connect().ok("PUT /work/counter", b"0");
    let add_ten = |access: &S3Access| {
        let (mut s3, mut added) = (access.connect(), 0);
        while added < 10 {
            let count: u32 =
                String::from_utf8(s3.ok("GET /work/counter", b"")).unwrap().parse().unwrap();
            let put = format!("PUT /work/counter\nif-match:{}", s3.etag);
            let status =
                s3.exchange(&put, (count + 1).to_string().as_bytes(), &mut sink()).unwrap();
            assert!(matches!(status, 200 | 412), "{status}");
            added += u32::from(status == 200);
        }
    };
    std::thread::scope(|scope| {
        sides.iter().chain(&sides).for_each(|side| drop(scope.spawn(|| add_ten(side))))
    });
    assert_eq!(sides[1].connect().ok("GET /work/counter", b""), b"40");

    // Several chunks each way, through the host that does not own the volume.
    sides[1].connect().ok("PUT /work/large", &body(3));
    assert!(sides[1].connect().ok("GET /work/large", b"") == body(3));
    run_boto3_tests(&hosts[1], &sides[1], "test_multipart.py");
}

#[test]
fn an_interrupted_upload_leaves_the_old_object_and_no_garbage() {
    let host = Host::start_with(&[S3_ARGUMENT]);
    let access = host.s3();
    let mut s3 = access.connect();
    s3.ok("PUT /work", b"");
    s3.ok("PUT /work/file", b"old");
    let stored_bytes = || {
        host.run(&["gc"]);
        host.json(&["info", "work"])["own_bytes"].as_u64().unwrap()
    };
    let mut quitter = access.connect();
    quitter.start("PUT /work/file", 9 * MIB as usize, &noise(1, 8 * MIB as usize)).unwrap();
    wait_until("the upload is staged", || stored_bytes() > 4 * MIB);
    drop(quitter);
    wait_until("the upload is dropped", || stored_bytes() < MIB);
    assert_eq!(s3.ok("GET /work/file", b""), b"old");
}

#[test]
fn a_transfer_whose_gateway_has_died_does_not_keep_its_volume_from_being_deleted() {
    let cluster = Cluster::start();
    let [owner, mut relay] = [(); 2].map(|()| cluster.host_with(&[S3_ARGUMENT]));
    let mut s3 = owner.s3().connect();
    s3.ok("PUT /work", b"");
    s3.ok("PUT /work/file", b"old");
    let mut stranded = relay.s3().connect();
    stranded.start("PUT /work/file", 9 * MIB as usize, &noise(1, 8 * MIB as usize)).unwrap();
    let stored_bytes = || owner.json(&["info", "work"])["own_bytes"].as_u64().unwrap();
    wait_until("the upload is staged", || stored_bytes() > 4 * MIB);
    relay.kill();
    owner.run(&["delete", "work"]);
}

#[test]
fn a_refused_command_cuts_off_no_transfer_that_only_pauses() {
    let cluster = Cluster::start();
    let [owner, relay] = [(); 2].map(|()| cluster.host_with(&[S3_ARGUMENT]));
    let mut s3 = owner.s3().connect();
    s3.ok("PUT /work", b"");
    s3.ok("PUT /work/file", b"old");
    let data = noise(1, 5 * MIB as usize);
    let (first, last) = data.split_at(4 * MIB as usize);
    let paused = [&owner, &relay].map(|host| {
        let mut client = host.s3().connect();
        client.start("PUT /work/file", data.len(), first).unwrap();
        client.into_socket()
    });
    let stored_bytes = || owner.json(&["info", "work"])["own_bytes"].as_u64().unwrap();
    wait_until("both uploads are staged", || stored_bytes() > 4 * MIB);
    owner.fail(&["restore", "work@none"]);
    for mut socket in paused {
        let mut status = [0; 12];
        socket.write_all(last).and_then(|()| socket.read_exact(&mut status)).unwrap();
        assert_eq!(&status, b"HTTP/1.1 200");
    }
    assert!(s3.ok("GET /work/file", b"") == data);
}
