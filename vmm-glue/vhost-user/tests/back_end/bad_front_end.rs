//! A VMM that misbehaves.

use std::io::{Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use coppice_vhost_client::{Client, Error, Request};
use vhost::vhost_user::VhostUserFrontend;
use vhost::vhost_user::message::{VhostUserConfigFlags, VhostUserInflight};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo as Region, VringConfigData};
use vmm_sys_util::eventfd::EventFd;

use crate::harness::Host;

fn disguise(file: impl Into<OwnedFd>) -> EventFd {
    // SAFETY: the descriptor is open, and has no other owner.
    unsafe { EventFd::from_raw_fd(file.into().into_raw_fd()) }
}

#[test]
fn a_bad_message_is_refused_and_ends_its_connection() {
    let cases: [fn(&mut Client, Region) -> vhost::Result<()>; 11] = [
        |c, _| c.front_end.set_vring_num(0, 0),
        |c, _| c.front_end.set_vring_num(0, 100),
        |c, _| c.front_end.set_vring_num(0, 2048),
        |c, _| c.front_end.set_vring_addr(0, &VringConfigData::default()),
        |c, _| c.front_end.set_features(1 << 34),
        |c, _| c.front_end.set_config(32, VhostUserConfigFlags::WRITABLE, &[0]),
        |c, all| c.front_end.set_mem_table(&[Region { memory_size: 1 << 40, ..all }]).map(drop),
        |c, all| c.front_end.add_mem_region(&all).map(drop),
        |c, all| c.front_end.remove_mem_region(&Region { guest_phys_addr: 4096, ..all }),
        |c, _| c.front_end.get_inflight_fd(&VhostUserInflight::new(0, 0, u16::MAX, 8)).map(drop),
        |c, all| c.front_end.set_inflight_fd(&VhostUserInflight::new(9, 0, 1, 8), all.mmap_handle),
    ];
    let host = Host::new();
    for (index, case) in cases.iter().enumerate() {
        let mut client = host.connect();
        let region = client.memory_region().unwrap();
        assert!(case(&mut client, region).is_err(), "case {index}");
        assert!(matches!(client.queues[0].wait(), Err(Error::Disconnected)), "case {index}");
    }
    host.assert_unharmed();
}

#[test]
fn bytes_that_are_not_the_protocol_end_their_connection() {
    let host = Host::new();
    let huge_message = [1u32, 1, u32::MAX].map(u32::to_le_bytes).concat();
    let no_such_queue = [8u32, 1, 8, 1 << 20, 128].map(u32::to_le_bytes).concat();
    for bytes in [&[0xff; 12][..], &huge_message, &no_such_queue] {
        let mut socket = UnixStream::connect(&host.path).unwrap();
        socket.write_all(bytes).unwrap();
        assert_eq!(socket.read(&mut [0]).unwrap(), 0);
    }
    host.assert_unharmed();
}

#[test]
fn a_front_end_that_stalls_cannot_hold_up_a_stop() {
    let get_features = [1u32, 1, 0].map(u32::to_le_bytes).concat();
    // Half a message, and more replies than the socket holds with nobody reading them.
    for rest in [get_features[..5].to_vec(), get_features.repeat(2000)] {
        let mut host = Host::new();
        let mut socket = UnixStream::connect(&host.path).unwrap();
        socket.write_all(&[&get_features[..], &rest].concat()).unwrap();
        socket.read_exact(&mut [0; 20]).unwrap();
        host.stop();
        assert!(socket.write_all(&get_features).is_err());
    }
}

#[test]
fn shrinking_guest_memory_ends_the_connection_and_stores_nothing() {
    let host = Host::new();
    for request in
        [Request::Write { offset: 0, length: 4096 }, Request::Read { offset: 0, length: 4096 }]
    {
        let mut client = host.connect();
        let buffer = client.queues[0].buffer_address(0, 0).unwrap();
        client.memory_file.set_len(buffer.0).unwrap();
        assert!(matches!(client.queues[0].run(request), Err(Error::Disconnected)));
    }
    host.assert_unharmed();
}

#[test]
fn pipes_in_place_of_eventfds_hang_nothing() {
    let host = Host::new();
    let mut client = host.connect();
    let (_reader, mut full) = std::io::pipe().unwrap();
    // SAFETY: this only asks for the size of a pipe that is open.
    let capacity = unsafe { libc::fcntl(full.as_raw_fd(), libc::F_GETPIPE_SZ) };
    full.write_all(&vec![0; capacity as usize]).unwrap();
    client.front_end.set_vring_call(0, &disguise(full)).unwrap();
    let (closed, _) = std::io::pipe().unwrap();
    // The connection may end before the reply is sent.
    let _ = client.front_end.set_vring_kick(0, &disguise(closed));
    assert!(matches!(client.queues[0].wait(), Err(Error::Disconnected)));
    host.assert_unharmed();
}
