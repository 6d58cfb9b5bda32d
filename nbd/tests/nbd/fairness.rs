//! Connections share one budget, and none can keep it from the others.

use std::time::Duration;

use coppice_device::MemoryDevice;
use coppice_nbd::Timeouts;

use crate::client::*;
use crate::fixture::{Fixture, MIB, eventually};

fn impatient_fixture(budget_bytes: usize) -> Fixture {
    let timeouts = Timeouts { stall: Duration::from_millis(50), ..Timeouts::default() };
    Fixture::new(MemoryDevice::new(vec![7; 16 * MIB], false), budget_bytes, timeouts)
}

fn request_reads(client: &mut Client, count: usize) {
    let headers: Vec<_> = (0..count).map(|_| client.header(READ, 0, 0, MIB)).collect();
    client.send(&headers.concat());
}

#[test]
fn an_idle_connection_gives_back_all_its_buffers() {
    let fixture = Fixture::holding(vec![0; MIB]);
    let mut client = fixture.client();
    for length in [MIB, 16 << 10, 16 << 10] {
        client.write(0, 0, &vec![1; length]).unwrap();
        client.call(READ, 0, 0, length).unwrap();
    }
    eventually(|| fixture.budget.try_reserve(usize::MAX).is_some());
    assert_eq!(client.call(READ, 0, 0, 512), Ok(vec![1; 512]));
}

#[test]
fn a_paused_client_holds_only_its_share_and_carries_on() {
    let fixture = impatient_fixture(32 * MIB);
    let mut paused = fixture.client();
    request_reads(&mut paused, 64);
    assert_eq!(fixture.client().call(READ, 0, 0, 8 * MIB).unwrap().len(), 8 * MIB);
    std::thread::sleep(Duration::from_millis(300));
    assert!(paused.replies(64).iter().all(|reply| *reply == Ok(vec![7; MIB])));
}

#[test]
fn stalled_clients_are_dropped_when_others_need_their_memory() {
    for command in [READ, WRITE] {
        let fixture = impatient_fixture(32 * MIB);
        let mut stalled = fixture.client();
        stalled.submit(command, 0, 0, 16 * MIB);
        eventually(|| fixture.budget.try_reserve(17 * MIB).is_none());
        let waiter = fixture.budget.reserve(32 * MIB);
        drop(fixture.runtime.block_on(waiter));
        assert!(stalled.expect_end().len() < 16 * MIB);
        assert_eq!(fixture.client().call(READ, 0, 0, 512), Ok(vec![7; 512]));
    }
}

#[test]
fn a_client_stalled_in_a_small_write_gives_way_and_carries_on() {
    let fixture = Fixture::holding(vec![0; MIB]);
    let mut client = fixture.client();
    client.write(0, 0, &[1; 16 << 10]).unwrap();
    let message = client.write_message(0, 0, &[2; 60 << 10]);
    client.send(&message[..30_000]);
    std::thread::sleep(Duration::from_millis(20));
    drop(fixture.runtime.block_on(fixture.budget.reserve(usize::MAX)));
    client.send(&message[30_000..]);
    assert_eq!(client.reply().1, Ok(vec![]));
    assert_eq!(fixture.device.bytes()[..60 << 10], [2; 60 << 10]);
}

#[test]
fn many_busy_connections_share_a_small_budget() {
    let device = MemoryDevice::new(vec![7; MIB], false);
    let fixture = Fixture::new(device, 2 * MIB, Timeouts::default());
    std::thread::scope(|scope| {
        for _ in 0..16 {
            scope.spawn(|| {
                let mut client = fixture.client();
                for length in [16 << 10, 16 << 10, MIB].repeat(3) {
                    client.write(0, 0, &vec![7; length]).unwrap();
                    request_reads(&mut client, 2);
                    assert!(client.replies(2) == [Ok(vec![7; MIB]), Ok(vec![7; MIB])]);
                }
            });
        }
    });
}

#[test]
fn large_zeroing_works_while_the_client_drains_reads_slowly() {
    let fixture = Fixture::holding(vec![7; 64 * MIB]);
    let mut client = fixture.client();
    for _ in 0..3 {
        request_reads(&mut client, 12);
        client.submit(WRITE_ZEROES, 0, MIB, 63 * MIB);
    }
    for _ in 0..39 {
        std::thread::sleep(Duration::from_millis(5));
        let (cookie, outcome) = client.reply();
        assert!(outcome == Ok(if cookie % 13 == 0 { vec![] } else { vec![7; MIB] }));
    }
    assert!(fixture.device.bytes()[MIB..] == vec![0; 63 * MIB]);
}
