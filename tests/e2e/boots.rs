//! A host with an empty cache fetches what the last boot read, before it is asked to.

use coppice_testbed::{Minio, Proxy};

use crate::support::{Guests, Host, MIB, Nbd, files_under, noise, wait_until};

const READ_BYTES: usize = 64 << 10;

fn cached_bytes(host: &Host) -> u64 {
    files_under(&host.data().join("cache")).iter().map(|file| file.metadata().unwrap().len()).sum()
}

/// The next process starts with nothing.
fn chill(host: &mut Host) {
    host.run(&["gc"]);
    host.stop();
    host.shell("rm -rf data/cache");
    host.restart();
}

fn boot(host: &Host, name: &str) -> Nbd {
    let socket = host.nbd_socket(name);
    host.run(&["attach", name, "--boot", "--nbd", socket.to_str().unwrap()]);
    Nbd::connect(&socket).unwrap()
}

#[test]
fn a_branch_finds_what_its_sibling_read_and_never_old_data() {
    let minio = Minio::start().unwrap();
    let proxy = Proxy::start(minio.address()).unwrap();
    let environment = Minio::environment(proxy.address());
    let mut host = Host::start_in("data", &["--cold-store=s3://bucket/cold"], environment);
    let data = noise(1, 24 * MIB as usize);
    std::fs::write(host.path("image"), &data).unwrap();
    host.shell("$COPPICE import base image; for name in one two three; do $COPPICE branch base $name; done");
    let read_all = |disk: &mut Nbd, mebibytes: &[u64]| {
        for offset in mebibytes.iter().map(|at| at * MIB) {
            assert!(
                disk.read(offset, READ_BYTES).unwrap() == data[offset as usize..][..READ_BYTES]
            );
        }
    };
    let places = [20, 3, 11, 7, 23, 0];
    chill(&mut host);
    read_all(&mut boot(&host, "one"), &places);
    let needed_bytes = cached_bytes(&host);
    assert!((6 * READ_BYTES as u64..2 * MIB).contains(&needed_bytes));
    host.shell("$COPPICE detach one; $COPPICE delete one; $COPPICE delete base");

    chill(&mut host);
    let mut disk = boot(&host, "two");
    wait_until("all is fetched", || cached_bytes(&host) >= needed_bytes);
    proxy.set_refusing(true);
    proxy.cut();
    read_all(&mut disk, &places);
    assert_eq!(cached_bytes(&host), needed_bytes);
    proxy.set_refusing(false);

    // A write overtakes a fetch that hangs.
    chill(&mut host);
    let mut disk = host.connect("three");
    disk.write(MIB, &[1; 4096]).unwrap();
    proxy.set_stalled(true);
    boot(&host, "three");
    disk.write(20 * MIB, &[7; READ_BYTES]).unwrap();
    proxy.set_stalled(false);
    assert_eq!(disk.read(20 * MIB, READ_BYTES).unwrap(), [7; READ_BYTES]);
    read_all(&mut disk, &places[1..]);
    host.run(&["fsck"]);
}

#[test]
fn vm_start_records_a_boot_and_fetches_it() {
    let store = tempfile::tempdir().unwrap();
    let mut guests =
        Guests(Host::start_with(&[&format!("--cold-store=file://{}", store.path().display())]));
    guests.shell("mkdir base.root; for name in used unused; do head -c 16M /dev/urandom > base.root/$name; done");
    guests.import_busybox("base", &[]);
    guests.shell("$COPPICE branch base one; $COPPICE branch base two");
    guests.boot("one", &[]);
    guests.inside("one", "cat /used > /dev/null");
    guests.run(&["vm", "stop", "one"]);
    chill(&mut guests);
    guests.boot("two", &[]);
    wait_until("the file is fetched", || cached_bytes(&guests) >= 16 * MIB);
    assert!(cached_bytes(&guests) < 30 * MIB);
}
