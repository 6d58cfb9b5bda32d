//! What S3 knows of a file, a directory or a body beyond its bytes.

use coppice_posix::layout::{Named, inode as facet, load, name_key, store};
use coppice_posix::{FileKind, Inode, query};
use coppice_volume::VolumeError;
use coppice_volume::keyed::{Draft, Key};
use serde::{Deserialize, Serialize};

use crate::path::Path;
use crate::{Lock, Object, Result, Summary, Time, Tree};

#[derive(Serialize, Deserialize)]
struct Record {
    /// Of the file, when this was true of it.
    revision: u64,
    object: Object,
}

/// The start of a [`Record`], which is all that a listing needs to decode.
#[derive(Deserialize)]
struct Lead {
    revision: u64,
    summary: Summary,
}

pub(crate) fn key(number: u64) -> Key {
    Key::new(number, facet::OBJECT, 0)
}

pub(crate) fn put<S: Tree>(draft: &mut Draft<'_, S>, number: u64, revision: u64, object: &Object) {
    store(draft, key(number), &(revision, object));
}

pub(crate) async fn of_body(tree: &impl Tree, number: u64) -> Result<Object> {
    let record: Option<Record> = load(tree, key(number)).await?;
    Ok(record.ok_or(VolumeError::MalformedItem(number))?.object)
}

/// A directory's entries are no part of its object.
pub(crate) fn revision(inode: &Inode) -> u64 {
    if inode.is_directory() { 0 } else { inode.revision }
}

/// The ETag ends as that of an upload in parts does, so that no client takes it for an MD5.
fn derived(number: u64, inode: &Inode) -> Summary {
    Summary {
        size: if inode.is_directory() { 0 } else { inode.size },
        etag: format!("{number:x}r{:x}t{:x}-1", inode.revision, inode.changed.0 as u64),
        modified: inode.modified,
        checksum: None,
        parts: 0,
    }
}

/// `None` for a directory that only leads to other keys.
fn summarise(number: u64, inode: &Inode, stored: Option<(u64, Summary)>) -> Option<Summary> {
    match stored {
        Some((_, summary)) if inode.is_directory() => Some(summary),
        Some((revision, summary)) if revision == inode.revision => {
            Some(Summary { modified: inode.modified, ..summary })
        }
        _ => (!inode.is_directory() || inode.size == 0).then(|| derived(number, inode)),
    }
}

pub(crate) async fn summary(tree: &impl Tree, number: u64) -> Result<Option<Summary>> {
    let inode = query::inode(tree, number).await?;
    let lead: Option<Lead> = load(tree, key(number)).await?;
    Ok(summarise(number, &inode, lead.map(|lead| (lead.revision, lead.summary))))
}

/// The object that a path shows.
pub(crate) struct Shown {
    pub number: u64,
    pub revision: u64,
    pub changed: Time,
    pub object: Object,
    /// Whether it is still as S3 left it.
    pub is_intact: bool,
}

pub(crate) async fn shown(tree: &impl Tree, path: &Path<'_>) -> Result<Option<Shown>> {
    let Some(mut number) = path.directory(tree).await? else { return Ok(None) };
    if let Some(name) = path.name {
        match load(tree, name_key(number, &name.into(), false)).await? {
            Some(Named { inode, kind: FileKind::File, .. }) => number = inode,
            _ => return Ok(None),
        }
    }
    let (inode, record) = (query::inode(tree, number).await?, load(tree, key(number)).await?);
    let (stored, mut details, mut upload) = match record {
        Some(Record { revision, object: Object { summary, details, upload } }) => {
            (Some((revision, summary)), details, upload)
        }
        None => Default::default(),
    };
    let revision = revision(&inode);
    let is_intact = stored.as_ref().is_some_and(|(stored, _)| *stored == revision);
    let Some(summary) = summarise(number, &inode, stored) else { return Ok(None) };
    // Only a version is locked, and its body says how.
    details.lock = Lock::default();
    if !is_intact {
        // Clients keep digests and times in the other headers, and those are now wrong.
        details.headers.retain(|(name, _)| name == "content-type");
        upload = None;
    }
    let changed = if inode.is_directory() { summary.modified } else { inode.changed };
    let object = Object { summary, details, upload };
    Ok(Some(Shown { number, revision, changed, object, is_intact }))
}
