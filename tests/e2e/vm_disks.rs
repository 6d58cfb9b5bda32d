//! A real kernel's block drivers against the host.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::Signal;

use crate::support::{Guests, Host, wait_until};

/// Each pass writes every block of a new file once, so a lost write cannot pass for an older one.
const FIO: &str = "fio --name=pass$pass --directory=/mnt --size=24M --rw=randwrite --bs=4k \
    --direct=1 --ioengine=libaio --iodepth=32 --verify=crc32c --verify_fatal=1 --thread";

#[test]
fn a_guest_at_queue_depth_32_outlives_its_host_with_nothing_lost() {
    let mut host = Guests(Host::start());
    host.import_busybox("box", &["fio"]);
    host.boot("box", &["--cpus", "2"]);
    let boot_id = host.inside("box", "cat /proc/sys/kernel/random/boot_id");
    host.inside(
        "box",
        &format!(
            "(for pass in $(seq 60); do {FIO} || touch /failed; [ -e /stop ] && break; done
              echo $pass > /passes) > /log 2>&1 &"
        ),
    );

    for round in 0..5 {
        // Its input leaves half a frame in the port when the host dies.
        let mut streaming = host.exec("box", "wc -c");
        streaming.stdin(File::open("/dev/zero").unwrap()).stderr(Stdio::null());
        let mut streaming = streaming.spawn().unwrap();
        host.inside(
            "box",
            "until pidof wc; do sleep 0.1; done
             until read r w < /sys/block/vda/inflight && [ $((r + w)) -ge 8 ]; do [ ! -e /passes ]; done",
        );
        match round {
            0 => host.stop(),
            // The guest fills its queue while nobody serves it.
            1 | 2 => {
                host.signal(Signal::STOP);
                std::thread::sleep(Duration::from_millis(300));
            }
            _ => {}
        }
        host.restart();
        assert_eq!(streaming.wait().unwrap().code(), Some(1));
        assert_eq!(host.running(), ["box"]);
        wait_until("the orphaned command is killed", || {
            host.inside("box", "pidof wc || :").is_empty()
        });
    }

    host.inside("box", "touch /stop");
    wait_until("fio ends", || !host.inside("box", "cat /passes || :").is_empty());
    host.inside("box", "cat /log; [ ! -e /failed ]");
    host.inside("box", &format!("for pass in $(seq $(cat /passes)); do {FIO} --verify_only; done"));
    assert_eq!(
        host.inside("box", "dmesg | grep -iE 'I/O error|is not a head|EXT4-fs error' || :"),
        ""
    );
    assert_eq!(host.inside("box", "cat /proc/sys/kernel/random/boot_id"), boot_id);
    host.stop_clean("box");
    host.assert_nothing_left();
}

#[test]
fn the_kernels_nbd_client_formats_mounts_writes_and_reads_a_volume() {
    let host = Guests(Host::start());
    host.import_busybox("box", &["nbd-client", "mke2fs"]);
    host.boot("box", &["--module", "nbd"]);
    host.run(&["create", "disk", "--size", "256M"]);
    // The guest has no network: a command's streams join its loopback port to the host's socket.
    let socket = OwnedFd::from(UnixStream::connect(host.attach_nbd("disk")).unwrap());
    let mut bridge = host.exec("box", "exec nc -l -p 10809");
    let mut bridge = bridge.stdin(socket.try_clone().unwrap()).stdout(socket).spawn().unwrap();
    wait_until("the bridge listens", || host.inside("box", "netstat -ltn").contains(":10809"));

    let digest = host.inside(
        "box",
        "{ /usr/bin/nbd-client 127.0.0.1 10809 /dev/nbd0 -N disk
           /usr/bin/mke2fs -q -t ext4 /dev/nbd0
           mount /dev/nbd0 /mnt
           head -c 4000000 /dev/urandom | tee /original > /mnt/file
           fstrim /mnt
           umount /mnt
           echo 3 > /proc/sys/vm/drop_caches
           mount -o ro /dev/nbd0 /mnt
           cmp /original /mnt/file
           umount /mnt
           /usr/bin/nbd-client -d /dev/nbd0
         } >&2
         md5sum < /original",
    );
    assert!(bridge.wait().unwrap().success());
    let stored = host.shell(
        "PATH=$PATH:/usr/sbin
         $COPPICE export disk disk.img >&2 && e2fsck -fn disk.img >&2
         debugfs -R 'cat /file' disk.img | md5sum",
    );
    assert_eq!(stored.trim_end(), digest);
}
