//! What the device sees: batches, overlap, limits and permission to block.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use coppice_device::{Allocation, BlockDevice, DeviceError, Write};
use coppice_nbd::Timeouts;
use coppice_runtime::blocking::inline_permitted;
use tokio::sync::Semaphore;

use crate::client::*;
use crate::fixture::{Fixture, MIB, eventually};

/// Records each call. Flushes, and writes at `SLOW_OFFSET`, wait for a permit.
struct Recorder {
    /// How many requests each call served, and whether it might block the thread.
    calls: Mutex<Vec<(usize, bool)>>,
    permits: Semaphore,
}

const SLOW_OFFSET: usize = 8 * MIB;

impl Recorder {
    fn start() -> Fixture<Self> {
        let recorder = Self { calls: Mutex::default(), permits: Semaphore::new(0) };
        Fixture::new(recorder, 64 * MIB, Timeouts::default())
    }

    fn calls(&self) -> Vec<(usize, bool)> {
        self.calls.lock().unwrap().clone()
    }

    async fn record(&self, request_count: usize, is_slow: bool) -> Result<(), DeviceError> {
        self.calls.lock().unwrap().push((request_count, inline_permitted()));
        if is_slow {
            self.permits.acquire().await.unwrap().forget();
        }
        Ok(())
    }
}

impl BlockDevice for Recorder {
    fn size_bytes(&self) -> u64 {
        1 << 30
    }

    fn is_read_only(&self) -> bool {
        false
    }

    async fn read(&self, _: u64, _: &mut [u8]) -> Result<(), DeviceError> {
        self.record(1, false).await
    }

    async fn write(&self, writes: &[Write<'_>]) -> Result<(), DeviceError> {
        self.record(writes.len(), writes[0].offset == SLOW_OFFSET as u64).await
    }

    async fn write_zeroes(&self, _: u64, _: u64) -> Result<(), DeviceError> {
        self.record(1, false).await
    }

    async fn flush(&self) -> Result<(), DeviceError> {
        self.record(1, true).await
    }

    async fn allocation(
        &self,
        _: u64,
        length: u64,
        _: usize,
    ) -> Result<Vec<Allocation>, DeviceError> {
        Ok(vec![Allocation { length, is_data: true }])
    }

    async fn prefetch(&self, _: u64, _: u64) -> Result<(), DeviceError> {
        self.record(1, false).await
    }
}

#[test]
fn writes_are_batched_and_only_a_lone_request_may_block() {
    let fixture = Recorder::start();
    let mut client = fixture.client();
    client.write(0, 0, &[1; 512]).unwrap();
    let mut burst =
        [0, 512, 1024].map(|offset| client.write_message(0, offset, &[1; 512])).concat();
    burst.extend(client.header(READ, 0, 0, 512));
    client.send(&burst);
    client.replies(4);
    client.call(READ, 0, 0, 512).unwrap();
    assert_eq!(fixture.device.calls(), [(1, true), (3, false), (1, false), (1, true)]);
}

#[test]
fn slow_requests_do_not_hold_up_later_ones() {
    let fixture = Recorder::start();
    let mut client = fixture.client();
    client.submit(FLUSH, 0, 0, 0);
    for length in [512, MIB] {
        let slow_write = client.write_message(0, SLOW_OFFSET, &vec![1; length]);
        client.send(&slow_write);
        client.call(READ, 0, 0, 512).unwrap();
        client.write(0, 0, &vec![1; length]).unwrap();
    }
    assert!(fixture.device.calls()[1..].iter().all(|&(_, may_block)| !may_block));
    fixture.device.permits.add_permits(3);
    assert_eq!(client.replies(3), vec![Ok(vec![]); 3]);
}

#[test]
fn requests_past_the_limit_wait_their_turn() {
    let fixture = Recorder::start();
    let mut client = fixture.client();
    let flushes: Vec<_> = (0..1000).map(|_| client.header(FLUSH, 0, 0, 0)).collect();
    client.send(&flushes.concat());
    eventually(|| fixture.device.calls().len() >= 256);
    std::thread::sleep(Duration::from_millis(50));
    assert_eq!(fixture.device.calls().len(), 256);
    fixture.device.permits.add_permits(1000);
    assert_eq!(client.replies(1000), vec![Ok(vec![]); 1000]);
}

#[test]
fn stop_ends_every_connection_and_drops_the_device() {
    let fixture = Recorder::start();
    let mut clients = [fixture.client(), fixture.client(), Client::connect(&fixture.socket())];
    clients[0].submit(FLUSH, 0, 0, 0);
    eventually(|| fixture.device.calls().len() == 1);
    fixture.runtime.block_on(fixture.server.stop());
    assert_eq!(Arc::strong_count(&fixture.device), 1);
    assert!(clients.iter_mut().all(|client| client.expect_end().is_empty()));
}
