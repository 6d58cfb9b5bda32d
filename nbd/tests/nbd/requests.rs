use std::io::Write;
use std::sync::Arc;

use coppice_device::{Allocation, BlockDevice, DeviceError, MemoryDevice};
use coppice_nbd::Timeouts;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::client::*;
use crate::fixture::{Fixture, MIB, eventually, noise};

const EPERM: u32 = 1;
const EIO: u32 = 5;
const EINVAL: u32 = 22;
const ENOSPC: u32 = 28;

#[test]
fn flush_and_fua_reach_the_device_before_their_reply() {
    let fixture = Fixture::holding(vec![0; 2 * MIB]);
    let (mut client, mut other) = (fixture.client(), fixture.client());
    client.write(0, 0, &[1; 512]).unwrap();
    assert_eq!(fixture.device.unflushed_writes(), 1);
    other.call(FLUSH, 0, 0, 0).unwrap();
    assert_eq!(fixture.device.unflushed_writes(), 0);
    for length in [512, MIB] {
        client.write(FUA, 0, &vec![1; length]).unwrap();
        assert_eq!(fixture.device.unflushed_writes(), 0);
    }
    for command in [TRIM, WRITE_ZEROES] {
        client.call(command, FUA, 0, 512).unwrap();
        assert_eq!(fixture.device.unflushed_writes(), 0);
    }
}

#[test]
fn block_status_follows_trims_and_zeroing() {
    let fixture = Fixture::holding(vec![1; MIB]);
    let mut client = fixture.client();
    client.call(TRIM, 0, 4096, 512).unwrap();
    client.call(WRITE_ZEROES, NO_HOLE | FAST_ZERO, 4608, 1024).unwrap();
    client.call(CACHE, 0, 0, MIB).unwrap();
    let words = |words: &[u32]| Ok(words.iter().flat_map(|word| word.to_be_bytes()).collect());
    assert_eq!(client.call(BLOCK_STATUS, 0, 0, 8192), words(&[4096, 0, 1536, 3, 2560, 0]));
    assert_eq!(client.call(BLOCK_STATUS, REQ_ONE, 4096, 8192), words(&[1536, 3]));
    assert_eq!(client.call(READ, DF, 3584, 1024), Ok([[1; 512], [0; 512]].concat()));

    client.write(0, 0, &[[1; 512], [0; 512]].concat().repeat(1024)).unwrap();
    assert_eq!(client.call(BLOCK_STATUS, 0, 0, MIB), words(&[512, 0, 512, 3].repeat(256)));
}

#[test]
fn invalid_requests_get_errors_and_change_nothing() {
    let size = 33 * MIB;
    let fixture = Fixture::holding(vec![7; size]);
    let mut simple = Client::connect(&fixture.socket()).go();
    assert_eq!(simple.call(READ, DF, 0, 512), Err(EINVAL));
    for mut client in [fixture.client(), simple] {
        for (command, flags, offset, length, error) in [
            (99, 0, 0, 512, EINVAL),
            (READ, 1 << 9, 0, 512, EINVAL),
            (READ, 0, 0, 0, EINVAL),
            (READ, 0, 1, 512, EINVAL),
            (READ, 0, size, 512, EINVAL),
            (READ, 0, usize::MAX - 511, 1024, EINVAL),
            (READ, 0, 0, size, EINVAL),
            (TRIM, FAST_ZERO, 0, 512, EINVAL),
            (TRIM, 0, size, 512, EINVAL),
            (WRITE_ZEROES, 0, size, 512, ENOSPC),
            (CACHE, 0, size, 512, EINVAL),
            (BLOCK_STATUS, 0, size, 512, EINVAL),
        ] {
            assert_eq!(client.call(command, flags, offset, length), Err(error));
        }
        assert_eq!(client.write(0, 0, &[1; 100]), Err(EINVAL));
        assert_eq!(client.write(0, 0, &[]), Err(EINVAL));
        assert_eq!(client.write(0, size - 512, &vec![1; MIB]), Err(ENOSPC));
        assert_eq!(client.call(READ, FUA, 0, 512), Ok(vec![7; 512]));
    }
    assert!(fixture.device.bytes() == vec![7; size]);
}

#[test]
fn an_invalid_write_does_not_fail_its_neighbours() {
    let fixture = Fixture::holding(vec![0; MIB]);
    let mut client = fixture.client();
    let writes = [0, MIB, 512].map(|offset| client.write_message(0, offset, &[1; 512]));
    client.send(&writes.concat());
    assert_eq!(client.replies(3), [Ok(vec![]), Err(ENOSPC), Ok(vec![])]);
    assert_eq!(fixture.device.bytes()[..1024], [1; 1024]);
}

#[test]
fn a_read_only_device_refuses_every_change() {
    let fixture = Fixture::new(MemoryDevice::new(vec![7; MIB], true), MIB, Timeouts::default());
    let mut client = fixture.client();
    assert_eq!(client.write(0, 0, &[1; 512]), Err(EPERM));
    assert_eq!(client.call(TRIM, 0, 0, 512), Err(EPERM));
    assert_eq!(client.call(WRITE_ZEROES, 0, 0, 512), Err(EPERM));
    assert_eq!(client.call(READ, 0, 0, 512), Ok(vec![7; 512]));
}

#[test]
fn device_failures_become_errors_without_data() {
    let fixture = Fixture::holding(vec![7; MIB]);
    let damage = DeviceError::Io(Arc::new(std::io::Error::other("damaged")));
    for mut client in [fixture.client(), Client::connect(&fixture.socket()).go()] {
        for (failure, error) in [(damage.clone(), EIO), (DeviceError::NoSpace, ENOSPC)] {
            fixture.device.fail_with(Some(failure));
            assert_eq!(client.call(READ, 0, 0, 512), Err(error));
            assert_eq!(client.write(0, 0, &[1; 512]), Err(error));
            assert_eq!(client.call(FLUSH, 0, 0, 0), Err(error));
        }
        fixture.device.fail_with(None);
        assert_eq!(client.call(READ, 0, 0, 512), Ok(vec![7; 512]));
    }
}

#[test]
fn garbage_and_oversized_or_cut_writes_end_only_their_connection() {
    let fixture = Fixture::holding(vec![7; 33 * MIB]);
    let mut bystander = fixture.client();
    let mut client = fixture.client();
    client.send(&[0xaa; 28]);
    client.expect_end();
    let mut client = fixture.client();
    client.submit(WRITE, 0, 0, 32 * MIB + 512);
    client.expect_end();
    for length in [4096, MIB] {
        let mut client = fixture.client();
        client.submit(WRITE, 0, 0, length);
        client.send(&[1; 1024]);
        client.stream.shutdown(std::net::Shutdown::Write).unwrap();
        assert_eq!(client.expect_end(), b"");
    }
    assert_eq!(bystander.call(READ, 0, 0, 4096), Ok(vec![7; 4096]));
}

#[test]
fn writes_sent_before_a_disconnect_are_carried_out() {
    let fixture = Fixture::holding(vec![0; MIB]);
    let mut client = fixture.client();
    client.stream.shutdown(std::net::Shutdown::Read).unwrap();
    for offset in (0..MIB).step_by(2048) {
        let message = client.write_message(0, offset, &[1; 2048]);
        client.send(&message);
    }
    client.submit(DISCONNECT, 0, 0, 0);
    drop(client);
    eventually(|| fixture.device.bytes() == vec![1; MIB]);
}

#[test]
fn the_largest_request_works_within_a_smaller_budget() {
    let device = MemoryDevice::new(vec![0; 32 * MIB], false);
    let fixture = Fixture::new(device, MIB, Timeouts::default());
    let (mut client, data) = (fixture.client(), noise(1, 32 * MIB));
    client.write(0, 0, &data).unwrap();
    assert!(client.call(READ, 0, 0, 32 * MIB) == Ok(data));
}

/// Requests of mixed sizes on separate ranges, cut into pieces anywhere, with a device that
/// sometimes waits and budgets that are ample, tight and tiny.
#[test]
fn pipelined_requests_agree_with_a_model() {
    for (seed, budget_bytes) in (0..).zip([64 * MIB, MIB, 300 << 10, 4096].repeat(3)) {
        let mut random = StdRng::seed_from_u64(seed);
        let mut model = noise(seed, 8 * MIB);
        let device = MemoryDevice::new(model.clone(), false);
        let fixture = Fixture::new(device, budget_bytes, Timeouts::default());
        let mut client = fixture.client();
        let (mut script, mut expected, mut offset) = (Vec::new(), Vec::new(), 0);
        while offset < 7 * MIB {
            let sectors_max = [2, 8, 8, 8, 8, 40, 140, 600][random.random_range(0..8)];
            let length = 512 * random.random_range(1..=sectors_max);
            let range = &mut model[offset..offset + length];
            let command = [READ, WRITE, WRITE, WRITE, TRIM][random.random_range(0..5)];
            script.extend(client.header(command, random.random_range(0..=FUA), offset, length));
            expected.push(Ok(if command == READ { range.to_vec() } else { vec![] }));
            if command == WRITE {
                random.fill(range);
                script.extend_from_slice(range);
            } else if command == TRIM {
                range.fill(0);
            }
            offset += length;
        }
        let (mut sender, gate) = (client.stream.try_clone().unwrap(), &fixture.device.gate);
        std::thread::scope(|scope| {
            scope.spawn(move || {
                let mut rest = &script[..];
                while !rest.is_empty() {
                    let piece = rest.split_off(..random.random_range(1..90_000).min(rest.len()));
                    sender.write_all(piece.unwrap()).unwrap();
                    let _closed = gate.blocking_write();
                    std::thread::sleep(std::time::Duration::from_micros(200));
                }
            });
            assert!(client.replies(expected.len()) == expected, "seed {seed}");
        });
        assert!(fixture.device.bytes() == model, "seed {seed}");
    }
}

#[test]
fn a_client_that_reconnects_is_served_only_after_its_stalled_writes() {
    /// Holds back only the writes of ones.
    struct SlowWrites(MemoryDevice, tokio::sync::Semaphore);
    impl BlockDevice for SlowWrites {
        fn size_bytes(&self) -> u64 {
            self.0.size_bytes()
        }
        fn is_read_only(&self) -> bool {
            false
        }
        async fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<(), DeviceError> {
            self.0.read(offset, buffer).await
        }
        async fn write(&self, writes: &[coppice_device::Write<'_>]) -> Result<(), DeviceError> {
            if writes[0].data[0] == 1 {
                drop(self.1.acquire().await);
            }
            self.0.write(writes).await
        }
        async fn write_zeroes(&self, offset: u64, length: u64) -> Result<(), DeviceError> {
            self.0.write_zeroes(offset, length).await
        }
        async fn flush(&self) -> Result<(), DeviceError> {
            self.0.flush().await
        }
        async fn allocation(
            &self,
            at: u64,
            length: u64,
            most: usize,
        ) -> Result<Vec<Allocation>, DeviceError> {
            self.0.allocation(at, length, most).await
        }
        async fn prefetch(&self, _: u64, _: u64) -> Result<(), DeviceError> {
            Ok(())
        }
    }
    let device = SlowWrites(MemoryDevice::new(vec![0; MIB], false), tokio::sync::Semaphore::new(0));
    let fixture = Fixture::new(device, 64 * MIB, Timeouts::default());
    let mut first = fixture.client();
    let stalled = first.write_message(0, 0, &[1; 512]);
    first.send(&stalled);
    first.call(FLUSH, 0, 0, 0).unwrap();
    drop(first);

    let mut second = fixture.client();
    let newer = second.write_message(FUA, 0, &[2; 512]);
    second.send(&newer);
    std::thread::sleep(std::time::Duration::from_millis(200));
    fixture.device.1.add_permits(1);
    second.reply().1.unwrap();
    eventually(|| fixture.device.1.available_permits() == 1);
    std::thread::sleep(std::time::Duration::from_millis(50));
    assert_eq!(fixture.device.0.bytes()[..512], [2; 512]);
}
