use std::ops::Range;

use bytes::Bytes;
use coppice_log::{CHUNK_BYTES, Extent, PAYLOAD_BYTES_MAX};
use coppice_tree::Entry;
use serde::{Deserialize, Serialize};

use super::{Blob, DATA, Key};

#[derive(Clone, Debug, PartialEq)]
pub struct Item {
    pub key: Key,
    pub content: Content,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    Value(Blob),
    /// Bytes of an object, from the offset that is the key's number.
    Run {
        length: u32,
        place: Place,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Place {
    /// In whole chunks of a record's payload, after `skip` bytes. A tree holds these and `Bucket`.
    Stored { extent: Extent, skip: u16 },
    /// About to be stored, or cached by a client.
    Memory(Bytes),
    /// What a client knows of stored bytes.
    Owner,
    /// At the same offsets of the object that lies behind this one in the user's bucket.
    Bucket,
}

impl Item {
    pub fn run(object: u64, offset: u64, length: u32, place: Place) -> Self {
        Self { key: Key::new(object, DATA, offset), content: Content::Run { length, place } }
    }

    pub fn of_bytes(object: u64, offset: u64, bytes: Bytes) -> Self {
        Self::run(object, offset, bytes.len() as u32, Place::Memory(bytes))
    }

    /// Empty for a run.
    pub fn value(&self) -> &[u8] {
        if let Content::Value(value) = &self.content { value } else { &[] }
    }

    pub fn place(&self) -> Option<&Place> {
        if let Content::Run { place, .. } = &self.content { Some(place) } else { None }
    }

    pub fn is_in_bucket(&self) -> bool {
        self.place() == Some(&Place::Bucket)
    }

    /// The offsets that a run covers. Empty for a value.
    pub fn bytes(&self) -> Range<u64> {
        let length = if let Content::Run { length, .. } = self.content { length } else { 0 };
        self.key.number..self.key.number + u64::from(length)
    }

    /// Whether a tree may hold it.
    pub(super) fn is_storable(&self) -> bool {
        match &self.content {
            Content::Value(_) => self.key.can_hold_value(),
            Content::Run { length, place: Place::Stored { extent, skip } } => {
                let (skip, length) = (usize::from(*skip), *length as usize);
                self.key == Key::new(self.key.object, DATA, self.key.number)
                    && self.key.number.checked_add(length as u64).is_some()
                    && length > 0
                    && skip < CHUNK_BYTES
                    && (skip + length..=PAYLOAD_BYTES_MAX).contains(&(extent.length as usize))
                    && extent.offset <= u32::MAX / 2
            }
            Content::Run { length, place: Place::Bucket } => {
                self.key == Key::new(self.key.object, DATA, self.key.number)
                    && self.key.number.checked_add((*length).into()).is_some()
                    && *length > 0
            }
            Content::Run { .. } => false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PackedContent {
    /// The key's facet and name, and the value.
    Value(u8, Blob, Blob),
    /// The length, the extent, and what to skip of it.
    Run(u32, Extent, u16),
    /// The length.
    Bucket(u32),
}

impl Entry for Item {
    const KIND: u8 = 2;

    type Key = Key;
    /// Objects since the previous item, the key's number, and the rest.
    type Packed = (u64, u64, PackedContent);

    fn keys(&self) -> Range<Key> {
        match self.content {
            Content::Value(_) => self.key.clone().alone(),
            Content::Run { .. } => Key::of_bytes(self.key.object, self.bytes()),
        }
    }

    fn slice(&self, keys: Range<Key>) -> Self {
        let Content::Run { place, .. } = &self.content else { return self.clone() };
        let [start, end] =
            [&keys.start, &keys.end].map(|key| (key.number - self.key.number) as u32);
        let place = match place {
            Place::Stored { extent, skip } => {
                let (chunk, skip) = (CHUNK_BYTES as u32, u32::from(*skip));
                let extent = extent.chunks((skip + start) / chunk..(skip + end).div_ceil(chunk));
                Place::Stored { extent, skip: ((skip + start) % chunk) as u16 }
            }
            Place::Memory(bytes) => Place::Memory(bytes.slice(start as usize..end as usize)),
            Place::Owner | Place::Bucket => place.clone(),
        };
        Self::run(self.key.object, keys.start.number, end - start, place)
    }

    fn extent(&self) -> Option<Extent> {
        if let Place::Stored { extent, .. } = self.place()? { Some(*extent) } else { None }
    }

    fn heap_bytes(&self) -> usize {
        self.key.name.heap_bytes()
            + match &self.content {
                Content::Value(value) => value.heap_bytes(),
                Content::Run { place: Place::Memory(bytes), .. } => bytes.len(),
                Content::Run { .. } => 0,
            }
    }

    fn key_heap_bytes(key: &Key) -> usize {
        key.name.heap_bytes()
    }

    fn pack(&self, previous: Option<&Self>) -> Self::Packed {
        let Key { object, facet, number, name, .. } = &self.key;
        let content = match &self.content {
            Content::Value(value) => PackedContent::Value(*facet, name.clone(), value.clone()),
            Content::Run { length, place: Place::Stored { extent, skip } } => {
                PackedContent::Run(*length, *extent, *skip)
            }
            Content::Run { length, place: Place::Bucket } => PackedContent::Bucket(*length),
            Content::Run { .. } => unreachable!("a log record gives every run an extent"),
        };
        (object - previous.map_or(0, |item| item.key.object), *number, content)
    }

    fn unpack((gap, number, content): Self::Packed, previous: Option<&Self>) -> Option<Self> {
        let object = gap.checked_add(previous.map_or(0, |item| item.key.object))?;
        let item = match content {
            PackedContent::Value(facet, name, value) => {
                let key = Key::new(object, facet, number).named(name);
                Self { key, content: Content::Value(value) }
            }
            PackedContent::Run(length, extent, skip) => {
                Self::run(object, number, length, Place::Stored { extent, skip })
            }
            PackedContent::Bucket(length) => Self::run(object, number, length, Place::Bucket),
        };
        let follows = previous.is_none_or(|previous| previous.keys().end <= item.key);
        (follows && item.is_storable()).then_some(item)
    }
}
