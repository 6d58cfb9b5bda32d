use std::ops::Range;

use coppice_log::Extent;
use coppice_tree::Entry;
use serde::{Deserialize, Serialize};

use super::{Change, Item, Key, Place};

/// No list of block edits is empty, so the zero tells the kinds apart. Then comes the version.
const LEAD: [u8; 2] = [0, FORMAT_VERSION];
const FORMAT_VERSION: u8 = 1;

/// One part of a log record's description.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Edit {
    /// A value, or a run whose extent the volume reaches at this point of its log.
    Put(<Item as Entry>::Packed),
    Clear(Range<Key>),
    /// A run that is the record's payload.
    Write {
        object: u64,
        offset: u64,
    },
}

impl Edit {
    #[expect(clippy::expect_used, reason = "edits are plain data, and a Vec never runs out")]
    pub fn encode(edits: &[Self]) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(48 * edits.len());
        bytes.extend(LEAD);
        postcard::to_extend(edits, bytes).expect("edits can be encoded")
    }

    /// `None` unless the edits are well formed and account for exactly the payload.
    pub fn decode(description: &[u8], payload_bytes: u32) -> Option<Vec<Self>> {
        let description = description.strip_prefix(&LEAD)?;
        let (edits, rest) = postcard::take_from_bytes::<Vec<Self>>(description).ok()?;
        let is_sound = |edit: &Self| match edit {
            Self::Put(packed) => Item::unpack(packed.clone(), None).is_some(),
            Self::Clear(keys) => keys.start.is_bound() && keys.end.is_bound() && !keys.is_empty(),
            Self::Write { offset, .. } => offset.checked_add(payload_bytes.into()).is_some(),
        };
        let writes = edits.iter().filter(|edit| matches!(edit, Self::Write { .. })).count();
        let whole = rest.is_empty() && writes == usize::from(payload_bytes > 0);
        (whole && edits.iter().all(is_sound)).then_some(edits)
    }

    pub(crate) fn heap_bytes(&self) -> usize {
        match self {
            Self::Put((.., super::item::PackedContent::Value(_, name, value))) => {
                name.heap_bytes() + value.heap_bytes()
            }
            Self::Clear(keys) => keys.start.name.heap_bytes(),
            Self::Put(_) | Self::Write { .. } => 0,
        }
    }

    pub(crate) fn into_change(self, payload: Extent) -> Change {
        match self {
            Self::Put(packed) => match Item::unpack(packed, None) {
                Some(item) => Change::Put(item),
                None => unreachable!("an item is checked before it is written and when it is read"),
            },
            Self::Clear(keys) => Change::Clear(keys),
            Self::Write { object, offset } => {
                let place = Place::Stored { extent: payload, skip: 0 };
                Change::Put(Item::run(object, offset, payload.length, place))
            }
        }
    }
}
