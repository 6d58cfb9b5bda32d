//! Real NBD clients, and the requests that have broken other stores.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use crate::support::{GIB, Host, MIB, NbdCommand, assert_contains, noise};

const URI: &str = "uri=nbd+unix:///?socket=disk.nbd";

#[test]
fn qemu_and_libnbd_tools_agree_on_the_contents() {
    let host = Host::start();
    host.create("disk", "64M");
    let map = host.shell(&format!(
        "{URI}; for seed in a b; do
           truncate -s 64M $seed.img
           dd if=/dev/urandom of=$seed.img bs=1M seek=8 count=24 conv=notrunc status=none
         done
         nbdinfo --can multi-conn $uri; nbdinfo --can trim $uri; nbdinfo --can fua $uri
         qemu-img convert -n -f raw -O raw a.img $uri; nbdcopy $uri - | cmp - a.img
         nbdcopy --flush --connections=4 b.img $uri; qemu-img compare -q -f raw -F raw b.img $uri
         for target in b.img $uri; do
           qemu-io -f raw -d unmap -c 'write -P 7 9000001 70001' -c 'write -z -u 16M 1M' -c flush \
             -c 'read -P 7 9000001 70001' $target > /dev/null
         done
         $COPPICE export disk out.img > /dev/null; cmp out.img b.img
         nbdinfo --map --totals $uri"
    ));
    assert_contains(
        map.lines().find(|line| line.ends_with("data")).unwrap(),
        &(23 * MIB).to_string(),
    );
}

#[test]
fn fio_verifies_what_it_wrote_also_after_a_kill() {
    let mut host = Host::start();
    host.create("disk", "32M");
    let fio = format!(
        "{URI}; fio --name=verify --ioengine=nbd --uri=$uri --size=32M --rw=randwrite \
         --bsrange=512-64k --iodepth=32 --fsync=64 --verify=crc32c --verify_fatal=1"
    );
    host.shell(&fio);
    host.restart();
    assert_contains(&host.shell(&format!("{fio} --verify_only")), "READ:");
}

#[test]
fn trim_on_a_blank_disk_stores_nothing() {
    let mut host = Host::start();
    let mut disk = host.create("disk", "1T");
    for offset in (0..1024).step_by(2) {
        disk.trim(offset * GIB, 2 * GIB).unwrap();
    }
    disk.trim(512, 1024).unwrap();
    disk.flush().unwrap();
    host.restart();
    assert_eq!(host.connect("disk").read(0, 8192).unwrap(), [0; 8192]);
    assert_eq!(host.json(&["info", "disk"])["data_bytes"], 0);
    host.run(&["fsck"]);
}

#[test]
fn large_write_zeroes_finish_while_the_client_drains_reads_slowly() {
    let host = Host::start_with(&["--memory", "128M"]);
    let mut disk = host.create("disk", "200G");
    let data = noise(1, 4 * MIB as usize);
    disk.write(0, &data).unwrap();
    disk.write(64 * GIB, &data).unwrap();
    for pair in 0..64 {
        disk.send(NbdCommand::Read, 2 * pair, 0, 4 * MIB, &[]).unwrap();
        disk.send(NbdCommand::WriteZeroes, 2 * pair + 1, (1 + 3 * pair) * GIB, 3 * GIB, &[])
            .unwrap();
    }
    // The stalled client must hold up no other.
    host.create("other", "4M").write_fua(0, &data).unwrap();
    for _ in 0..128 {
        if disk.receive().unwrap().is_multiple_of(2) {
            std::thread::sleep(std::time::Duration::from_millis(5));
            assert!(disk.receive_data(data.len()).unwrap() == data);
        }
    }
    assert_eq!(host.json(&["info", "disk"])["data_bytes"], 4 * MIB);
}

#[test]
fn a_bad_request_ends_at_most_its_own_connection() {
    let host = Host::start();
    let mut good = host.create("disk", "1M");
    good.write(0, &noise(1, 4096)).unwrap();
    let mut garbage = UnixStream::connect(host.nbd_socket("disk")).unwrap();
    garbage.write_all(&noise(2, 4096)).unwrap();
    // Ends with a close or a reset.
    let _ = garbage.read_to_end(&mut Vec::new());
    for (offset, length) in [(0, u32::MAX.into()), (MIB, 512), (u64::MAX - 511, 1024)] {
        let mut bad = host.connect("disk");
        bad.send(NbdCommand::Read, 0, offset, length, &[]).unwrap();
        assert!(bad.receive().is_err());
    }
    host.connect("disk").send(NbdCommand::Write, 0, 0, u32::MAX.into(), &[9; 4096]).unwrap();
    assert_eq!(good.read(0, 4096).unwrap(), noise(1, 4096));
}
