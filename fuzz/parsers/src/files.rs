//! What a file volume stores, and what a mount sends.

use std::future::ready;

use bytes::Bytes;
use coppice_files::protocol::{self, Ask, Call};
use coppice_log::{Extent, SegmentId};
use coppice_network::Message;
use coppice_posix::{Stop, apply, query};
use coppice_tree::{Entry, Node};
use coppice_volume::VolumeError;
use coppice_volume::keyed::{
    Changes, Draft, Edit, Found, Item, Key, Lookup, RUN_BYTES_MAX, Source,
};
use futures::FutureExt;

/// Its first and its last byte lie within its extent.
fn check_item(item: &Item) {
    let (bytes, object) = (item.bytes(), item.key.object);
    assert!(!item.keys().is_empty());
    let Some(whole) = item.extent() else { return };
    for start in [bytes.start, bytes.end - 1] {
        let part = item.slice(Key::of_bytes(object, start..start + 1)).extent();
        let is_within = |part: Extent| {
            part.length > 0
                && whole.offset <= part.offset
                && part.stored().end <= whole.stored().end
        };
        assert!(part.is_some_and(is_within));
    }
}

/// The first byte is the length of the payload.
pub fn item_description(input: &[u8]) -> bool {
    let Some((&payload_bytes, description)) = input.split_first() else { return false };
    let Some(edits) = Edit::decode(description, payload_bytes.into()) else { return false };
    for edit in &edits {
        match edit {
            Edit::Put(packed) => {
                assert!(Item::unpack(packed.clone(), None).inspect(check_item).is_some())
            }
            Edit::Clear(keys) => {
                assert!(!keys.is_empty() && keys.start.is_bound() && keys.end.is_bound())
            }
            Edit::Write { offset, .. } => {
                assert!(*offset < offset.wrapping_add(payload_bytes.into()))
            }
        }
    }
    assert_eq!(Edit::decode(&Edit::encode(&edits), payload_bytes.into()), Some(edits));
    true
}

pub fn item_node(input: &[u8]) -> bool {
    let extent = Extent { segment: SegmentId(1), offset: 0, length: input.len() as u32 };
    let Ok(node) = Node::<Item>::decode(input, extent) else { return false };
    if let Node::Leaf(items) = &node {
        items.iter().for_each(check_item);
        assert!(items.is_sorted_by(|before, after| before.keys().end <= after.key));
    }
    assert_eq!(Node::decode(&node.encode(), extent).ok(), Some(node));
    true
}

struct Memory(Changes);

impl Source for Memory {
    type Error = VolumeError;

    fn resolve(
        &self,
        mut lookup: Lookup,
    ) -> impl Future<Output = Result<Found, VolumeError>> + Send {
        lookup.consult(&self.0);
        ready(Ok(lookup.into_found()))
    }
}

/// A call's head. The operations of a stream are also run, on an empty volume.
pub fn mount_call(input: &[u8]) -> bool {
    let message = Message { head: input.to_vec(), body: Vec::new() };
    let Ok((Call { ask, .. }, _)) = protocol::open(message) else { return false };
    let Ask::Stream { steps, .. } = ask else { return true };
    let mut volume = Memory(Changes::default());
    for (step, _) in steps.iter().filter(|(step, _)| step.operation.data_bytes() <= RUN_BYTES_MAX) {
        let (mut draft, data) =
            (Draft::new(&volume), Bytes::from(vec![1; step.operation.data_bytes()]));
        match apply(&mut draft, &step.operation, data, step.time).now_or_never() {
            Some(Ok(_)) => {}
            Some(Err(Stop::Refused(_))) => continue,
            other => panic!("the rules cannot read what they wrote: {other:?}"),
        }
        for change in draft.into_changes().into_changes() {
            let keys = change.keys();
            assert!(!keys.is_empty() && keys.start.is_bound() && keys.end.is_bound());
            volume.0.apply(change);
            let Some(Ok(inode)) = query::try_inode(&volume, keys.start.object).now_or_never()
            else {
                panic!("an inode is malformed");
            };
            assert!(inode.is_none_or(|inode| inode.data_bytes <= inode.size));
        }
    }
    true
}
