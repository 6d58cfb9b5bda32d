//! A volume's owner dies, freezes or is cut off, and another host takes its place.

use std::process::Command;
use std::thread;

use rustix::process::Signal;

use super::ledger::{Ledger, send_stray_write};
use super::{attachment_states, bytes_under, destroy, status, wait_for_three_replicas};
use crate::support::{self, Cluster, Guests, Host, MIB, Nbd, assert_contains, wait_until};

#[test]
fn a_host_and_a_zone_are_destroyed_in_mid_write() {
    let mut cluster = Cluster::start();
    let (mut first, second) = (cluster.host(), cluster.host());
    let (mut ledger, mut disk) = Ledger::create(&first, "vol", 8);
    let written = ledger.write_during(&mut disk, |progress| {
        // The last writes are then in two zones only, and one of these is lost.
        cluster.nodes[2].freeze();
        progress.wait_for_more();
        destroy(&mut first);
        cluster.nodes[0].wipe();
        cluster.nodes[2].thaw();
    });
    assert!(written.is_err() || disk.flush().is_err());

    let mut disk = second.connect("vol");
    ledger.check(&mut disk);
    ledger.write(&mut disk, 20);
    cluster.nodes[0].restart();
    second.run(&["fsck"]);
    wait_for_three_replicas(&second);
    first.restart();
    ledger.check_image(&first.contents("vol"));
}

#[test]
fn a_restarted_host_serves_on_only_if_it_stopped_cleanly() {
    let cluster = Cluster::start();
    let mut host = cluster.host();
    let (mut ledger, mut disk) = Ledger::create(&host, "vol", 2);
    disk.write(0, &[1; 512]).unwrap();
    ledger.contents[..512].fill(1);
    host.stop();
    host.restart();
    let mut disk = Nbd::connect(&host.nbd_socket("vol")).unwrap();
    ledger.check(&mut disk);

    ledger.write(&mut disk, 5);
    host.restart();
    assert_eq!(attachment_states(&host, "vol"), ["failed"]);
    assert_eq!(attachment_states(&cluster.host(), "vol"), ["failed"]);
    ledger.check(&mut host.connect("vol"));
    assert_eq!(attachment_states(&host, "vol"), ["serving"]);
}

/// `deposed` has been sent a stray write, which it can only now try to store.
fn assert_only_the_heir_writes(
    ledger: &mut Ledger,
    (deposed, mut old_disk): (&Host, Nbd),
    (heir, mut new_disk): (&Host, Nbd),
) {
    assert_eq!(old_disk.receive().unwrap_err().raw_os_error(), Some(libc::EIO));
    assert!(old_disk.write_fua(0, &[0xee; 512]).is_err());
    ledger.write(&mut new_disk, 10);
    ledger.check(&mut new_disk);
    wait_until("the old attachment is shown as failed", || {
        let info = support::output(&mut deposed.command(&["info", "vol"]));
        String::from_utf8_lossy(&info.stdout).contains("failed")
    });
    assert!(old_disk.read(0, 512).is_err());

    heir.run(&["detach", "vol"]);
    ledger.check(&mut deposed.connect("vol"));
    assert_eq!(attachment_states(deposed, "vol"), ["serving"]);
    heir.run(&["fsck"]);
}

#[test]
fn a_frozen_owner_wakes_after_a_takeover() {
    let cluster = Cluster::start();
    let (first, second) = (cluster.host(), cluster.host());
    let (mut ledger, mut old_disk) = Ledger::create(&first, "vol", 4);
    ledger.write(&mut old_disk, 10);
    first.freeze();
    send_stray_write(&mut old_disk);
    let mut new_disk = second.connect("vol");
    ledger.check(&mut new_disk);
    first.signal(Signal::CONT);
    assert_only_the_heir_writes(&mut ledger, (&first, old_disk), (&second, new_disk));
}

#[test]
fn of_two_hosts_that_take_over_at_once_one_wins() {
    let cluster = Cluster::start();
    let (mut first, rivals) = (cluster.host(), [cluster.host(), cluster.host()]);
    let names = ["one", "two", "three", "four"];
    let ledgers = names.map(|name| Ledger::create(&first, name, 1).0);
    destroy(&mut first);
    let attach = |host: &Host, name| {
        support::output(host.command(&["attach", name, "--nbd"]).arg(host.nbd_socket(name)))
    };
    let outcomes = thread::scope(|scope| {
        let race = |name| rivals.each_ref().map(|host| scope.spawn(move || attach(host, name)));
        names.map(race).map(|race| race.map(|attach| attach.join().unwrap()))
    });
    for ((name, mut ledger), outcomes) in names.into_iter().zip(ledgers).zip(outcomes) {
        let winner = usize::from(!outcomes[0].status.success());
        assert!(outcomes[winner].status.success(), "{outcomes:?}");
        assert_contains(&String::from_utf8_lossy(&outcomes[1 - winner].stderr), "is attached");
        assert!(!rivals[1 - winner].nbd_socket(name).exists());
        let mut disk = Nbd::connect(&rivals[winner].nbd_socket(name)).unwrap();
        ledger.check(&mut disk);
        ledger.write(&mut disk, 5);
        ledger.check_image(&rivals[1 - winner].contents(name));
    }
}

#[test]
fn a_reclaimer_is_deposed_while_it_moves_a_segment() {
    let cluster = Cluster::start_proxied();
    let (first, second) = (cluster.host(), cluster.host());
    let (mut ledger, mut disk) = Ledger::create(&second, "vol", 16);
    second.run(&["gc"]);
    // Enough waste for `gc`, and too little for the cleaning that runs unasked.
    disk.trim(0, 3 * MIB).unwrap();
    ledger.contents[..3 * MIB as usize].fill(0);
    second.run(&["detach", "vol"]);

    let set_delay = |millis| {
        let delay = std::time::Duration::from_millis(millis);
        cluster.nodes.iter().for_each(|node| node.proxy().set_delay(delay));
    };
    let stored_bytes = || bytes_under(&cluster.nodes[0].data());
    let goal_bytes = stored_bytes() + MIB;
    set_delay(50);
    thread::scope(|scope| {
        let deposed = scope.spawn(|| support::output(&mut first.command(&["gc"])));
        wait_until("the copy has begun", || stored_bytes() > goal_bytes || deposed.is_finished());
        first.freeze();
        set_delay(0);
        wait_until("the second host leads", || status(&second)["hosts"][1]["is_leader"] == true);
        let mut disk = second.connect("vol");
        ledger.write(&mut disk, 20);
        disk.trim(4 * MIB, 3 * MIB).unwrap();
        ledger.contents[4 * MIB as usize..7 * MIB as usize].fill(0);
        second.run(&["gc"]);
        let wake = |_: &_| {
            first.signal(Signal::CONT);
            deposed.join().unwrap();
        };
        ledger.write_during(&mut disk, wake).unwrap();
    });
    first.run(&["gc"]);
    first.run(&["fsck"]);
    ledger.check_image(&cluster.host().contents("vol"));
}

/// Moves this thread, and the processes that it starts, into an empty network.
fn enter_new_network() {
    // SAFETY: it takes no pointer, and this flag changes no memory or descriptor.
    let outcome = unsafe { libc::unshare(libc::CLONE_NEWNET) };
    assert_eq!(outcome, 0, "{}", std::io::Error::last_os_error());
}

fn configure_network(script: &str) {
    support::run(Command::new("sh").args(["-ec", &format!("PATH=$PATH:/usr/sbin\n{script}")]));
}

/// A host in a network of its own, which reaches the caller's loopback over the link `outer`.
fn host_behind_link(cluster: &Cluster) -> Host {
    let outer_thread = rustix::thread::gettid().as_raw_nonzero();
    let inner = thread::scope(|scope| {
        let (linked, wait_for_link) = std::sync::mpsc::channel();
        let (routed, wait_for_route) = std::sync::mpsc::channel();
        let inner = scope.spawn(move || {
            enter_new_network();
            configure_network(&format!(
                "ip link add inner type veth peer name outer netns {outer_thread}
                echo 1 > /proc/sys/net/ipv4/conf/inner/route_localnet
                ip address add 192.0.2.2/24 dev inner; ip link set inner up
                ip route add 127.0.0.0/8 via 192.0.2.1"
            ));
            linked.send(()).unwrap();
            wait_for_route.recv().unwrap();
            cluster.host_at("192.0.2.2:0", &[], Default::default())
        });
        wait_for_link.recv().unwrap();
        configure_network(
            "echo 1 > /proc/sys/net/ipv4/conf/outer/route_localnet
            ip address add 192.0.2.1/24 dev outer; ip link set outer up",
        );
        routed.send(()).unwrap();
        inner.join()
    });
    inner.unwrap()
}

#[test]
fn an_owner_is_cut_off_by_a_partition() {
    let test = || {
        enter_new_network();
        configure_network("ip link set lo up");
        let cluster = Cluster::start();
        let (first, second) = (host_behind_link(&cluster), cluster.host());
        let (mut ledger, mut old_disk) = Ledger::create(&first, "vol", 4);
        ledger.write(&mut old_disk, 10);
        assert_eq!(attachment_states(&second, "vol"), ["serving"]);
        configure_network("ip link set outer down");
        send_stray_write(&mut old_disk);
        let mut new_disk = second.connect("vol");
        ledger.check(&mut new_disk);
        configure_network("ip link set outer up");
        assert_only_the_heir_writes(&mut ledger, (&first, old_disk), (&second, new_disk));
    };
    thread::spawn(test).join().unwrap();
}

#[test]
fn debian_boots_on_a_second_host_after_the_first_and_a_zone_are_destroyed() {
    let root = support::run(&mut Command::new(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/scripts/debian-root"
    )));
    let mut cluster = Cluster::start();
    let (mut first, second) = (Guests(cluster.host()), Guests(cluster.host()));
    first.run(&["import", "debian", root.trim_end(), "--size", "2G"]);
    first.boot("debian", &[]);
    first.inside("debian", "echo unsynced > /root/early");
    second.run(&["branch", "debian", "copy"]);
    assert_contains(&second.fail(&["detach", "debian"]), "vm stop");
    let sum =
        first.inside("debian", "head -c 4M /dev/urandom > /root/work; sync; md5sum /root/work");

    first.kill();
    first.signal_vmms(Signal::KILL);
    destroy(&mut first);
    cluster.nodes[1].wipe();
    second.boot("debian", &[]);
    assert_contains(&second.inside("debian", "cat /etc/os-release"), "Debian");
    assert_eq!(second.inside("debian", "md5sum /root/work"), sum);
    second.stop_clean("debian");
    let early = second.shell(
        r#""$COPPICE" export copy copy.img >&2; PATH=$PATH:/usr/sbin
        e2fsck -y -E journal_only copy.img >&2; debugfs -R 'cat /root/early' copy.img"#,
    );
    assert_eq!(early, "unsynced\n");
}
