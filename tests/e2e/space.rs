//! Full disks, damaged blocks, and giving space back.

use std::fs;
use std::os::unix::fs::FileExt;

use serde_json::json;

use crate::support::{self, Host, LoopMount, MIB, Nbd, assert_contains, noise};

const CHUNK: usize = MIB as usize;
const DISK_MIB: u64 = 512;

/// Writes a MiB at a time until the disk is full, and says how many were taken.
fn fill(disk: &mut Nbd) -> u64 {
    for index in 0..DISK_MIB {
        if let Err(error) = disk.write(index * MIB, &noise(index, CHUNK)) {
            assert_eq!(error.raw_os_error(), Some(libc::ENOSPC), "after {index} MiB: {error}");
            return index;
        }
    }
    panic!("the disk took more than it holds");
}

fn verify(disk: &mut Nbd, count: u64) {
    for index in 0..count {
        assert!(disk.read(index * MIB, CHUNK).unwrap() == noise(index, CHUNK), "MiB {index}");
    }
}

fn write(disk: &mut Nbd, count: u64) {
    for index in 0..count {
        disk.write(index * MIB, &noise(index, CHUNK)).unwrap();
    }
    disk.flush().unwrap();
}

fn used_mib(host: &Host) -> u64 {
    host.shell("du -sm $COPPICE_DATA/segments | cut -f1").trim().parse().unwrap()
}

#[test]
fn a_disk_that_volumes_fill_recovers_by_delete_and_gc() {
    let mount = LoopMount::ext4(DISK_MIB * MIB);
    let mut host = Host::start_at(mount.path().join("data"), &[]);
    write(&mut host.create("ballast", "1G"), 100);
    host.run(&["detach", "ballast"]);
    let mut disk = host.create("disk", "1G");
    let written = fill(&mut disk);
    assert!(written > 100, "only {written} MiB fit");
    disk.flush().unwrap();
    verify(&mut disk, written);
    host.shell("head -c 200M /dev/urandom > big.img");
    assert_contains(&host.fail(&["import", "big", "big.img"]), "full");

    host.restart();
    let mut disk = Nbd::connect(&host.nbd_socket("disk")).unwrap();
    verify(&mut disk, written);
    host.run(&["delete", "ballast"]);
    host.run(&["gc"]);
    for index in written..written + 50 {
        disk.write(index * MIB, &noise(index, CHUNK)).unwrap();
    }
    verify(&mut disk, written + 50);
    assert_eq!(host.names(), ["disk"]);
    host.run(&["fsck"]);
}

#[test]
fn a_disk_that_another_file_fills_recovers_when_that_goes() {
    let mount = LoopMount::ext4(DISK_MIB * MIB);
    let mut host = Host::start_at(mount.path().join("data"), &[]);
    write(&mut host.create("spare", "1G"), 4);
    host.run(&["detach", "spare"]);
    let mut kept = host.create("kept", "1G");
    write(&mut kept, 20);
    let mut disk = host.create("disk", "1G");
    let filler = mount.path().join("filler");
    let mut fill_up = host.tool("dd");
    fill_up.args(["if=/dev/zero", "bs=64K"]).arg(format!("of={}", filler.display()));
    assert_contains(&support::fail(&mut fill_up), "No space");

    let written = fill(&mut disk);
    verify(&mut disk, written);
    verify(&mut kept, 20);
    host.run(&["delete", "spare"]);
    host.run(&["gc"]);
    fs::remove_file(filler).unwrap();
    // ext4 hands out freed blocks only after its next commit.
    support::run(host.tool("sync").arg("-f").arg(mount.path()));
    write(&mut disk, 100);
    host.run(&["checkpoint", "disk", "after"]);

    host.restart();
    verify(&mut host.connect("disk@after"), 100);
    verify(&mut host.connect("kept"), 20);
    host.run(&["fsck"]);
}

#[test]
fn gc_gives_back_what_nothing_reaches() {
    let host = Host::start();
    write(&mut host.create("deleted", "1G"), 150);
    host.run(&["detach", "deleted"]);
    let mut disk = host.create("disk", "1G");
    write(&mut disk, 200);
    assert!(used_mib(&host) >= 350);
    for index in 0..200 {
        disk.trim(index * MIB + 4096, MIB - 4096).unwrap();
    }
    host.run(&["checkpoint", "disk", "sparse"]);
    host.run(&["delete", "deleted"]);
    let report = host.json(&["gc"]);
    assert!(report["live_bytes"].as_u64().unwrap() < 2 * MIB, "{report}");
    assert!(used_mib(&host) <= 130, "{} MiB are left: {report}", used_mib(&host));
    for index in 0..200 {
        assert!(disk.read(index * MIB, 4096).unwrap() == noise(index, CHUNK)[..4096]);
    }
    assert_eq!(host.json(&["fsck"])["problems"], json!([]));
}

#[test]
fn a_damaged_block_fails_alone_and_fsck_names_its_holders() {
    let mut host = Host::start();
    write(&mut host.create("disk", "8M"), 8);
    host.run(&["checkpoint", "disk", "one"]);
    host.run(&["branch", "disk@one", "branch"]);
    host.create("bystander", "1M").write(0, &noise(9, 4096)).unwrap();
    host.stop();
    let largest =
        host.shell("find $COPPICE_DATA/segments -type f -printf '%s %p\n' | sort -n | tail -1");
    let path = largest.trim().split_once(' ').unwrap().1;
    let segment = fs::File::options().read(true).write(true).open(path).unwrap();
    let mut byte = [0];
    segment.read_exact_at(&mut byte, 700_000).unwrap();
    segment.write_all_at(&[byte[0] ^ 1], 700_000).unwrap();
    host.restart();

    let expected: Vec<u8> = (0..8).flat_map(|index| noise(index, CHUNK)).collect();
    let mut disk = host.connect("disk");
    let mut damaged = Vec::new();
    for (offset, block) in (0..).step_by(4096).zip(expected.chunks(4096)) {
        match disk.read(offset, 4096) {
            Ok(found) => assert!(found == block, "wrong data at {offset}"),
            Err(error) => damaged.push((offset, error.raw_os_error())),
        }
    }
    let [(offset, Some(libc::EIO))] = damaged[..] else { panic!("{damaged:?}") };
    host.fail(&["export", "branch", "branch.img"]);
    assert!(!host.path("branch.img").exists());
    let fsck = support::output(&mut host.command(&["fsck", "--json"]));
    assert_eq!(fsck.status.code(), Some(1));
    let report: serde_json::Value = serde_json::from_slice(&fsck.stdout).unwrap();
    let problems = report["problems"].as_array().unwrap().iter();
    let holders = problems.flat_map(|problem| problem["holders"].as_array().unwrap());
    let holders: std::collections::BTreeSet<_> =
        holders.map(|name| name.as_str().unwrap()).collect();
    assert_eq!(holders, ["branch", "disk", "disk@one"].into(), "{report}");

    disk.write(offset, &noise(1, 4096)).unwrap();
    assert_eq!(disk.read(offset, 4096).unwrap(), noise(1, 4096));
}
