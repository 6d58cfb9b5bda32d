//! What a bucket adds to a volume's tree. docs/format.md describes the same.

use std::ops::Range;

use coppice_posix::layout::{VOLUME, decode, load, store};
use coppice_posix::query::try_inode;
use coppice_volume::VolumeError;
use coppice_volume::keyed::{Blob, Draft, Item, Key, Place, Source};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub trait Tree: Source<Error = VolumeError> {}
impl<S: Source<Error = VolumeError>> Tree for S {}

type Result<T> = std::result::Result<T, VolumeError>;

/// The facets of [`VOLUME`].
pub const LEDGER: u8 = 32;
/// By directory: the prefix that its entries have yet to be listed from.
pub const UNLISTED: u8 = 33;
/// By key.
pub const KNOWN: u8 = 34;
/// By inode and key: the keys that are known for it, or that it has an intent for.
pub const PLACED: u8 = 35;
/// By inode.
pub const DIRTY: u8 = 36;
/// By directory: those whose entries have yet to be marked dirty after a rename.
pub const MOVED: u8 = 37;
/// By key.
pub const INTENTS: u8 = 38;
/// By number.
pub const CONFLICTS: u8 = 39;
/// By directory and key.
pub const HIDDEN: u8 = 40;

/// The facets of an inode, and of a kept object: its [`Base`].
pub const BASE: u8 = coppice_posix::layout::inode::BUCKET_BASE;

/// Objects from here on are no inodes, but old versions that checkpoints and branches read.
pub const FIRST_KEPT: u64 = 1 << 62;

const RUN_BYTES_MAX: u64 = 0xfff0_0000;
/// Its runs then fit one log record.
pub const OBJECT_BYTES_MAX: u64 = 1000 * RUN_BYTES_MAX;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ledger {
    /// Raised before each checkpoint or branch.
    pub era: u64,
    pub pending_files: u64,
    pub pending_bytes: u64,
    pub conflicts: u64,
}

/// The object that a file's runs in the bucket are read from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Base {
    pub key: String,
    pub tag: String,
    pub size_bytes: u64,
}

/// What a key held when it was last listed or written. It can be its inode's base.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Known {
    pub inode: u64,
    pub tag: String,
    pub size_bytes: u64,
    /// When it became known. Only later checkpoints can reach it.
    pub era: u64,
    /// Of the inode as the object shows it. Zero matches nothing.
    pub stamp: u64,
}

impl Known {
    pub fn base(&self, key: &str) -> Base {
        Base { key: key.into(), tag: self.tag.clone(), size_bytes: self.size_bytes }
    }
}

/// An inode whose keys may be out of date. It outlasts the inode.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dirty {
    /// The times count from the start of this tenure.
    pub tenure: u64,
    /// Differs after each change.
    pub serial: u64,
    pub first_ms: u64,
    pub last_ms: u64,
    pub bytes: u64,
    /// For a directory: only an object of its own can say all about it.
    pub needs_marker: bool,
}

/// Durable before a request that changes a key, and removed once the outcome is known.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Intent {
    pub inode: u64,
    /// The new object carries it, which tells it from someone else's.
    pub token: String,
    pub upload: Option<String>,
}

pub fn all(facet: u8) -> Range<Key> {
    Key::of_facet(VOLUME, facet)
}

pub fn by_number(facet: u8, number: u64) -> Key {
    Key::new(VOLUME, facet, number)
}

pub fn under_number(facet: u8, number: u64) -> Range<Key> {
    by_number(facet, number)..by_number(facet, number + 1)
}

pub fn by_key(facet: u8, key: &str) -> Key {
    Key::new(VOLUME, facet, 0).named(key)
}

pub fn base_key(object: u64) -> Key {
    Key::new(object, BASE, 0)
}

/// Present in a file whose object someone else has replaced or deleted.
pub fn ousted_key(inode: u64) -> Key {
    Key::new(inode, BASE, 1)
}

/// Present once a file's mode has been read from its object, or changed here.
pub fn mode_known_key(inode: u64) -> Key {
    Key::new(inode, BASE, 2)
}

pub fn text(name: &Blob) -> String {
    String::from_utf8_lossy(name).into_owned()
}

pub fn value<T: DeserializeOwned>(item: &Item) -> Result<T> {
    decode(item.key.object, item.value())
}

pub async fn has(tree: &impl Tree, key: Key) -> Result<bool> {
    Ok(tree.get(key).await?.is_some())
}

pub async fn has_any(tree: &impl Tree, mut keys: Range<Key>) -> Result<bool> {
    Ok(!tree.take(&mut keys, 1).await?.is_empty())
}

/// Whether a key that starts with `prefix` is known, or about to be.
pub async fn has_under(tree: &impl Tree, prefix: &str) -> Result<bool> {
    for facet in [KNOWN, INTENTS] {
        let first = tree.take(&mut (by_key(facet, prefix)..all(facet).end), 1).await?;
        if first.iter().any(|item| item.key.name.starts_with(prefix.as_bytes())) {
            return Ok(true);
        }
    }
    Ok(false)
}

pub async fn ledger(tree: &impl Tree) -> Result<Ledger> {
    Ok(load(tree, by_number(LEDGER, 0)).await?.unwrap_or_default())
}

pub async fn amend_ledger(
    draft: &mut Draft<'_, impl Tree>,
    amend: impl FnOnce(&mut Ledger),
) -> Result<Ledger> {
    let mut ledger = ledger(draft).await?;
    amend(&mut ledger);
    store(draft, by_number(LEDGER, 0), &ledger);
    Ok(ledger)
}

pub async fn known(tree: &impl Tree, key: &str) -> Result<Option<Known>> {
    load(tree, by_key(KNOWN, key)).await
}

pub async fn intent(tree: &impl Tree, key: &str) -> Result<Option<Intent>> {
    load(tree, by_key(INTENTS, key)).await
}

pub async fn dirty(tree: &impl Tree, inode: u64) -> Result<Option<Dirty>> {
    load(tree, by_number(DIRTY, inode)).await
}

pub async fn base(tree: &impl Tree, object: u64) -> Result<Option<Base>> {
    load(tree, base_key(object)).await
}

pub async fn placed(tree: &impl Tree, inode: u64) -> Result<Vec<String>> {
    let items = tree.take(&mut under_number(PLACED, inode), usize::MAX).await?;
    Ok(items.iter().map(|item| text(&item.key.name)).collect())
}

/// Whether some of a file's bytes are only in the object at `key`.
pub async fn depends_on(tree: &impl Tree, inode: u64, key: &str) -> Result<bool> {
    let Some(base) = base(tree, inode).await?.filter(|base| base.key == key) else {
        return Ok(false);
    };
    Ok(first_in_bucket(tree, inode, 0..base.size_bytes).await?.is_some())
}

pub async fn first_in_bucket(
    tree: &impl Tree,
    inode: u64,
    bytes: Range<u64>,
) -> Result<Option<Range<u64>>> {
    let mut keys = Key::of_bytes(inode, bytes);
    while !keys.is_empty() {
        if let Some(run) = tree.take(&mut keys, 256).await?.iter().find(|run| run.is_in_bucket()) {
            return Ok(Some(run.bytes()));
        }
    }
    Ok(None)
}

/// Says that all of a file is in its base.
pub fn put_bucket_runs(draft: &mut Draft<'_, impl Tree>, inode: u64, size_bytes: u64) {
    for start in (0..size_bytes).step_by(RUN_BYTES_MAX as usize) {
        let length = RUN_BYTES_MAX.min(size_bytes - start) as u32;
        draft.put_item(Item::run(inode, start, length, Place::Bucket));
    }
}

/// Replaces all that is recorded of a key, and keeps [`PLACED`] in step.
pub async fn record(
    draft: &mut Draft<'_, impl Tree>,
    key: &str,
    new_known: Option<&Known>,
    new_intent: Option<&Intent>,
) -> Result<()> {
    if let Some(old) = known(draft, key).await? {
        draft.remove(by_key(KNOWN, key));
        draft.remove(by_number(PLACED, old.inode).named(key));
    }
    if let Some(old) = intent(draft, key).await? {
        draft.remove(by_key(INTENTS, key));
        draft.remove(by_number(PLACED, old.inode).named(key));
    }
    new_known.inspect(|known| store(draft, by_key(KNOWN, key), known));
    new_intent.inspect(|intent| store(draft, by_key(INTENTS, key), intent));
    for inode in new_known.map(|it| it.inode).into_iter().chain(new_intent.map(|it| it.inode)) {
        draft.put(by_number(PLACED, inode).named(key), Blob::default());
    }
    Ok(())
}

/// Records an object that was made from its inode, which reads from it from now on.
pub async fn record_object(
    draft: &mut Draft<'_, impl Tree>,
    key: &str,
    known: &Known,
) -> Result<()> {
    record(draft, key, Some(known), None).await?;
    if try_inode(draft, known.inode).await?.is_some_and(|inode| !inode.is_directory()) {
        store(draft, base_key(known.inode), &known.base(key));
    }
    Ok(())
}

/// Has a file that reads from `key` read from another of its keys, if one is sure to stay.
pub async fn rebase_away(draft: &mut Draft<'_, impl Tree>, inode: u64, key: &str) -> Result<()> {
    if base(draft, inode).await?.is_none_or(|base| base.key != key) {
        return Ok(());
    }
    for other in placed(draft, inode).await?.iter().filter(|other| *other != key) {
        if let (Some(known), None) = (known(draft, other).await?, intent(draft, other).await?) {
            store(draft, base_key(inode), &known.base(other));
            break;
        }
    }
    Ok(())
}

/// After someone else has changed or deleted the object.
pub async fn forget(draft: &mut Draft<'_, impl Tree>, key: &str) -> Result<()> {
    if let Some(known) = known(draft, key).await? {
        rebase_away(draft, known.inode, key).await?;
    }
    record(draft, key, None, None).await
}
