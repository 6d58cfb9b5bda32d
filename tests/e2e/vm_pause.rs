//! Pause, resume and fork.

use std::collections::BTreeSet;
use std::process::Stdio;
use std::time::{Duration, SystemTime};

use crate::support::{Cluster, Guests, Host, LoopMount, MIB, assert_contains, wait_until};

/// The guest's clock is set when it wakes, so it is past `earliest` and not ahead of this one.
#[track_caller]
fn assert_clock_was_set(host: &Guests, volume: &str, earliest: u64) {
    let seconds: u64 = host.inside(volume, "date +%s").parse().unwrap();
    assert!((earliest..=now() + 1).contains(&seconds), "{seconds} is not just after {earliest}");
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

fn stored_mib(host: &Guests) -> u64 {
    host.run(&["gc"]);
    host.shell("du -sm $COPPICE_DATA/segments | cut -f1").trim().parse().unwrap()
}

#[test]
fn a_python_process_answers_on_a_second_host_after_the_first_is_killed() {
    let cluster = Cluster::start();
    let (mut first, second) = (Guests(cluster.host()), Guests(cluster.host()));
    let identity = first.start_keeper("box");
    first.tell("box", "one");
    first.inside("box", "echo unsynced > /note; date -s 2001-01-01");
    first.run(&["vm", "pause", "box"]);
    first.assert_nothing_left();
    first.kill();

    assert_eq!(second.paused(), ["box"]);
    let earliest = now();
    second.run(&["vm", "resume", "box"]);
    let answer = second.tell("box", "two");
    assert_eq!((answer.identity, answer.notes), (identity, "one two".into()));
    assert_clock_was_set(&second, "box", earliest);
    assert_eq!(second.inside("box", "echo 3 > /proc/sys/vm/drop_caches; cat /note"), "unsynced");
    let again = second.json(&["vm", "pause", "box"]);
    assert!(again["stored_bytes"].as_u64().unwrap() < 30 * MIB, "{again}");
    second.run(&["vm", "resume", "box"]);
    second.stop_clean("box");
    second.run(&["fsck"]);
}

#[test]
fn ten_forks_diverge_with_clean_file_systems() {
    let host = Guests(Host::start());
    let identity = host.start_keeper("box");
    host.tell("box", "shared");
    // Its disk is busy, and a process draws a random number as soon as it sees a new name.
    host.inside(
        "box",
        r#"echo shared > /note; date -s 2001-01-01
        (while [ ! -e /calm ]; do cp -a /bin /a; sync; rm -r /a; done; touch /calmed) &
        python3 -BISc "import posix
posix.mkdir('/spinning')
while posix.uname()[1] == 'box' and not posix.access('/calm', 0): pass
open('/drawn', 'w').write(posix.urandom(16).hex())" &
        until [ -e /spinning ]; do sleep 0.1; done"#,
    );
    let earliest = now();
    let copies = host.json(&["vm", "fork", "box", "copy", "--count", "10"]);
    assert_eq!(copies.as_array().unwrap().len(), 10);
    let (volumes, mut random) = (host.running(), BTreeSet::new());
    assert_eq!((volumes.len(), host.paused().len()), (11, 0));
    for volume in &volumes {
        let wait = "until [ -e /calmed -a -s /drawn ]; do sleep 0.1; done";
        host.inside(volume, &format!("touch /calm; hostname >> /note; {wait}"));
    }
    for volume in &volumes {
        let answer = host.tell(volume, volume);
        assert_eq!((&answer.identity, answer.notes), (&identity, format!("shared {volume}")));
        assert!(random.insert(answer.randomness));
        assert!(random.insert(host.inside(volume, "cat /drawn")));
        assert_clock_was_set(&host, volume, earliest);
        let note = host.inside(volume, "sync; echo 3 > /proc/sys/vm/drop_caches; cat /note");
        assert_eq!(note, format!("shared\n{volume}"));
        host.stop_clean(volume);
    }
    host.assert_nothing_left();
    host.run(&["fsck"]);
}

#[test]
fn memory_goes_wherever_its_disk_goes_until_that_is_written() {
    let mut host = Guests(Host::start());
    let identity = host.start_keeper("box");
    let resumes_with = |host: &Guests, volume: &str, notes: &str| {
        host.run(&["vm", "resume", volume]);
        let answer = host.tell(volume, "");
        assert_eq!((&answer.identity, answer.notes.as_str()), (&identity, notes));
    };
    let cannot_resume = |host: &Guests, volume: &str| {
        assert_contains(&host.fail(&["vm", "resume", volume]), "holds no paused sandbox");
    };
    host.run(&["checkpoint", "box", "cold"]);
    let disk_mib = stored_mib(&host);
    host.tell("box", "one");
    let first = host.json(&["vm", "pause", "box"])["stored_bytes"].as_u64().unwrap();
    host.run(&["checkpoint", "box", "one"]);
    assert_eq!((host.running().len(), host.paused()), (0, vec!["box".to_owned()]));
    for refused in [&["vm", "start", "box"][..], &["attach", "box", "--nbd", "box.nbd"]] {
        assert_contains(&host.fail(refused), "coppice vm resume box");
    }
    host.run(&["attach", "box", "--nbd", "reader.nbd", "--read-only"]);
    host.run(&["detach", "box"]);
    host.assert_nothing_left();
    host.restart();

    resumes_with(&host, "box", "one");
    assert_contains(&host.fail(&["vm", "resume", "box"]), "a sandbox runs on box");
    host.run(&["branch", "box", "live"]);
    cannot_resume(&host, "live");
    host.tell("box", "two");
    host.restart();
    let second = host.json(&["vm", "pause", "box"])["stored_bytes"].as_u64().unwrap();
    assert!(first > 40 * MIB && second < first / 4, "{first}, then {second}");

    host.run(&["branch", "box", "written"]);
    host.connect("written").write(1 << 30, &[1; 512]).unwrap();
    host.run(&["detach", "written"]);
    cannot_resume(&host, "written");
    host.run(&["restore", "box@cold"]);
    cannot_resume(&host, "box");
    assert_contains(&host.fail(&["vm", "fork", "box", "none"]), "coppice branch");
    assert_contains(&host.fail(&["vm", "fork", "box@one", "fine", "live"]), "live is taken");
    host.run(&["vm", "fork", "box@one", "early"]);
    assert_eq!(host.tell("early", "").notes, "one");
    host.run(&["vm", "stop", "early"]);

    host.run(&["restore", "box@before-restore-1"]);
    host.run(&["branch", "box", "heir"]);
    host.run(&["vm", "stop", "box"]);
    cannot_resume(&host, "box");
    host.run(&["delete", "box", "--with-checkpoints"]);
    host.run(&["delete", "live"]);
    host.run(&["resize", "heir", "3G"]);
    assert!(stored_mib(&host) > disk_mib + 30);
    resumes_with(&host, "heir", "one two");
    host.stop_clean("heir");
    assert_eq!(host.names(), ["early", "heir", "written"]);
    assert!(stored_mib(&host) < disk_mib + 15);
    host.run(&["fsck"]);
}

#[test]
fn commands_run_on_through_a_fork_and_outlive_their_client_in_a_copy() {
    let host = Guests(Host::start());
    host.import_busybox("box", &[]);
    host.boot("box", &["--memory", "160M", "--cpus", "2"]);
    let mut copy = host
        .exec("box", "exec md5sum")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut chatter =
        host.exec("box", "exec yes").stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let mut input = copy.stdin.take().unwrap();
    let (stop, stopped) = std::sync::mpsc::channel::<()>();
    let feeder = std::thread::spawn(move || {
        let mut sent = Vec::new();
        while stopped.recv_timeout(Duration::from_millis(2)).is_err() {
            let chunk = crate::support::noise(sent.len() as u64, 999);
            std::io::Write::write_all(&mut input, &chunk).unwrap();
            sent.extend(chunk);
        }
        sent
    });
    let count = |volume| host.inside(volume, "pidof md5sum yes | wc -w");
    wait_until("both run", || count("box") == "2");
    host.run(&["vm", "fork", "box", "twin"]);
    assert_eq!(count("twin"), "2");
    let written = || host.inside("twin", "awk '/wchar/ { print $2 }' /proc/$(pidof yes)/io");
    wait_until("output is discarded", || written() != written());
    host.run(&["vm", "stop", "twin"]);

    stop.send(()).unwrap();
    std::fs::write(host.path("sent"), feeder.join().unwrap()).unwrap();
    assert_eq!(copy.wait_with_output().unwrap().stdout, host.shell("md5sum < sent").as_bytes());
    host.run(&["vm", "pause", "box"]);
    assert_eq!(chatter.wait().unwrap().code(), Some(1));
    host.run(&["vm", "resume", "box"]);
    assert_eq!(count("box"), "1");
}

#[test]
fn a_pause_that_fills_the_disk_leaves_the_guest_running() {
    let mount = LoopMount::ext4(512 * MIB);
    let mut host = Guests(Host::start_at(mount.path().join("data"), &[]));
    let identity = host.start_keeper("box");
    host.shell(
        "cd $COPPICE_DATA; fallocate -l $(($(df --output=avail . | tail -1) - 70000))K filler",
    );
    for command in [&["vm", "pause", "box"][..], &["vm", "fork", "box", "twin"]] {
        assert_contains(&host.fail(command), "full");
        assert_eq!(host.tell("box", "on").identity, identity);
    }
    assert_eq!(host.names(), ["box"]);
    host.shell("rm $COPPICE_DATA/filler");
    host.run(&["vm", "pause", "box"]);

    mount.cut_power();
    host.kill();
    mount.remount();
    host.restart();
    host.run(&["vm", "resume", "box"]);
    assert_eq!(host.tell("box", "").notes, "on on");
    host.stop_clean("box");
}
