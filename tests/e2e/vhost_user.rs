//! Virtio-blk attachments, driven by the user-space client.

use coppice_vhost_client::{Client, Error, Options, Queue, Request, Status, feature};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::support::{Host, noise};

const DISK_BYTES: usize = 8 << 20;
const DEPTH: usize = 32;

fn attach(host: &Host, reference: &str, options: Options) -> Client {
    let socket = host.path(&format!("{reference}.vhost"));
    host.run(&["attach", reference, "--vhost-user", socket.to_str().unwrap()]);
    Client::connect(socket, options).unwrap()
}

fn host_with_disk() -> Host {
    let host = Host::start();
    host.run(&["create", "disk", "--size", &DISK_BYTES.to_string()]);
    host
}

#[test]
fn what_a_guest_writes_is_exported_and_checkpointed() {
    let host = host_with_disk();
    let options = Options { queues: 2, buffer_bytes: DISK_BYTES, ..Options::default() };
    let mut client = attach(&host, "disk", options);
    assert_eq!(client.size_bytes().unwrap(), DISK_BYTES as u64);
    let mut expected = vec![0; DISK_BYTES];
    for (index, (offset, length)) in
        [(512, 3 << 20), (4096, 512), (7 << 20, 1 << 20)].into_iter().enumerate()
    {
        let data = noise(index as u64, length);
        client.queues[index % 2].write(offset as u64, &data).unwrap();
        expected[offset..][..length].copy_from_slice(&data);
    }
    client.queues[0].run(Request::Discard { offset: 8192, length: 4608 }).unwrap();
    expected[8192..][..4608].fill(0);
    client.queues[1].run(Request::WriteZeroes { offset: 1 << 20, length: 1 << 20 }).unwrap();
    expected[1 << 20..2 << 20].fill(0);
    assert!(client.queues[1].read(0, DISK_BYTES).unwrap() == expected);
    assert!(host.contents("disk") == expected);

    host.run(&["checkpoint", "disk", "saved"]);
    client.queues[0].write(0, &[1; 4096]).unwrap();
    let mut saved = attach(&host, "disk@saved", options);
    assert_ne!(saved.features() & feature::READ_ONLY, 0);
    assert!(matches!(saved.queues[0].write(0, &[1; 512]), Err(Error::Failed(Status::IoError))));
    assert!(saved.queues[0].read(0, DISK_BYTES).unwrap() == expected);

    host.run(&["detach", "disk"]);
    assert!(matches!(client.queues[0].read(0, 512), Err(Error::Disconnected)));
}

/// A guest that keeps every slot busy. Each slot has its own stretch of the disk, so the model
/// holds whichever way slots overtake one another.
struct Guest {
    random: SmallRng,
    model: Vec<u8>,
    /// What each slot's read must return.
    expected: [Option<Vec<u8>>; DEPTH],
}

impl Guest {
    fn submit(&mut self, queue: &mut Queue, slot: usize) {
        const STRETCH_BYTES: usize = DISK_BYTES / DEPTH;
        let length = 512 * self.random.random_range(1..=64);
        let skip = 512 * self.random.random_range(0..=(STRETCH_BYTES - length) / 512);
        let start = slot * STRETCH_BYTES + skip;
        let (offset, bytes) = (start as u64, &mut self.model[start..][..length]);
        let request = match self.random.random_range(0..10) {
            0 => Request::Flush,
            1 => {
                bytes.fill(0);
                Request::WriteZeroes { offset, length }
            }
            2..5 => {
                self.expected[slot] = Some(bytes.to_vec());
                Request::Read { offset, length }
            }
            _ => {
                self.random.fill(bytes);
                queue.fill_buffer(slot, bytes).unwrap();
                Request::Write { offset, length }
            }
        };
        queue.submit(slot, request).unwrap();
    }

    /// The client fails on a repeated completion, and times out on a lost one.
    fn collect(&mut self, queue: &mut Queue) -> Vec<usize> {
        let completions = queue.wait().unwrap();
        for completion in &completions {
            assert_eq!(completion.status, Status::Ok);
            if let Some(expected) = self.expected[completion.slot].take() {
                assert!(queue.buffer(completion.slot, expected.len()).unwrap() == expected);
            }
        }
        completions.iter().map(|completion| completion.slot).collect()
    }
}

fn carry_on_through(end_host: fn(&mut Host), options: Options) {
    let mut host = host_with_disk();
    let mut client = attach(&host, "disk", Options { depth: DEPTH, ..options });
    let random = SmallRng::seed_from_u64(1);
    let mut guest = Guest { random, model: vec![0; DISK_BYTES], expected: Default::default() };
    (0..DEPTH).for_each(|slot| guest.submit(&mut client.queues[0], slot));
    for round in 0..12 {
        let queue = &mut client.queues[0];
        for _ in 0..round * 3 {
            guest.collect(queue).into_iter().for_each(|slot| guest.submit(queue, slot));
        }
        assert_eq!(queue.outstanding(), DEPTH);
        queue.ring.kick().unwrap();
        end_host(&mut host);
        host.restart();
        client.reconnect().unwrap();
    }
    while client.queues[0].outstanding() > 0 {
        guest.collect(&mut client.queues[0]);
    }
    assert!(host.contents("disk") == guest.model);
}

#[test]
fn a_kill_at_depth_32_loses_nothing() {
    carry_on_through(Host::kill, Options::default());
}

#[test]
fn a_kill_loses_nothing_when_the_vmm_keeps_no_record_and_cannot_flush() {
    let features = feature::EVENT_INDEX | feature::WRITE_ZEROES;
    carry_on_through(
        Host::kill,
        Options { features, track_in_flight: false, ..Options::default() },
    );
}

#[test]
fn a_clean_stop_at_depth_32_loses_nothing() {
    carry_on_through(Host::stop, Options::default());
}
