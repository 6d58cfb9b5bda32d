use std::ops::Range;

use bytes::Bytes;
use coppice_posix::Inode;
use coppice_posix::layout::{VOLUME, decode, encode, inode};
use coppice_volume::keyed::{Blob, Change, Content, Item, Key, Place};
use serde::{Deserialize, Serialize};

/// What some keys hold, in a form that names no extent. Later facts lie over earlier ones.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Facts(Vec<Fact>);

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Fact {
    Nothing(Range<Key>),
    Value(Key, Blob),
    Run { inode: u64, offset: u64, length: u32, is_in_body: bool },
}

impl Facts {
    pub(crate) fn add_change(&mut self, change: &Change) {
        match change {
            Change::Clear(keys) => self.0.push(Fact::Nothing(keys.clone())),
            Change::Put(item) => self.add(item, false),
        }
    }

    pub(crate) fn add(&mut self, Item { key, content }: &Item, is_in_body: bool) {
        self.0.push(match *content {
            Content::Value(ref value) => Fact::Value(key.clone(), value.clone()),
            Content::Run { length, .. } => {
                Fact::Run { inode: key.object, offset: key.number, length, is_in_body }
            }
        });
    }

    /// One link says that subdirectories are not counted. In a bucket they may not be listed yet.
    pub(crate) fn uncount_subdirectories(&mut self) {
        for fact in &mut self.0 {
            if let Fact::Value(key, value) = fact
                && (key.facet == inode::INODE && key.object != VOLUME)
                && let Ok(directory) = decode::<Inode>(key.object, value)
                && directory.is_directory()
            {
                *value = encode(&Inode { links: directory.links.min(1), ..directory });
            }
        }
    }

    /// `None` if the body is too short.
    pub fn into_changes(self, mut body: Bytes) -> Option<Vec<Change>> {
        let change = |fact| {
            Some(match fact {
                Fact::Nothing(keys) => Change::Clear(keys),
                Fact::Value(key, value) => {
                    Change::Put(Item { key, content: Content::Value(value) })
                }
                Fact::Run { inode, offset, length, is_in_body: false } => {
                    Change::Put(Item::run(inode, offset, length, Place::Owner))
                }
                Fact::Run { inode, offset, length, is_in_body: true } => {
                    let bytes =
                        (length as usize <= body.len()).then(|| body.split_to(length as usize));
                    Change::Put(Item::of_bytes(inode, offset, bytes?))
                }
            })
        };
        self.0.into_iter().map(change).collect()
    }
}
