//! File volumes inside guests.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{Cluster, Guests, Host, assert_contains, noise, wait_until};

/// Runs a script in the volume, mounted on this machine.
fn outside(host: &Host, volume: &str, script: &str) -> String {
    host.shell(&format!(
        r#"mkdir -p mnt && "$COPPICE" mount {volume} mnt >/dev/null
        trap '"$COPPICE" unmount mnt >/dev/null' EXIT
        (cd mnt && {script})"#
    ))
}

fn with_volume(host: Host) -> Guests {
    let host = Guests(host);
    host.import_busybox("box", &["flock"]);
    host.run(&["create", "work", "--files"]);
    host
}

fn mount_server(host: &Guests) -> Pid {
    let qemu = host.json(&["vm", "list"])[0]["pid"].as_i64().unwrap();
    host.vmms().into_iter().find(|pid| i64::from(pid.as_raw_pid()) != qemu).unwrap()
}

#[test]
fn a_guest_shares_files_with_other_mounts_and_reaches_only_what_it_was_given() {
    let mut host = with_volume(Host::start());
    fs::write(host.path("noise"), noise(1, 3 << 20)).unwrap();
    outside(&host, "work", "cp ../noise data; mkdir part; echo old > part/note");
    host.run(&["checkpoint", "work", "old"]);
    for (mounts, cause) in [
        (&["absent:/a"][..], "absent"),
        (&["box:/a"], "block"),
        (&["work"], "REF:/DIR"),
        (&["work:/"], "absolute path"),
        (&["work:/a/b", "work:/a"], "before what is in it"),
        (&["work:/nope:/a"], "no directory /nope"),
        (&["work:/bin/busybox"], "cannot mount /bin/busybox"),
    ] {
        let mounts = mounts.iter().flat_map(|mount| ["--mount", mount]);
        let start = ["vm", "start", "box", "--accelerator", "tcg"].into_iter().chain(mounts);
        assert_contains(&host.fail(&Vec::from_iter(start)), cause);
    }
    let mounts = ["work:/my work", "work@old:/old", "work:/part:/part:ro"];
    host.boot("box", &mounts.map(|mount| ["--mount", mount]).concat());

    host.inside("box", "cd '/my work'; cp data copy; echo new > part/note; chown 7:8 copy");
    let seen =
        outside(&host, "work", "cmp ../noise copy; stat -c %u:%g copy; echo late > part/late");
    assert_eq!(seen, "7:8\n");
    let read = "cat /old/part/note /part/note /part/late; cmp /old/data '/my work/copy'; ls /part";
    assert_eq!(host.inside("box", read), "old\nnew\nlate\nlate\nnote");
    host.inside("box", "! touch /part/x && ! touch /old/x");

    host.inside("box", "echo before > '/my work/log'");
    host.restart();
    assert_eq!(host.inside("box", "cd '/my work'; echo after >> log; cat log"), "before\nafter");
    assert_contains(&host.fail(&["delete", "work", "--with-checkpoints"]), "box");
    host.stop_clean("box");
    assert!(host.vmms().is_empty());
    assert_eq!(outside(&host, "work", "cat log"), "before\nafter\n");
    host.run(&["delete", "work", "--with-checkpoints"]);
}

#[test]
fn open_files_last_through_a_fork_and_a_resume_on_another_host() {
    let cluster = Cluster::start();
    let (mut first, second) = (with_volume(cluster.host()), Guests(cluster.host()));
    first.boot("box", &["--memory", "160M", "--mount", "work:/work"]);
    // Each number goes once into an open file, and once into a name that must not exist yet.
    first.inside(
        "box",
        "mkdir /work/deep; cd /work/deep; exec 3> numbers
         (n=0; while [ ! -e /calm ]; do n=$((n + 1)); echo $n >&3; mkdir $n; done
          echo $n $(pwd -P) > /done) 2> /errors &
         until [ -e 5 ]; do sleep 0.1; done",
    );
    first.inside(
        "box",
        "flock /work/lock sh -c 'touch /locked; sleep 1000' &
         until [ -e /locked ]; do sleep 0.1; done; flock /work/lock touch /waited & sleep 1",
    );
    first.run(&["vm", "pause", "box"]);
    first.kill();
    let paused_at = outside(&second, "work", "echo away > deep/note; wc -l < deep/numbers");
    second.run(&["vm", "resume", "box"]);
    let further = paused_at.trim().parse::<u32>().unwrap() + 5;
    let finish = format!(
        "until [ -e /work/deep/{further} -o -s /errors ]; do sleep 0.1; done; touch /calm
         until [ -s /done -o -s /errors ]; do sleep 0.1; done; cat /errors /done /work/deep/note"
    );
    let report = second.inside("box", &finish);
    let (last, rest) = report.split_once(' ').unwrap();
    assert_eq!(rest, "/work/deep\naway");
    second.inside("box", &format!("seq {last} | cmp - /work/deep/numbers"));

    wait_until("the lock is given", || second.inside("box", "ls /").contains("waited"));

    second.run(&["vm", "fork", "box", "twin"]);
    for volume in ["box", "twin"] {
        second.inside(volume, "hostname >> /work/names");
    }
    assert_eq!(second.inside("box", "cat /work/names"), "box\ntwin");
    second.run(&["checkpoint", "work", "named"]);
    second.inside("box", "rm /work/names");
    for volume in ["box", "twin"] {
        second.run(&["vm", "pause", volume]);
    }

    assert_eq!(second.paused(), ["box", "twin"]);
    second.run(&["restore", "work@named"]);
    second.run(&["vm", "resume", "box"]);
    assert_eq!(second.inside("box", "cat /work/names"), "box\ntwin");
    second.stop_clean("box");
    second.run(&["delete", "work", "--with-checkpoints"]);
    second.run(&["create", "work", "--files"]);
    second.run(&["vm", "resume", "twin"]);
    assert_contains(&second.inside("twin", "! ls /work 2>&1"), "not connected");
    second.stop_clean("twin");
    wait_until("no process is left", || second.vmms().is_empty());
}

#[test]
fn a_mount_whose_process_dies_fails_and_so_does_the_next_pause() {
    let host = with_volume(Host::start());
    host.boot("box", &["--memory", "160M", "--mount", "work:/work"]);
    host.inside("box", "echo kept > /work/note; sync /work/note");
    kill_process(mount_server(&host), Signal::KILL).unwrap();
    host.inside("box", "! cat /work/note");
    assert_contains(&host.fail(&["vm", "pause", "box"]), "mount has failed");
    host.run(&["vm", "pause", "box"]);
    host.run(&["vm", "resume", "box"]);
    assert_eq!(host.inside("box", "cat /work/note"), "kept");
}

#[test]
fn a_read_only_mount_stays_so_when_the_guest_remounts_it() {
    let host = with_volume(Host::start());
    host.boot("box", &["--memory", "160M", "--mount", "work:/work:ro"]);
    host.inside("box", "mount -o remount,rw /work; ! touch /work/x");
    assert_contains(&host.log(), "may only read");
    assert_eq!(outside(&host, "work --read-only", "ls"), "");
}

#[test]
fn a_mount_that_dies_in_the_midst_of_a_pause_leaves_the_sandbox_usable() {
    let host = with_volume(Host::start());
    host.boot("box", &["--memory", "160M", "--mount", "work:/work"]);
    host.inside("box", "echo kept > /dev/shm/note");
    let server = mount_server(&host);
    let mut pause = host.command(&["vm", "pause", "box"]).spawn().unwrap();
    while !host.data().join("sandboxes/box/state.sock").exists()
        && pause.try_wait().unwrap().is_none()
    {
        std::thread::yield_now();
    }
    _ = kill_process(server, Signal::KILL);
    if pause.wait().unwrap().success() {
        host.run(&["vm", "resume", "box"]);
    }
    assert_eq!(host.shell("timeout 120 $COPPICE vm exec box -- cat /dev/shm/note"), "kept\n");
}
