//! Well-formed requests, and what is negotiated.

use coppice_device::DeviceError;
use coppice_vhost_client::{Error, Options, Request, Status, feature};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::harness::{BUDGET_BYTES, DISK_BYTES, Host, drain, eventually, submit_block};

fn is_io_error<T>(result: Result<T, Error>) -> bool {
    matches!(result, Err(Error::Failed(Status::IoError)))
}

#[test]
fn random_requests_on_four_queues_match_a_model() {
    const SLOT_BYTES: usize = DISK_BYTES / 4 / 16;
    for (features, track_in_flight) in [(!0, true), (!feature::EVENT_INDEX, true), (!0, false)] {
        let host = Host::new();
        let features = features & Options::default().features;
        let options =
            Options { queues: 4, depth: 16, features, track_in_flight, ..Options::default() };
        let mut client = host.connect_with(options);
        let mut model = vec![0xee; DISK_BYTES];
        std::thread::scope(|scope| {
            let shares = client.queues.iter_mut().zip(model.chunks_mut(DISK_BYTES / 4));
            for (index, (queue, model)) in shares.enumerate() {
                scope.spawn(move || {
                    let mut random = StdRng::seed_from_u64(index as u64);
                    for _ in 0..60 {
                        // Each slot has a stretch of the disk to itself, so order cannot matter.
                        let mut reads = Vec::new();
                        for slot in 0..random.random_range(1..=16) {
                            let length = 512 * random.random_range(0..=SLOT_BYTES / 512);
                            let skip = 512 * random.random_range(0..=(SLOT_BYTES - length) / 512);
                            let start = slot * SLOT_BYTES + skip;
                            let offset = (index * DISK_BYTES / 4 + start) as u64;
                            let bytes = &mut model[start..][..length];
                            let request = match random.random_range(0..8) {
                                0 => Request::Flush,
                                1 => Request::Discard { offset, length },
                                2 => Request::WriteZeroes { offset, length },
                                3..6 => Request::Write { offset, length },
                                _ => Request::Read { offset, length },
                            };
                            match request {
                                Request::Read { .. } => reads.push((slot, bytes.to_vec())),
                                Request::Write { .. } => {
                                    random.fill(bytes);
                                    queue.fill_buffer(slot, bytes).unwrap();
                                }
                                Request::Flush => {}
                                _ => bytes.fill(0),
                            }
                            queue.submit(slot, request).unwrap();
                        }
                        drain(queue);
                        for (slot, expected) in reads {
                            assert!(queue.buffer(slot, expected.len()).unwrap() == expected);
                        }
                    }
                });
            }
        });
        assert!(host.device.memory.bytes() == model);
        eventually(|| host.budget.try_reserve(BUDGET_BYTES).is_some());
    }
}

#[test]
fn ring_indexes_wrap_around() {
    let host = Host::new();
    let queue = &mut host.connect().queues[0];
    for _ in 0..2200 {
        for slot in 0..31 {
            queue.submit(slot, Request::Read { offset: 0, length: 512 }).unwrap();
        }
        assert_eq!(drain(queue).len(), 31);
    }
}

#[test]
fn a_request_larger_than_the_budget_is_cut_between_blocks() {
    let host = Host::new();
    let length = 2 * BUDGET_BYTES + 1024;
    let mut client = host.connect_with(Options { buffer_bytes: length, ..Options::default() });
    let mut data = vec![0; length];
    StdRng::seed_from_u64(0).fill(&mut data[..]);
    client.queues[0].write(1536, &data).unwrap();
    assert!(client.queues[0].read(1536, length).unwrap() == data);
    assert!(host.device.memory.bytes()[1536..][..length] == data);
    let calls = host.device.write_calls.lock();
    assert_eq!(calls.len(), 5);
    assert!(calls[1..].iter().all(|(ranges, _)| ranges[0].0 % 4096 == 0));
}

#[test]
fn writes_that_arrive_together_are_one_batch_and_only_a_lone_one_may_block() {
    let host = Host::new();
    let queue = &mut host.connect().queues[0];
    (0..32).for_each(|slot| submit_block(queue, slot));
    drain(queue);
    queue.write(0, &[1; 512]).unwrap();
    let batch = (0..32).map(|block| (block * 4096, 4096)).collect();
    assert_eq!(*host.device.write_calls.lock(), [(batch, false), (vec![(0, 512)], true)]);
}

#[test]
fn changes_are_flushed_before_completion_exactly_when_the_driver_cannot_flush() {
    let changes = [
        Request::Write { offset: 0, length: 512 },
        Request::Discard { offset: 0, length: 512 },
        Request::WriteZeroes { offset: 0, length: 512 },
    ];
    for (features, unflushed) in [(feature::EVENT_INDEX, 0), (feature::FLUSH, 1)] {
        let mut host = Host::new();
        let mut client = host.connect_with(Options { features, ..Options::default() });
        for change in changes {
            client.queues[0].run(change).unwrap();
            assert_eq!(host.device.memory.unflushed_writes(), unflushed, "{change:?}");
            client.queues[0].run(Request::Flush).unwrap();
            assert_eq!(host.device.memory.unflushed_writes(), 0);
            host.stop();
            host.start();
            client.reconnect().unwrap();
        }
    }
}

#[test]
fn a_read_only_disk_says_so_and_refuses_changes() {
    let host = Host::with(true);
    let mut client = host.connect();
    assert_eq!(client.features() & (feature::READ_ONLY | feature::DISCARD), feature::READ_ONLY);
    assert!(is_io_error(client.queues[0].write(0, &[1; 512])));
    assert!(is_io_error(client.queues[0].run(Request::Discard { offset: 0, length: 512 })));
    assert!(is_io_error(client.queues[0].run(Request::WriteZeroes { offset: 0, length: 512 })));
    drop(client);
    host.assert_unharmed();
}

#[test]
fn a_device_error_fails_its_request_and_gives_the_guest_no_data() {
    let host = Host::new();
    let queue = &mut host.connect().queues[0];
    host.device.memory.fail_with(Some(DeviceError::NoSpace));
    assert!(is_io_error(queue.write(0, &[1; 512])));
    assert!(is_io_error(queue.run(Request::Flush)));
    assert!(is_io_error(queue.read(0, 512)));
    assert_eq!(queue.buffer(0, 512).unwrap(), [1; 512]);
    host.device.memory.fail_with(None);
    assert_eq!(queue.read(0, 512).unwrap(), [0xee; 512]);
}

#[test]
fn a_write_past_the_end_does_not_fail_its_batch() {
    let host = Host::new();
    let queue = &mut host.connect().queues[0];
    queue.submit(0, Request::Write { offset: DISK_BYTES as u64 - 512, length: 1024 }).unwrap();
    submit_block(queue, 1);
    let mut statuses = [None; 2];
    while queue.outstanding() > 0 {
        queue.wait().unwrap().iter().for_each(|done| statuses[done.slot] = Some(done.status));
    }
    assert_eq!(statuses, [Some(Status::IoError), Some(Status::Ok)]);
}

#[test]
fn the_disk_describes_itself() {
    let host = Host::new();
    let mut client = host.connect();
    assert_eq!(client.size_bytes().unwrap(), DISK_BYTES as u64);
    let space: [u8; 60] = client.config(0).unwrap();
    assert_eq!(space[20..25], [0, 2, 0, 0, 3], "sectors of 512 bytes, 8 to a block");
    assert_eq!(space[34..36], 256u16.to_le_bytes(), "queues");
    assert_eq!(client.config::<60>(0x100).unwrap(), space, "where Cloud Hypervisor reads it");
    assert_eq!(client.config::<8>(200).unwrap(), [0; 8]);
    client.queues[0].run(Request::GetId).unwrap();
    assert_eq!(client.queues[0].buffer(0, 21).unwrap(), b"a-name-of-more-than-\0");
}
