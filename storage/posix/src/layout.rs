//! Which key holds what. docs/format.md describes the same.

use coppice_volume::VolumeError;
use coppice_volume::keyed::{Blob, Draft, Key, Source};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::FileKind;

const VALUE_VERSION: u8 = 1;

/// The object that holds what belongs to no inode. Every other object is the inode of that number.
pub const VOLUME: u64 = 0;

/// The facets of [`VOLUME`]. A mount may read those before `SESSIONS`.
pub mod volume {
    /// The next inode number. None is used twice.
    pub const COUNTER: u8 = 0;
    /// By inode.
    pub const LOCKS: u8 = 1;
    /// By session.
    pub const SESSIONS: u8 = 2;
    /// By session: its last operation.
    pub const PROGRESS: u8 = 3;
    /// The session that may run ahead.
    pub const DELEGATE: u8 = 4;
    /// By inode: those without a name, which go when nobody has them open.
    pub const ORPHANS: u8 = 5;
    /// A bucket's configuration.
    pub const SETTINGS: u8 = 16;
    /// By S3 key and position, newest first.
    pub const VERSIONS: u8 = 17;
    /// By S3 key and version id: the position.
    pub const VERSION_IDS: u8 = 18;
    /// The configuration that a branch does not inherit.
    pub const OWN_SETTINGS: u8 = 19;
    /// By the millisecond in which its lock ends, and version. A branch does not inherit them.
    pub const LOCKED: u8 = 20;
    /// By S3 key and upload id: the upload's number. A branch does not inherit them.
    pub const UPLOADS: u8 = 21;
}

/// The facets of an inode, apart from its data.
pub mod inode {
    pub const INODE: u8 = 0;
    /// Of a symbolic link.
    pub const TARGET: u8 = 1;
    /// By directory and name: the entries that lead here.
    pub const LINKS: u8 = 2;
    /// By name.
    pub const XATTRS: u8 = 3;
    /// By name, which for a directory ends in a slash, so that entries sort as whole paths do.
    pub const NAMES: u8 = 4;
    /// By cookie.
    pub const LISTING: u8 = 5;
    /// Its ETag, headers and tags, and the revision of which they were true.
    pub const OBJECT: u8 = 16;
    /// By ordinal: the parts in which it was uploaded.
    pub const PIECES: u8 = 17;
    /// Of an upload in parts.
    pub const UPLOAD: u8 = 18;
    /// By part number.
    pub const PARTS: u8 = 19;
    /// By number: what becomes an orphan when this does.
    pub const DEPENDENTS: u8 = 20;
    /// Of the root, where a mount can cache it: see [`super::home_key`].
    pub const HOME: u8 = 21;
    /// The object in the user's bucket that a file was listed from or written to.
    pub const BUCKET_BASE: u8 = 32;
}

/// A value of [`inode::NAMES`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Named {
    pub inode: u64,
    pub kind: FileKind,
    /// The entry's place in its directory's listing. It lasts as long as the entry.
    pub cookie: u64,
}

/// A value of [`inode::LISTING`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listed {
    pub inode: u64,
    pub kind: FileKind,
    pub name: Blob,
}

/// The id of the volume that made the locks, uploads and own settings. A branch finds another's.
pub fn home_key() -> Key {
    Key::new(crate::ROOT, inode::HOME, 0)
}

pub fn orphan_key(number: u64) -> Key {
    Key::new(VOLUME, volume::ORPHANS, number)
}

pub fn name_key(directory: u64, name: &Blob, is_directory: bool) -> Key {
    let key = Key::new(directory, inode::NAMES, 0);
    if is_directory { key.named(&[name, &b"/"[..]].concat()[..]) } else { key.named(name.clone()) }
}

#[expect(clippy::expect_used, reason = "values are plain data, and a Vec never runs out")]
pub fn encode(value: &impl Serialize) -> Blob {
    let mut bytes = Vec::with_capacity(96);
    bytes.push(VALUE_VERSION);
    postcard::to_extend(value, bytes).expect("a value can be encoded")[..].into()
}

pub fn decode<T: DeserializeOwned>(object: u64, bytes: &[u8]) -> Result<T, VolumeError> {
    let value =
        bytes.strip_prefix(&[VALUE_VERSION]).and_then(|rest| postcard::from_bytes(rest).ok());
    value.ok_or(VolumeError::MalformedItem(object))
}

pub async fn load<T: DeserializeOwned, S: Source>(
    source: &S,
    key: Key,
) -> Result<Option<T>, S::Error> {
    let object = key.object;
    Ok(source.get(key).await?.map(|bytes| decode(object, &bytes)).transpose()?)
}

pub fn store<S: Source>(draft: &mut Draft<'_, S>, key: Key, value: &impl Serialize) {
    draft.put(key, encode(value));
}

pub fn store_inode<S: Source>(draft: &mut Draft<'_, S>, number: u64, value: &crate::Inode) {
    store(draft, Key::new(number, inode::INODE, 0), value);
}
