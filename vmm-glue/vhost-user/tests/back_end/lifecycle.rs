//! Slow requests, stopping, and taking over from a predecessor.

use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use coppice_vhost_client::{Client, Error, Options};
use vhost::VhostBackend;
use vhost::vhost_user::VhostUserFrontend;

use crate::harness::{Host, drain, eventually, submit_block};

#[test]
fn a_slow_request_holds_up_no_other() {
    let host = Host::new();
    let queue = &mut host.connect().queues[0];
    host.start_slow_flush(queue);
    submit_block(queue, 1);
    assert_eq!(queue.wait().unwrap()[0].slot, 1);
    host.release_flushes();
    assert_eq!(drain(queue), [0]);
}

#[test]
fn with_no_record_later_requests_run_but_complete_in_ring_order() {
    let host = Host::new();
    let mut client = host.connect_with(Options { track_in_flight: false, ..Options::default() });
    let queue = &mut client.queues[0];
    host.start_slow_flush(queue);
    submit_block(queue, 1);
    queue.ring.kick().unwrap();
    eventually(|| host.device.memory.unflushed_writes() == 1);
    assert_eq!(queue.ring.used_index().unwrap(), 0);
    host.release_flushes();
    assert_eq!(drain(queue), [0, 1]);
}

/// Runs `action` beside a slow flush, and checks that the flush was complete when it returned.
fn assert_waits_for_requests(action: impl FnOnce(&mut Host, &mut Client)) {
    let mut host = Host::new();
    let mut client = host.connect();
    host.start_slow_flush(&mut client.queues[0]);
    let hold_flushes = host.device.hold_flushes.clone();
    std::thread::spawn(move || {
        std::thread::sleep(Duration::from_millis(50));
        hold_flushes.send_replace(false);
    });
    action(&mut host, &mut client);
    assert_eq!(client.queues[0].ring.used_index().unwrap(), 1);
    assert_eq!(drain(&mut client.queues[0]), [0]);
}

#[test]
fn stopping_a_ring_waits_for_its_requests() {
    assert_waits_for_requests(|_, client| {
        assert_eq!(client.front_end.get_vring_base(0).unwrap(), 1)
    });
    assert_waits_for_requests(|_, client| client.front_end.set_vring_enable(0, false).unwrap());
}

#[test]
fn changing_memory_waits_for_requests() {
    assert_waits_for_requests(|_, client| {
        client.front_end.set_mem_table(&[client.memory_region().unwrap()]).unwrap();
    });
    assert_waits_for_requests(|_, client| {
        client.front_end.remove_mem_region(&client.memory_region().unwrap()).unwrap();
    });
}

#[test]
fn stopping_the_server_waits_for_requests_and_drops_the_device() {
    assert_waits_for_requests(|host, _| {
        host.stop();
        assert_eq!(Arc::strong_count(&host.device), 1);
    });
}

#[test]
fn a_ring_waits_while_its_memory_is_away() {
    let host = Host::new();
    let mut client = host.connect();
    let region = client.memory_region().unwrap();
    client.front_end.remove_mem_region(&region).unwrap();
    submit_block(&mut client.queues[0], 1);
    client.queues[0].ring.kick().unwrap();
    client.front_end.add_mem_region(&region).unwrap();
    assert_eq!(drain(&mut client.queues[0]), [1]);
}

#[test]
fn requests_made_while_no_server_ran_need_no_kick_and_no_true_base() {
    for track_in_flight in [true, false] {
        let mut host = Host::new();
        let mut client = host.connect_with(Options { track_in_flight, ..Options::default() });
        client.queues[0].read(0, 512).unwrap();
        host.stop();
        (0..32).for_each(|slot| submit_block(&mut client.queues[0], slot));
        assert!(matches!(client.queues[0].wait(), Err(Error::Disconnected)));
        host.start();
        client.reconnect().unwrap();
        assert_eq!(drain(&mut client.queues[0]).len(), 32);

        client.front_end.set_vring_base(0, 12345).unwrap();
        assert_eq!(client.queues[0].read(31 * 4096, 512).unwrap(), [31; 512]);
    }
}

#[test]
fn a_successor_repeats_what_was_unfinished_and_nothing_else() {
    let mut host = Host::new();
    let mut client = host.connect();
    host.start_slow_flush(&mut client.queues[0]);
    submit_block(&mut client.queues[0], 1);
    assert_eq!(client.queues[0].wait().unwrap()[0].slot, 1);
    let record = client.in_flight_file().unwrap().try_clone().unwrap();
    let contents = |file: &std::fs::File| {
        let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
        file.read_exact_at(&mut bytes, 0).map(|()| bytes).unwrap()
    };
    let saved_guest = contents(&client.memory_file);
    let saved_record = contents(&record);

    // Putting both memories back leaves what a kill at that moment would have left.
    host.release_flushes();
    host.stop();
    client.memory_file.write_all_at(&saved_guest, 0).unwrap();
    record.write_all_at(&saved_record, 0).unwrap();
    host.device.write_calls.lock().clear();
    submit_block(&mut client.queues[0], 2);
    host.start();
    client.reconnect().unwrap();
    assert_eq!(drain(&mut client.queues[0]), [0, 2]);
    let calls = host.device.write_calls.lock();
    assert_eq!(calls.iter().flat_map(|(ranges, _)| ranges).collect::<Vec<_>>(), [&(8192, 4096)]);
}
