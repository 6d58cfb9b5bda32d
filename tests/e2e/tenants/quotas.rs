//! `coppice limit`, as each front end shows it. The simulation has the exact figures.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::unix::fs::FileExt;

use coppice_vhost_client::{Client, Error, Options, Status};
use serde_json::{Value, json};

use super::{Service, Token};
use crate::support::{self, Cluster, Host, MIB, assert_contains, noise};
use crate::tcp::Session;

/// Writes one MiB after another until there is no room, and returns how many went in.
fn fill_up(mut write: impl FnMut(u64, &[u8]) -> io::Result<()>) -> u64 {
    let outcomes = (0..200).map(|index| (index, write(index * MIB, &noise(index, MIB as usize))));
    let (count, error) =
        outcomes.filter_map(|(index, it)| Some((index, it.err()?))).next().unwrap();
    assert_eq!(error.raw_os_error(), Some(libc::ENOSPC), "{error}");
    count
}

#[test]
fn limits_are_set_shown_kept_and_taken_away() {
    let mut host = Host::start();
    host.run(&["create", "disk", "--size=1M"]);
    assert_eq!(host.json(&["info", "disk"])["limits"], Value::Null);
    host.run(&["limit", "disk", "--space=1.5 GiB", "--branches=3", "--bandwidth=20M/s"]);
    host.run(&["limit", "disk", "--ops=100", "--checkpoints=5", "--branches=default"]);
    host.run(&["checkpoint", "disk", "one"]);
    host.restart();
    let limits = json!({
        "space_bytes": 3u64 << 29, "branches": 256, "checkpoints": 5, "connections": 256,
        "ops_per_second": 100, "bytes_per_second": 20 << 20,
        "used": {"space_bytes": 0, "branches": 0, "checkpoints": 1},
    });
    assert_eq!(
        [&host.json(&["limit", "disk"]), &host.json(&["info", "disk"])["limits"]],
        [&limits; 2]
    );
    assert_contains(&host.run(&["info", "disk"]), "0 B of 1.50 GiB");
    for (option, cause) in [
        ("--ops=0", "at least 1"),
        ("--bandwidth=1K", "1 MiB"),
        ("--branches=none", "whole number"),
        ("--space=much", "such as"),
    ] {
        assert_contains(&host.fail(&["limit", "disk", option]), cause);
    }
    assert_contains(&host.fail(&["limit", "absent", "--ops=1"]), "there is no volume");
    assert_eq!(
        host.api().call("POST", "/v1/volumes/disk/limits", Some(json!({"space": 1}))).0,
        400
    );
    host.run(&[
        "limit",
        "disk",
        "--space=none",
        "--ops=none",
        "--bandwidth=none",
        "--checkpoints=default",
    ]);
    assert_eq!(host.json(&["info", "disk"])["limits"], Value::Null);
}

#[test]
fn a_full_disk_volume_refuses_writes_on_every_attachment() {
    let host = Host::start();
    let mut disk = host.create("disk", "1G");
    host.run(&["limit", "disk", "--space=8M"]);
    assert_eq!(fill_up(|offset, data| disk.write(offset, data)), 8);
    assert_eq!(disk.read(7 * MIB, MIB as usize).unwrap(), noise(7, MIB as usize));
    assert_eq!(fill_up(|offset, data| disk.write(offset, data)), 0);
    host.create("other", "1G").write(0, &noise(0, 16 << 20)).unwrap();
    disk.trim(0, 8 * MIB).unwrap();
    host.shell("$COPPICE detach disk; $COPPICE attach disk --file disk.img");
    let file = File::options().write(true).open(host.path("disk.img")).unwrap();
    let written = fill_up(|offset, data| file.write_all_at(data, offset));
    drop(file);
    host.run(&["detach", "disk"]);
    assert!((7..=9).contains(&written), "{written}");
    host.run(&["attach", "disk", "--vhost-user", "disk.vhost"]);
    let mut guest = Client::connect(host.path("disk.vhost"), Options::default()).unwrap();
    assert!(matches!(guest.queues[0].write(0, &[1; 4096]), Err(Error::Failed(Status::IoError))));
    host.run(&["limit", "disk", "--space=16M"]);
    guest.queues[0].write(0, &[1; 4096]).unwrap();
}

#[test]
fn a_full_file_volume_refuses_mounts_and_s3_and_loses_nothing() {
    let service = Service::start(&[]);
    service.shell("$COPPICE create vol --files; $COPPICE limit vol --space 80M");
    let token = service.issue(&["vol"]);
    let _mount = service.mount_as(&token, "vol", "a", &[]);
    let mut file = File::create(service.path("a/large")).unwrap();
    let written = fill_up(|_, data| file.write_all(data));
    assert!((79..=81).contains(&written), "{written}");
    file.sync_all().unwrap();
    let acknowledged = file.stream_position().unwrap() as usize;
    drop(file);
    assert_eq!(service.shell("df --output=avail a | tail -1").trim(), "0");
    let stored = service.keys(&token).connect().ok("GET /vol/large", b"");
    let sent = Vec::from_iter((0..=written).map(|seed| noise(seed, MIB as usize))).concat();
    assert!(stored == sent[..acknowledged]);

    let put = || service.s3(&token, "PUT /vol/small", b"text");
    assert_contains(&put().1, "InsufficientStorage");
    assert_eq!(service.s3(&token, "DELETE /vol/large", b"").0, 204);
    support::wait_until("there is room", || put().0 == 200);
    let versioning = b"<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>";
    assert_eq!(service.s3(&token, "PUT /vol?versioning=", versioning).0, 200);
    service.run(&["limit", "vol", "--space=1"]);
    assert_eq!(service.s3(&token, "DELETE /vol/small", b"").0, 507);
    assert_eq!(service.s3(&token, "DELETE /vol/small?versionId=null", b"").0, 204);
}

#[test]
fn copies_and_tags_need_room_and_df_finds_what_was_freed() {
    let service = Service::start(&[]);
    service.shell("$COPPICE create vol --files; $COPPICE limit vol --space 10M");
    let token = service.issue(&["vol"]);
    let status = |request: &str, body: &[u8]| service.s3(&token, request, body).0;
    assert_eq!(status("PUT /vol/key", &noise(1, 4 << 20)), 200);
    let copy = |index: &usize| status(&format!("PUT /vol/{index}\nx-amz-copy-source:vol/key"), b"");
    assert_eq!((0..20).find(|index| copy(index) == 507), Some(2));
    let tags = b"<Tagging><TagSet><Tag><Key>a</Key><Value>b</Value></Tag></TagSet></Tagging>";
    for path in ["/vol/key", "/vol"] {
        assert_eq!(status(&format!("PUT {path}?tagging="), tags), 507);
        assert_eq!(status(&format!("DELETE {path}?tagging="), b""), 204);
    }

    let _mount = service.mount_as(&token, "vol", "a", &[]);
    let has_room = || service.shell("df --output=avail a | tail -1").trim() != "0";
    assert!(!has_room());
    service.shell("rm a/0 a/1");
    support::wait_until("df shows the room", has_room);
    // This is `copy_file_range`.
    let copy = |index| std::fs::copy(service.path("a/key"), service.path(&format!("a/{index}")));
    let copies = (0..20).take_while(|index| copy(*index).is_ok()).count();
    assert!((1..=2).contains(&copies), "{copies}");
}

#[test]
fn a_limit_reaches_an_attachment_on_another_host() {
    let cluster = Cluster::start();
    let (owner, other) = (cluster.host(), cluster.host());
    let mut disk = owner.create("disk", "1G");
    disk.write(0, &noise(0, 2 << 20)).unwrap();
    for (limit, has_room) in [("--space=1M", false), ("--space=none", true)] {
        other.run(&["limit", "disk", limit]);
        support::wait_until("the owner follows", || disk.write(0, &[1; 4096]).is_ok() == has_room);
    }
}

#[test]
fn tokens_are_held_to_their_familys_counts_and_rate() {
    let service = Service::start(&[]);
    service.shell("$COPPICE create job --size 1M; $COPPICE create other --size 1M");
    service.run(&["limit", "job", "--branches=1", "--checkpoints=0"]);
    let parent = service.issue(&["job"]);
    let child = Token(service.json_as(&parent, &["branch", "job", "try"])["token"].clone());
    assert_contains(&service.fail_as(&child, &["branch", "try", "more"]), "limit of 1 branches");
    let (status, reply) =
        service.call(child.bearer(), r#"POST /v1/volumes/try/checkpoints {"label":"a"}"#);
    assert!(status == 409 && reply.contains("limit_exceeded"), "{reply}");
    assert_eq!(service.json_as(&child, &["limit", "try"])["used"]["branches"], 1);
    assert_contains(&service.fail_as(&child, &["limit", "try", "--branches=9"]), "admin");

    service.run(&["limit", "job", "--connections=1"]);
    let status = |token: &Token| service.call(token.bearer(), "GET /v1/volumes").0;
    support::wait_until("earlier connections have ended", || status(&parent) == 200);
    let held = Session::start(service.qemu_io(&format!("job/{}", parent.bearer())));
    assert!(!service.nbd(&child, "try", "read 0 4k"));
    assert_eq!([status(&child), status(&service.issue(&["other"]))], [429, 200]);
    assert_contains(&service.s3(&child, "GET /", b"").1, "SlowDown");
    drop(held);
    support::wait_until("the connection is free", || status(&child) == 200);

    service.run(&["limit", "job", "--connections=default", "--ops=1"]);
    let mut replies = (0..1000).map(|_| service.call(child.bearer(), "GET /v1/volumes"));
    let (_, refusal) = replies.find(|(status, _)| *status == 429).unwrap();
    assert_contains(&refusal, "retry-after: 1");
    support::wait_until("a request passes again", || status(&parent) == 200);
}

#[test]
fn a_rate_holds_s3_back_until_it_is_lifted() {
    let service = Service::start(&[]);
    service.run(&["create", "vol", "--files"]);
    let (token, large) = (service.issue(&["vol"]), noise(1, 1 << 20));
    service.run(&["limit", "vol", "--ops=1"]);
    // Without the limit these take a moment, and with it far longer than the test's patience.
    let mut client = service.keys(&token).connect();
    client.ok("PUT /vol/key", &large);
    let reader =
        std::thread::spawn(move || (0..1000).for_each(|_| drop(client.ok("HEAD /vol/key", b""))));
    std::thread::sleep(std::time::Duration::from_secs(4));
    assert!(!reader.is_finished());
    service.run(&["limit", "vol", "--ops=none"]);
    support::wait_until("the requests have passed", || reader.is_finished());
    reader.join().unwrap();
}
