use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use coppice_vhost_client::{Client, Request};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use vhost::vhost_user::{VhostUserFrontend, VhostUserVirtioFeatures};
use vhost::{VhostBackend, VhostUserDirtyLogRegion};

use crate::harness::Host;

const LOG_BYTES: usize = 4096;

fn give_log(client: &mut Client, seals: SealFlags) -> vhost::Result<File> {
    let log = File::from(memfd_create("log", MemfdFlags::ALLOW_SEALING).unwrap());
    log.set_len(LOG_BYTES as u64).unwrap();
    fcntl_add_seals(&log, seals).unwrap();
    let protocol = client.front_end.get_protocol_features()?;
    client.front_end.set_protocol_features(protocol)?;
    let (mmap_size, mmap_handle) = (LOG_BYTES as u64, log.as_raw_fd());
    let region = VhostUserDirtyLogRegion { mmap_size, mmap_offset: 0, mmap_handle };
    client.front_end.set_log_base(0, Some(region))?;
    client.front_end.set_features(client.features() | VhostUserVirtioFeatures::LOG_ALL.bits())?;
    Ok(log)
}

fn contents(file: &File) -> Vec<u8> {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    bytes
}

#[test]
fn the_pages_that_a_read_changes_are_logged_and_few_others() {
    let mut host = Host::new();
    let mut client = host.connect();
    let log = give_log(&mut client, SealFlags::SHRINK).unwrap();
    client.front_end.set_vring_enable(0, false).unwrap();
    client.queues[0].submit(3, Request::Read { offset: 0, length: 100 << 10 }).unwrap();
    client.queues[0].ring.kick().unwrap();
    let before = contents(&client.memory_file);
    log.write_all_at(&[0; LOG_BYTES], 0).unwrap();
    client.front_end.set_vring_enable(0, true).unwrap();
    host.stop();

    let (after, log) = (contents(&client.memory_file), contents(&log));
    let pages = before.chunks(4096).zip(after.chunks(4096)).enumerate();
    let changed: Vec<_> = pages.filter(|(_, (old, new))| old != new).map(|page| page.0).collect();
    assert!(changed.len() >= 26, "{changed:?}");
    assert!(changed.iter().all(|page| log[page / 8] & 1 << (page % 8) != 0), "{changed:?}");
    let marked: u32 = log.iter().map(|byte| byte.count_ones()).sum();
    assert!(marked as usize <= changed.len() + 2);
}

#[test]
fn a_log_that_could_shrink_is_refused() {
    let host = Host::new();
    assert!(give_log(&mut host.connect(), SealFlags::empty()).is_err());
    host.assert_unharmed();
}
