//! Starting, stopping, checkpointing and branching sandboxes.

use std::fs;
use std::process::Stdio;

use rustix::process::Signal;

use crate::support::{Guests, Host, assert_contains, wait_until};

#[test]
fn a_root_of_one_file_boots_under_an_awkward_path_with_the_accelerator_that_works() {
    let host = Guests(Host::start_at(format!("a b,c=d/{}", "long".repeat(40)), &[]));
    host.shell("mkdir root && cp /bin/busybox root/cat && $COPPICE import bare root");
    host.shell("mkdir 'k, 1' && cp $(ls -v /boot/vmlinuz-* | tail -1) 'k, 1'");
    let kernel = fs::read_dir(host.path("k, 1")).unwrap().next().unwrap().unwrap().file_name();
    let kernel = format!("k, 1/{}", kernel.display());
    let start = ["vm", "start", "bare", "--cpus", "2", "--memory", "300 MB", "--kernel", &kernel];
    let started = host.json(&start);
    assert_eq!(started["memory_bytes"], 300 << 20);
    assert_eq!(host.json(&["vm", "list"])[0], started);
    let cpus = host.run(&["vm", "exec", "bare", "--", "/cat", "/sys/devices/system/cpu/online"]);
    assert_eq!(cpus, "0-1\n");
    let links = fs::read_dir(format!("/proc/{}/fd", started["pid"])).unwrap();
    for target in links.flatten().filter_map(|link| fs::read_link(link.path()).ok()) {
        assert!(!target.starts_with(host.data()) || target.ends_with("qemu.pid"), "{target:?}");
    }

    let probed =
        || fs::metadata(host.data().join("kvm.json")).and_then(|file| file.modified()).ok();
    let first_probe = probed();
    host.stop_clean("bare");
    assert_eq!(host.json(&start)["accelerator"], started["accelerator"]);
    assert_eq!(probed(), first_probe);
}

#[test]
fn a_failed_start_names_its_cause_and_leaves_nothing() {
    let host = Guests(Host::start());
    host.run(&["create", "blank", "--size", "64M"]);
    fs::write(host.path("text"), "not a kernel").unwrap();
    for (arguments, cause) in [
        (&["blank"][..], "holds no file system"),
        (&["absent"], "absent"),
        (&["blank", "--cpus", "0"], "1 to 64 CPUs"),
        (&["blank", "--memory", "512"], "MiB of memory"),
        (&["blank", "--module", "nope"], "no kernel module nope"),
        (&["blank", "--kernel", "nope"], "cannot read the kernel"),
        (&["blank", "--kernel", "text"], "qemu"),
    ] {
        let start = [&["vm", "start", "--accelerator", "tcg"], arguments].concat();
        assert_contains(&host.fail(&start), cause);
        host.assert_nothing_left();
    }
    assert_contains(&host.fail(&["vm", "exec", "blank", "--", "true"]), "no sandbox runs on blank");
    assert_contains(&host.fail(&["vm", "stop", "blank"]), "no sandbox runs on blank");

    let mut client = host.connect("blank");
    assert_contains(&host.fail(&["vm", "start", "blank"]), "attached");
    client.write(0, &[1; 512]).unwrap();
}

#[test]
fn live_checkpoints_hold_unsynced_files_and_branches_are_independent() {
    let host = Guests::with_sandbox("base");
    host.inside("base", "echo first > /note");
    host.run(&["checkpoint", "base", "first"]);
    host.inside("base", "echo second >> /note");
    host.run(&["branch", "base", "live"]);
    host.run(&["branch", "base@first", "old"]);
    for volume in ["live", "old"] {
        host.boot(volume, &[]);
    }
    assert_eq!(host.running(), ["base", "live", "old"]);
    for volume in host.running() {
        host.inside(&volume, "hostname >> /note; sync; echo 3 > /proc/sys/vm/drop_caches");
    }
    assert_eq!(host.inside("base", "cat /note"), "first\nsecond\nbase");
    assert_eq!(host.inside("live", "cat /note"), "first\nsecond\nlive");
    assert_eq!(host.inside("old", "cat /note"), "first\nold");

    assert_contains(&host.fail(&["vm", "start", "base"]), "coppice vm stop base");
    assert_contains(&host.fail(&["detach", "base"]), "coppice vm stop base");
    host.fail(&["restore", "base@first"]);
    host.stop_clean("base");
    host.run(&["restore", "base@first"]);
    host.boot("base", &[]);
    assert_eq!(host.inside("base", "cat /note"), "first");
}

#[test]
fn stop_is_clean_despite_busy_files_and_stubborn_processes() {
    let host = Guests(Host::start());
    host.import_busybox("box", &[]);
    host.boot("box", &["--module", "loop"]);
    host.inside(
        "box",
        "truncate -s 8M /image; losetup /dev/loop0 /image; echo kept > /note
         exec 3> /orphan; rm /orphan; trap '' TERM; while :; do echo busy >&3; done &",
    );
    host.stop_clean("box");
    host.assert_nothing_left();
    host.boot("box", &[]);
    assert_eq!(host.inside("box", "cat /note"), "kept");

    host.signal_vmms(Signal::STOP);
    assert_eq!(host.json(&["vm", "stop", "box", "--timeout", "1"])["clean"], false);
    host.assert_nothing_left();
}

#[test]
fn a_dead_vmm_is_noticed_and_its_pid_is_not_trusted() {
    let mut host = Guests::with_sandbox("box");
    assert_contains(&host.fail(&["vm", "exec", "box", "--", "reboot", "-f"]), "was lost");
    wait_until("the guest is missed", || host.running().is_empty());
    host.assert_nothing_left();

    host.boot("box", &[]);
    host.kill();
    host.signal_vmms(Signal::KILL);
    wait_until("QEMU has ended", || host.vmms().is_empty());
    let mut stranger = host.tool("sleep").arg("1000").spawn().unwrap();
    fs::write(host.data().join("sandboxes/box/qemu.pid"), stranger.id().to_string()).unwrap();
    host.restart();
    wait_until("the guest is missed", || host.running().is_empty());
    let was_spared = stranger.try_wait().unwrap().is_none();
    stranger.kill().unwrap();
    stranger.wait().unwrap();
    assert!(was_spared);
    host.assert_nothing_left();
}

#[test]
fn a_start_cut_short_by_the_hosts_end_is_undone_or_adopted() {
    let mut host = Guests(Host::start());
    host.import_busybox("box", &[]);
    let interrupt = |host: &mut Guests, end: fn(&mut Host)| {
        let mut start = host.command(&["vm", "start", "box", "--accelerator", "tcg"]);
        let mut start = start.stderr(Stdio::null()).spawn().unwrap();
        wait_until("QEMU runs", || host.data().join("sandboxes/box/agent.sock").exists());
        host.signal_vmms(Signal::STOP);
        end(host);
        assert_eq!(start.wait().unwrap().code(), Some(1));
        host.signal_vmms(Signal::CONT);
        host.restart();
    };
    interrupt(&mut host, Host::stop);
    host.assert_nothing_left();
    interrupt(&mut host, Host::kill);
    assert_eq!(host.inside("box", "echo up"), "up");
    host.stop_clean("box");
    host.assert_nothing_left();
}

#[test]
fn the_largest_partition_is_the_root() {
    let host = Guests(Host::start());
    host.shell(
        "PATH=$PATH:/usr/sbin
         mkdir root && cp /bin/busybox root/cat && truncate -s 64M disk.img
         printf '2048,8192\\n10240,65536\\n75776,4096\\n' | sfdisk -q disk.img
         mke2fs -q -t ext4 -d root -E offset=$((10240 * 512)) disk.img 32M
         $COPPICE import box disk.img",
    );
    host.boot("box", &[]);
    let mounts = host.run(&["vm", "exec", "box", "--", "/cat", "/proc/mounts"]);
    assert_contains(&mounts, "/dev/vda2 / ext4 rw");
}
