//! Gives each target valid inputs, and seeded changes to them.

use coppice_files::protocol::{self, Ask, Call, Step};
use coppice_fuzz_parsers::*;
use coppice_log::{Extent, SegmentId};
use coppice_posix::{FileKind, NewInode, Operation, Outcome, RenameMode, Site};
use coppice_tree::{Entry, Node, Subtree};
use coppice_volume::keyed::{self, Content, Item, Key, Place};
use coppice_volume::{BlockRun, Edit};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

const ROUNDS: usize = 20_000;

fn exercise(target: fn(&[u8]) -> bool, valid: &[u8]) {
    assert!(target(valid), "the valid input is refused");
    let mut random = StdRng::seed_from_u64(1);
    let is_accepted = |_: &usize| {
        let mut input = valid.to_vec();
        for _ in 0..random.random_range(1..4) {
            let at = random.random_range(0..input.len());
            match random.random_range(0..8) {
                0 => input.truncate(at + 1),
                1 => input.insert(at, random.random()),
                2 => input[at..].iter_mut().take(random.random_range(1..10)).for_each(|b| *b = 255),
                3 => input[at] = random.random_range(0..8),
                4 => input[at] = random.random(),
                _ => input[at] ^= 1 << random.random_range(0..8),
            }
        }
        target(&input)
    };
    let accepted = (0..ROUNDS).filter(is_accepted).count();
    assert!((100..ROUNDS - 100).contains(&accepted), "{accepted} of {ROUNDS} were accepted");
}

fn little_endian(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn big_endian(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

#[test]
fn segment_headers() {
    exercise(segment_header, &[&[0; 4][..], b"CPC-SEGM", &little_endian(&[1; 13])].concat());
}

#[test]
fn record_headers() {
    exercise(record_header, &[little_endian(&[0, 64, 4, 8, 0, 1, 64]), vec![7; 44]].concat());
}

#[test]
fn record_descriptions() {
    let write = Edit::Write { first_block: 300, blocks: 3 };
    let clear = Edit::Clear { first_block: u64::MAX - 9, blocks: 9 };
    exercise(record_description, &[vec![3], Edit::encode(&[write, clear])].concat());
}

#[test]
fn relocation_tables() {
    let rest = little_endian(&[1, 1, 0, 0, 0, 0, 0, 100, 4212, 9000, 13112]);
    exercise(relocation_table, &[&[0; 4][..], b"CPC-KEPT", &rest].concat());
}

#[test]
fn tree_nodes() {
    let extent = Extent { segment: SegmentId(9), offset: 1 << 30, length: 8192 };
    let starts = [0, 2, u64::MAX - 4];
    let runs = starts.map(|first_block| BlockRun { first_block, extent });
    let child =
        |start| Subtree { keys: start..start + 2, node: extent, level: 1, data_bytes: 8192 };
    for node in [Node::Leaf(runs.into()), Node::Inner(starts.map(child).into())] {
        exercise(tree_node, &node.encode());
    }
}

fn items() -> [Item; 2] {
    let extent = Extent { segment: SegmentId(9), offset: 1 << 20, length: 5000 };
    [
        Item { key: Key::new(2, 4, 0).named("name"), content: Content::Value("value".into()) },
        Item::run(3, u64::MAX - 5000, 4900, Place::Stored { extent, skip: 100 }),
    ]
}

#[test]
fn item_descriptions() {
    let mut edits = Vec::from(items().map(|item| keyed::Edit::Put(item.pack(None))));
    edits.push(keyed::Edit::Clear(Key::of_bytes(3, 1..9)));
    edits.push(keyed::Edit::Write { object: 3, offset: u64::MAX - 9 });
    exercise(item_description, &[vec![9], keyed::Edit::encode(&edits)].concat());
}

#[test]
fn item_nodes() {
    exercise(item_node, &Node::Leaf(items().into()).encode());
}

#[test]
fn mount_calls() {
    let create = |name: &str, kind| {
        let new = NewInode { kind, permissions: 0, uid: 0, gid: 0, device: 0, target: "t".into() };
        Operation::Create { site: Site::new(1, name), new }
    };
    let (far, clears_set_id) = (i64::MAX as u64 - 9, false);
    let operations = [
        create("f", FileKind::File),
        create("d", FileKind::Directory),
        Operation::Write { inode: 2, offset: Some(1), length: 5, clears_set_id },
        Operation::Copy { from: 2, bytes: 0..7, to: 2, offset: far, clears_set_id },
        Operation::Allocate { inode: 2, bytes: 2..far, punches: true, grows: true, clears_set_id },
        Operation::Link { inode: 2, site: Site::new(3, "f") },
        Operation::Rename {
            from: Site::new(3, "f"),
            to: Site::new(1, "d"),
            mode: RenameMode::Exchange,
        },
        Operation::Unlink { site: Site::new(1, "f"), is_directory: false },
    ];
    let steps =
        operations.map(|operation| (Step { operation, time: Default::default() }, Outcome::Done));
    let ask = Ask::Stream { steps: steps.into(), syncs: true };
    let call = Call { ticket: Default::default(), tenure: 1, after: 0, ask };
    exercise(mount_call, &protocol::message(&call, Vec::new()).head);
}

#[test]
fn nbd_handshakes() {
    let option = |number, data: &[u8]| {
        [b"IHAVEOPT", &big_endian(&[number, data.len() as u32])[..], data].concat()
    };
    let select = option(10, &[&big_endian(&[0, 1, 15])[..], b"base:allocation"].concat());
    let go = option(7, b"\0\0\0\x04disk\0\x01\0\x01");
    exercise(nbd_options, &[big_endian(&[3]), option(3, b""), option(8, b""), select, go].concat());
}

#[test]
fn nbd_requests() {
    for command in [0, 1, 4, 7] {
        let request = big_endian(&[0x2560_9513, command, 0, 1, 0, (1 << 30) - 4096, 4096]);
        exercise(nbd_request, &[vec![6], request].concat());
    }
}

#[test]
fn virtio_requests() {
    const NEXT: u32 = 1;
    const WRITE: u32 = 2;
    const INDIRECT: u32 = 4;
    let descriptor = |address, length, flags, next: u32| [address, 0, length, flags | next << 16];
    // A read, a write and a discard.
    for (kind, data_bytes, data_flags) in [(0, 512, WRITE), (1, 512, 0), (11, 16, 0)] {
        let memory = [
            descriptor(16, 48, INDIRECT, 0),
            descriptor(64, 16, NEXT, 1),
            descriptor(80, data_bytes, NEXT | data_flags, 2),
            descriptor(4096, 1, WRITE, 0),
            [kind, 0, 8, 0],
            [8, 0, 8, 0],
        ];
        exercise(virtio_request, &[vec![0], little_endian(memory.as_flattened())].concat());
    }
}
