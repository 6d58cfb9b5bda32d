//! What is read from a segment.

use std::ops::Range;

use coppice_device::BLOCK_BYTES;
use coppice_log::record::{RecordHeader, SegmentHeader};
use coppice_log::{Extent, KeptRanges, PAYLOAD_BYTES_MAX, SegmentId};
use coppice_tree::{Entry, Node};
use coppice_volume::{BlockRun, Edit};

const SEGMENT: SegmentId = SegmentId(1);
const SALT: [u8; 16] = [1; 16];
const OTHER_SALT: [u8; 16] = [2; 16];

/// `input`, starting with the right checksum for its first `covered_bytes`, which no fuzzer finds.
fn with_checksum(input: &[u8], covered_bytes: usize) -> Vec<u8> {
    let mut bytes = input.to_vec();
    if let Some(covered) = input.get(4..covered_bytes) {
        let checksum = crc32fast::hash(&[&SALT, covered].concat());
        bytes[..4].copy_from_slice(&checksum.to_le_bytes());
    }
    bytes
}

fn word(input: &[u8], index: usize) -> u32 {
    input.as_chunks().0.get(index).copied().map_or(0, u32::from_le_bytes)
}

pub fn segment_header(input: &[u8]) -> bool {
    let bytes = with_checksum(input, size_of::<SegmentHeader>());
    assert!(matches!(SegmentHeader::parse(&bytes, SEGMENT, &OTHER_SALT), Ok(None)));
    matches!(SegmentHeader::parse(&bytes, SEGMENT, &SALT), Ok(Some(_)))
}

pub fn record_header(input: &[u8]) -> bool {
    let offset = word(input, 1);
    assert!(RecordHeader::parse(input, offset ^ 1).is_none(), "a record is taken out of place");
    let Some(header) = RecordHeader::parse(input, offset) else { return false };
    let (description, payload) = (header.description(SEGMENT), header.payload(SEGMENT));
    assert!(offset < description.offset && description.stored().end == payload.offset);
    assert!(payload.length as usize <= PAYLOAD_BYTES_MAX && payload.stored().end < u32::MAX);
    let bytes = with_checksum(input, header.front_bytes());
    let Some(header) = RecordHeader::parse(&bytes, offset) else { unreachable!("it just parsed") };
    assert!(!header.checks(&bytes, &OTHER_SALT));
    assert_eq!(header.checks(&bytes, &SALT), bytes.len() >= header.front_bytes());
    let rest = bytes.get(header.front_bytes()..).unwrap_or_default();
    assert!(!header.payload_checks(rest, &SALT) || rest.len() == payload.stored().len());
    true
}

/// The first byte is the number of blocks in the payload.
pub fn record_description(input: &[u8]) -> bool {
    let Some((&payload_blocks, description)) = input.split_first() else { return false };
    let payload_bytes = u32::from(payload_blocks) * BLOCK_BYTES as u32;
    let Some(edits) = Edit::decode(description, payload_bytes) else { return false };
    let mut written_blocks = 0;
    for edit in &edits {
        let (first_block, blocks) = match *edit {
            Edit::Write { first_block, blocks } => {
                written_blocks += blocks;
                (first_block, blocks.into())
            }
            Edit::Clear { first_block, blocks } => (first_block, blocks),
        };
        assert!(first_block < first_block.wrapping_add(blocks));
    }
    assert_eq!(written_blocks, u32::from(payload_blocks));
    assert_eq!(Edit::decode(&Edit::encode(&edits), payload_bytes), Some(edits));
    true
}

pub fn relocation_table(input: &[u8]) -> bool {
    let bytes = with_checksum(input, input.len());
    assert!(KeptRanges::parse(&bytes, SEGMENT, &OTHER_SALT).is_err());
    let Ok(table) = KeptRanges::parse(&bytes, SEGMENT, &SALT) else { return false };
    for index in 0..bytes.len() / 4 {
        let stored = word(&bytes, index)..word(&bytes, index + 1);
        if let Some(offset) = table.locate(&stored) {
            assert!(offset as usize >= bytes.len(), "data lies inside the table");
            assert!(offset.checked_add(stored.len() as u32).is_some());
        }
    }
    true
}

pub fn tree_node(input: &[u8]) -> bool {
    let extent = Extent { segment: SEGMENT, offset: 0, length: input.len() as u32 };
    let Ok(node) = Node::<BlockRun>::decode(input, extent) else { return false };
    let keys: Vec<Range<u64>> = match &node {
        Node::Leaf(runs) => runs.iter().map(BlockRun::keys).collect(),
        Node::Inner(children) => children.iter().map(|child| child.keys.clone()).collect(),
    };
    assert!(!keys.is_empty() && keys.iter().all(|keys| keys.start < keys.end));
    assert!(keys.is_sorted_by(|before, after| before.end <= after.start));
    if let Node::Leaf(runs) = &node {
        for run in runs {
            let last = run.slice(run.keys().end - 1..run.keys().end);
            assert_eq!(last.extent.stored().end, run.extent.stored().end);
        }
    }
    assert_eq!(Node::decode(&node.encode(), extent).ok(), Some(node));
    true
}
