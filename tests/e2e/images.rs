//! Import and export of disk images.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{self, GIB, Host, LoopMount, MIB, assert_contains, noise};

#[test]
fn a_sparse_image_goes_in_and_out_with_its_holes() {
    let host = Host::start();
    host.shell(
        "truncate -s 1T in.img
         for at in 0 700 1048573; do
           dd if=/dev/urandom of=in.img bs=1M seek=$at count=3 conv=notrunc status=none
         done
         dd if=/dev/zero of=in.img bs=1M seek=100 count=20 conv=notrunc status=none",
    );
    assert_eq!(host.json(&["import", "disk", "in.img"])["size_bytes"], 1024 * GIB);
    assert_eq!(host.json(&["export", "disk", "out.img"])["data_bytes"], 9 * MIB);
    assert!(fs::metadata(host.path("out.img")).unwrap().blocks() * 512 < 10 * MIB);
    host.shell("qemu-img compare -f raw -F raw in.img out.img");
}

#[test]
fn an_odd_size_is_padded_and_size_only_grows() {
    let host = Host::start();
    let mut data = noise(1, 300_001);
    fs::write(host.path("odd.img"), &data).unwrap();
    host.run(&["import", "padded", "odd.img"]);
    data.resize(300_032, 0);
    assert!(host.contents("padded") == data);
    host.run(&["import", "grown", "odd.img", "--size", "1M"]);
    data.resize(MIB as usize, 0);
    assert!(host.contents("grown") == data);
    assert_contains(&host.fail(&["import", "shrunk", "odd.img", "--size", "4K"]), "--size");
    assert_contains(&host.fail(&["import", "absent", "absent.img"]), "absent.img");
    assert_eq!(host.names(), ["grown", "padded"]);
}

#[test]
fn a_block_device_is_an_image() {
    let host = Host::start();
    fs::write(host.path("in.img"), noise(1, MIB as usize)).unwrap();
    host.shell(
        "device=$(losetup --find --show --read-only in.img); trap 'losetup -d $device' EXIT
         $COPPICE import disk $device",
    );
    assert!(host.contents("disk") == noise(1, MIB as usize));
}

#[test]
fn a_vm_format_is_refused_with_a_command_that_converts_it() {
    let host = Host::start();
    let data = noise(1, MIB as usize);
    fs::write(host.path("plain"), &data).unwrap();
    let formats = ["qcow2", "qcow", "qed", "vmdk", "vhdx", "vdi", "vpc", "parallels"];
    let variants = ["vpc -o subformat=fixed", "vmdk -o subformat=monolithicFlat"];
    for (index, format) in formats.into_iter().chain(variants).enumerate() {
        host.shell(&format!("qemu-img convert -f raw -O {format} plain \"it's a.img\""));
        let name = format!("disk-{index}");
        let message = host.fail(&["import", &name, "it's a.img"]);
        assert_contains(&message, &format!("a {} image", format.split(' ').next().unwrap()));
        host.shell(message.split('`').nth(1).unwrap());
        host.run(&["import", &name, "disk.raw"]);
        assert!(host.contents(&name).starts_with(&data), "{format}");
    }
}

#[test]
fn what_is_packed_is_never_taken_for_a_disk() {
    let host = Host::start();
    host.shell(
        "head -c 64K /dev/urandom > disk.raw; touch empty
         for tool in gzip xz zstd bzip2; do $tool -c disk.raw > $tool; done; tar -cJf cloud disk.raw",
    );
    for (source, named) in [
        ("gzip", "gzip -dc"),
        ("xz", "xz -dc"),
        ("zstd", "zstd -dc"),
        ("bzip2", "bunzip2"),
        ("cloud", "disk.raw"),
        ("empty", "is empty"),
    ] {
        assert_contains(&host.fail(&["import", "disk", source]), named);
    }
    assert!(host.names().is_empty());
}

#[test]
fn a_failed_export_leaves_the_old_file_and_nothing_else() {
    let (small, host) = (LoopMount::ext4(16 * MIB), Host::start());
    host.create("disk", "24M").write(0, &noise(1, 24 * MIB as usize)).unwrap();
    let target = small.path().join("out.img");
    fs::write(&target, "old").unwrap();
    assert_contains(&host.fail(&["export", "disk", target.to_str().unwrap()]), "No space");
    host.fail(&["export", "absent", target.to_str().unwrap()]);
    assert_eq!(fs::read_to_string(&target).unwrap(), "old");
    assert_eq!(support::run(host.tool("ls").arg("-A").arg(small.path())), "lost+found\nout.img\n");
    host.shell("mkfifo pipe");
    assert_contains(&host.fail(&["export", "disk", "pipe"]), "not a regular file");
}

#[test]
fn an_interrupted_export_leaves_nothing() {
    let host = Host::start();
    host.run(&["create", "disk", "--size", "1M"]);
    fs::create_dir(host.path("out")).unwrap();
    let files = || fs::read_dir(host.path("out")).unwrap().count();
    host.signal(Signal::STOP);
    let mut export = host.command(&["export", "disk", "out/disk.img"]).spawn().unwrap();
    support::wait_until("the export has begun", || files() == 1);
    assert!(!host.path("out/disk.img").exists());
    kill_process(Pid::from_child(&export), Signal::INT).unwrap();
    assert_eq!((export.wait().unwrap().code(), files()), (Some(1), 0));
    host.signal(Signal::CONT);
    host.run(&["delete", "disk"]);
}

#[test]
fn progress_shows_only_on_a_terminal() {
    let host = Host::start();
    host.shell("head -c 1M /dev/urandom > in.img");
    assert_eq!(host.shell("$COPPICE import one in.img 2>&1"), "imported one (1.00 MiB)\n");
    let script = "TERM=xterm script -qec \"stty cols 80; $COPPICE import two in.img\" /dev/null";
    assert_contains(&host.shell(script), "importing");
}
