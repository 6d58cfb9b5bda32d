//! The conversations of Firecracker and Cloud Hypervisor, scripted from their sources.

use coppice_vhost_client::{Error, Options, Request, Status, feature};
use vhost::vhost_user::VhostUserFrontend;
use vhost::vhost_user::message::VHOST_USER_CONFIG_OFFSET;

use crate::harness::{DISK_BYTES, Host, drain, submit_block};

#[test]
fn firecracker_has_durable_writes_with_either_cache_type() {
    for is_writeback in [true, false] {
        let host = Host::new();
        let mut client = host.connect_with(Options::firecracker(is_writeback));
        assert_eq!(client.size_bytes().unwrap(), DISK_BYTES as u64);
        assert_eq!(client.features() & feature::FLUSH != 0, is_writeback);
        assert_ne!(client.features() & feature::EVENT_INDEX, 0);
        assert!(client.in_flight_file().is_none());
        let queue = &mut client.queues[0];
        assert_eq!(queue.ring.size(), 256);
        (0..64).for_each(|slot| submit_block(queue, slot));
        assert_eq!(drain(queue), Vec::from_iter(0..64));
        assert_eq!(host.device.memory.unflushed_writes() > 0, is_writeback);
        if is_writeback {
            queue.run(Request::Flush).unwrap();
            assert_eq!(host.device.memory.unflushed_writes(), 0);
        }
        assert_eq!(queue.read(63 * 4096, 4096).unwrap(), [63; 4096]);
    }
}

#[test]
fn both_learn_from_the_device_that_it_is_read_only() {
    let host = Host::with(true);
    for options in [Options::firecracker(true), Options::cloud_hypervisor(1)] {
        let mut client = host.connect_with(options);
        assert_ne!(client.features() & feature::READ_ONLY, 0);
        let refused = client.queues[0].write(0, &[1; 512]);
        assert!(matches!(refused, Err(Error::Failed(Status::IoError))));
    }
    host.assert_unharmed();
}

#[test]
fn cloud_hypervisor_finds_the_configuration_and_uses_every_queue() {
    let host = Host::new();
    let mut client = host.connect_with(Options::cloud_hypervisor(4));
    assert_eq!(client.size_bytes().unwrap(), DISK_BYTES as u64);
    assert_eq!(client.config::<60>(VHOST_USER_CONFIG_OFFSET).unwrap(), client.config(0).unwrap());
    let wanted = feature::FLUSH | feature::MULTI_QUEUE | feature::DISCARD | feature::INDIRECT;
    assert_eq!(client.features() & wanted, wanted);
    for (slot, queue) in client.queues.iter_mut().enumerate() {
        assert_eq!(queue.ring.size(), 128);
        submit_block(queue, slot);
        assert_eq!(drain(queue), [slot]);
    }
    client.queues[0].run(Request::Discard { offset: 4096, length: 4096 }).unwrap();
    client.queues[1].run(Request::Flush).unwrap();
    assert_eq!(host.device.memory.unflushed_writes(), 0);
    let expected = [[0; 4096], [0; 4096], [2; 4096], [3; 4096]].concat();
    assert_eq!(client.queues[2].read(0, expected.len()).unwrap(), expected);
}

#[test]
fn cloud_hypervisor_pauses_a_guest_by_disabling_its_rings() {
    let host = Host::new();
    let mut client = host.connect_with(Options::cloud_hypervisor(1));
    client.front_end.set_vring_enable(0, false).unwrap();
    submit_block(&mut client.queues[0], 1);
    client.queues[0].ring.kick().unwrap();
    client.size_bytes().unwrap();
    assert_eq!(client.queues[0].ring.used_index().unwrap(), 0);
    client.front_end.set_vring_enable(0, true).unwrap();
    assert_eq!(drain(&mut client.queues[0]), [1]);
}

#[test]
fn cloud_hypervisor_loses_no_request_though_it_resumes_past_them() {
    let mut host = Host::new();
    let mut client = host.connect_with(Options::cloud_hypervisor(1));
    client.queues[0].write(0, &[9; 512]).unwrap();
    host.stop();
    (1..5).for_each(|slot| submit_block(&mut client.queues[0], slot));
    client.queues[0].ring.kick().unwrap();
    host.start();
    client.reconnect().unwrap();
    assert_eq!(drain(&mut client.queues[0]).len(), 4);
    assert_eq!(host.device.memory.bytes()[4 * 4096], 4);
}
