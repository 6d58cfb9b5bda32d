//! Unusual and malformed descriptor chains.

use coppice_vhost_client::{Error, Queue, Status};
use virtio_bindings::virtio_blk::*;
use virtio_queue::desc::split::Descriptor;
use vm_memory::{Bytes, GuestAddress};

use crate::harness::Host;

pub const NEXT: u16 = 1;
pub const WRITE: u16 = 2;
pub const INDIRECT: u16 = 4;
const NOWHERE: u64 = 1 << 50;

/// An address, a length and flags. [`link`] adds the links.
type Part = (u64, u32, u16);

/// A driver that builds its requests by hand, in a megabyte of scratch memory.
struct Script<'a> {
    queue: &'a mut Queue,
    header: u64,
    data: u64,
    status: u64,
    table: u64,
}

fn link(parts: &[Part]) -> impl Iterator<Item = (u16, Descriptor)> {
    (0..).zip(parts).map(|(index, &(address, length, flags))| {
        let next = if usize::from(index) + 1 < parts.len() { NEXT } else { 0 };
        (index, Descriptor::new(address, length, flags | next, index + 1))
    })
}

impl<'a> Script<'a> {
    /// The header, a sector of data and the status lie one after another.
    fn new(queue: &'a mut Queue) -> Self {
        let header = queue.buffer_address(0, 0).unwrap().0;
        Self { queue, header, data: header + 16, status: header + 16 + 512, table: header + 4096 }
    }

    fn put(&self, address: u64, words: [u64; 2]) {
        self.queue.ring.memory().write_obj(words.map(u64::to_le), GuestAddress(address)).unwrap();
    }

    fn indirect(&self, parts: &[Part]) -> Part {
        for (index, descriptor) in link(parts) {
            let address = GuestAddress(self.table + 16 * u64::from(index));
            self.queue.ring.memory().write_obj(descriptor, address).unwrap();
        }
        (self.table, 16 * parts.len() as u32, INDIRECT)
    }

    fn usual(&self, data: Part) -> [Part; 3] {
        [(self.header, 16, 0), data, (self.status, 1, WRITE)]
    }

    /// Returns the status and the count of written bytes.
    fn run(&mut self, kind: u32, sector: u64, parts: &[Part]) -> Result<(Status, u32), Error> {
        self.put(self.header, [kind.into(), sector]);
        self.queue.ring.memory().write_obj(u8::MAX, GuestAddress(self.status))?;
        let ring = &mut self.queue.ring;
        link(parts).try_for_each(|(index, descriptor)| ring.set_descriptor(index, descriptor))?;
        ring.offer(0)?;
        ring.wait()?;
        let (_, written_bytes) = ring.take_used()?.unwrap();
        Ok((ring.memory().read_obj::<u8>(GuestAddress(self.status))?.into(), written_bytes))
    }
}

#[test]
fn any_framing_of_a_request_means_the_same() {
    let host = Host::new();
    let mut client = host.connect();
    let mut script = Script::new(&mut client.queues[0]);
    let Script { header, data, status, .. } = script;
    let memory = script.queue.ring.memory().clone();
    let mut sector = 0;
    for piece_bytes in [1, 7, 16, 100, 1000] {
        for direct_count in [0, 1, usize::MAX] {
            let cut = |start: u64, length: u64, flags| {
                let starts = (0..length).step_by(piece_bytes);
                starts.map(move |at| {
                    (start + at, (length - at).min(piece_bytes as u64) as u32, flags)
                })
            };
            let mut run = |kind, mut parts: Vec<Part>| {
                parts.insert(1, (NOWHERE, 0, 0));
                let direct_count = direct_count.min(100);
                if direct_count < parts.len() {
                    let indirect = parts.split_off(direct_count);
                    parts.push(script.indirect(&indirect));
                }
                script.run(kind, sector, &parts).unwrap()
            };
            let pattern: Vec<u8> = (sector..sector + 512).map(|n| (n % 251) as u8).collect();
            memory.write_slice(&pattern, GuestAddress(data)).unwrap();
            let write = cut(header, 528, 0).chain(cut(status, 1, WRITE)).collect();
            assert_eq!(run(VIRTIO_BLK_T_OUT, write), (Status::Ok, 1));
            assert_eq!(host.device.memory.bytes()[sector as usize * 512..][..512], pattern);

            memory.write_slice(&[0; 512], GuestAddress(data)).unwrap();
            let read = cut(header, 16, 0).chain(cut(data, 513, WRITE)).collect();
            assert_eq!(run(VIRTIO_BLK_T_IN, read), (Status::Ok, 513));
            assert_eq!(script.queue.buffer(0, 528).unwrap()[16..], pattern);
            sector += 1;
        }
    }
}

#[test]
fn a_request_with_a_usable_status_fails_alone() {
    let host = Host::new();
    let mut client = host.connect();
    let memory_bytes = client.memory_region().unwrap().memory_size;
    let mut script = Script::new(&mut client.queues[0]);
    let Script { header, data, status, .. } = script;
    let (read, write, discard) = (VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT, VIRTIO_BLK_T_DISCARD);
    let cases = [
        ("a read into readable memory", read, 0, (data, 512, 0)),
        ("a write from writable memory", write, 0, (data, 512, WRITE)),
        ("part of a sector", write, 0, (data, 100, 0)),
        ("data outside memory", write, 0, (NOWHERE, 512, 0)),
        ("data that leaves memory", write, 0, (memory_bytes - 512, 1024, 0)),
        ("data that wraps around", read, 0, (u64::MAX - 100, 512, WRITE)),
        ("a huge length", read, 0, (data, u32::MAX - 511, WRITE)),
        ("a sector past the end", write, 1 << 40, (data, 512, 0)),
        ("a sector that wraps around", write, 1 << 55, (data, 512, 0)),
        ("no range", discard, 0, (data, 0, 0)),
        ("part of a range", discard, 0, (data, 24, 0)),
        ("too many ranges", discard, 0, (data, 16 * 33, 0)),
    ];
    for (case, kind, sector, part) in cases {
        let outcome = script.run(kind, sector, &script.usual(part)).unwrap();
        assert_eq!(outcome, (Status::IoError, 1), "{case}");
    }
    let short_header = [(header, 15, 0), (status, 1, WRITE)];
    assert_eq!(script.run(VIRTIO_BLK_T_FLUSH, 0, &short_header).unwrap().0, Status::IoError);
    let out_of_order = [(data, 512, WRITE), (header, 16, 0), (status, 1, WRITE)];
    assert_eq!(script.run(read, 0, &out_of_order).unwrap().0, Status::IoError);

    let two_ranges = script.usual((data, 32, 0));
    assert_eq!(script.run(99, 0, &two_ranges).unwrap().0, Status::Unsupported);
    script.put(data, [0, 1]);
    script.put(data + 16, [1, u32::MAX.into()]);
    assert_eq!(script.run(discard, 0, &two_ranges).unwrap().0, Status::IoError);
    script.put(data + 16, [2, 1 | u64::from(VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP) << 32]);
    assert_eq!(script.run(discard, 0, &two_ranges).unwrap().0, Status::Unsupported);
    assert!(host.device.memory.bytes().iter().all(|&byte| byte == 0xee));

    assert_eq!(script.run(VIRTIO_BLK_T_WRITE_ZEROES, 0, &two_ranges).unwrap().0, Status::Ok);
    assert_eq!(host.device.memory.bytes()[..2048], [[0; 512], [0xee; 512]].concat().repeat(2));
}

#[test]
fn a_request_that_cannot_be_answered_ends_its_connection() {
    let cases: [fn(&Script) -> Vec<Part>; 9] = [
        |s| vec![(s.header, 528, 0)],
        |s| vec![(s.header, 528, 0), (NOWHERE, 1, WRITE)],
        |s| vec![(s.status, 1, WRITE), (s.header, 528, 0)],
        |s| vec![s.indirect(&[(s.header, 528, 0), (s.status, 1, WRITE | NEXT)])],
        |s| vec![s.indirect(&[(s.table, 16, INDIRECT)])],
        |s| vec![s.indirect(&[vec![(s.header, 1, 0); 2000], vec![(s.status, 1, WRITE)]].concat())],
        |s| vec![(s.table, 17, INDIRECT)],
        |_| vec![(NOWHERE, 32, INDIRECT)],
        |s| {
            s.queue.ring.set_descriptor(1, Descriptor::new(s.status, 1, WRITE | NEXT, 1)).unwrap();
            vec![(s.header, 528, NEXT)]
        },
    ];
    let host = Host::new();
    for (index, case) in cases.iter().enumerate() {
        let mut client = host.connect();
        let mut script = Script::new(&mut client.queues[0]);
        let outcome = script.run(VIRTIO_BLK_T_OUT, 0, &case(&script));
        assert!(matches!(outcome, Err(Error::Disconnected)), "case {index}: {outcome:?}");
    }
    host.assert_unharmed();
}

#[test]
fn a_broken_ring_ends_its_connection() {
    let host = Host::new();
    for (head, count) in [(u16::MAX, 1), (0, 1000)] {
        let ring = &mut host.connect().queues[0].ring;
        (0..count).for_each(|_| ring.offer(head).unwrap());
        assert!(matches!(ring.wait(), Err(Error::Disconnected)));
    }
    host.assert_unharmed();
}

#[test]
fn a_head_that_is_offered_twice_ends_its_connection_after_one_completion() {
    let host = Host::new();
    let queue = &mut host.connect().queues[0];
    queue.submit(0, coppice_vhost_client::Request::Flush).unwrap();
    queue.ring.offer(0).unwrap();
    assert_eq!(queue.wait().unwrap().len(), 1);
    assert!(matches!(queue.wait(), Err(Error::Disconnected)));
}
