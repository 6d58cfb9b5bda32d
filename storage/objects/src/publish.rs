//! Putting an object at its key, and taking it away.

use bytes::Bytes;
use coppice_posix::layout::{Named, inode as facet, load, name_key, orphan_key, store_inode};
use coppice_posix::{FileKind, Inode, Operation, Site, apply, query, take_number};
use coppice_volume::keyed::{Changes, Draft, Key, RUN_BYTES_MAX, Source};

use crate::bodies::{Body, Payload, abandon, share_some};
use crate::editor::Editor;
use crate::history::{self, Entry};
use crate::path::Path;
use crate::request::{Conditions, Stored};
use crate::{Object, ObjectError, Result, Time, Tree, locks, record};

/// Whatever has the name goes, be it a symbolic link. A locked version stays, in its body.
async fn unlink<S: Tree>(draft: &mut Draft<'_, S>, site: &Site, now: Time) -> Result<()> {
    let named: Option<Named> = load(draft, name_key(site.directory, &site.name, false)).await?;
    if let Some(Named { inode, .. }) = named {
        let Inode { guard, links, .. } = query::inode(draft, inode).await?;
        locks::guard_file(draft, inode, None).await?;
        let unlink = Operation::Unlink { site: site.clone(), is_directory: false };
        apply(draft, &unlink, Bytes::new(), now).await?;
        // The guard may be there for another of the file's names.
        locks::guard_file(draft, inode, guard.filter(|_| links > 1)).await?;
    }
    Ok(())
}

/// Returns the inode that now shows the object. Call [`Editor::make_room`] first.
pub(crate) async fn show<S: Tree>(
    draft: &mut Draft<'_, S>,
    path: &Path<'_>,
    payload: Payload,
    object: &Object,
    now: Time,
) -> Result<u64> {
    let directory = path.make_directories(draft, now).await?;
    let Some(name) = path.name else {
        fill_directory(draft, directory, payload, object).await?;
        return Ok(directory);
    };
    let Body { number, data_bytes } = match payload {
        Payload::Body(body) => body,
        Payload::Bytes(bytes) => {
            let body = Body { number: take_number(draft).await?, data_bytes: bytes.len() as u64 };
            draft.write(body.number, 0, bytes);
            body
        }
    };
    let site = Site::new(directory, name);
    unlink(draft, &site, now).await?;
    let (size, modified) = (object.summary.size, object.summary.modified);
    let file =
        Inode { links: 0, size, data_bytes, modified, ..Inode::new(FileKind::File, 0o644, now) };
    store_inode(draft, number, &file);
    apply(draft, &Operation::Link { inode: number, site }, Bytes::new(), now).await?;
    record::put(draft, number, file.revision, object);
    if let Some(guard) = object.details.lock.guard() {
        locks::guard_file(draft, number, Some(guard)).await?;
    }
    Ok(number)
}

fn empty_directory<S: Tree>(draft: &mut Draft<'_, S>, directory: u64) {
    draft.remove(record::key(directory));
    draft.clear(Key::of_facet(directory, facet::PIECES));
    draft.clear(Key::of_bytes(directory, 0..RUN_BYTES_MAX as u64));
}

/// S3 lets a key that ends in a slash have bytes. No mount sees them.
async fn fill_directory<S: Tree>(
    draft: &mut Draft<'_, S>,
    directory: u64,
    payload: Payload,
    object: &Object,
) -> Result<()> {
    if object.summary.size > RUN_BYTES_MAX as u64 || object.summary.parts > 1 {
        return Err(ObjectError::DirectoryTooLarge);
    }
    empty_directory(draft, directory);
    match payload {
        Payload::Bytes(bytes) => draft.write(directory, 0, bytes),
        Payload::Body(Body { number, .. }) => {
            let mut runs = Key::of_bytes(number, 0..object.summary.size);
            share_some(draft, &mut runs, directory, 0).await?;
            if !runs.is_empty() {
                return Err(ObjectError::DirectoryTooLarge);
            }
            if let Some(piece) = draft.get(Key::new(number, facet::PIECES, 1)).await? {
                draft.put(Key::new(directory, facet::PIECES, 1), piece);
            }
            abandon(draft, number);
        }
    }
    record::put(draft, directory, 0, object);
    Ok(())
}

/// Returns what [`Editor::finish_pruning`] takes.
pub(crate) async fn hide<S: Tree>(
    draft: &mut Draft<'_, S>,
    path: &Path<'_>,
    now: Time,
) -> Result<bool> {
    let Some(shown) = record::shown(draft, path).await? else { return Ok(true) };
    match path.name.zip(path.directory(draft).await?) {
        Some((name, directory)) => unlink(draft, &Site::new(directory, name), now).await?,
        None => empty_directory(draft, shown.number),
    }
    path.prune(draft, now).await
}

impl Editor<'_> {
    /// Fails unless the key can be written now.
    pub async fn admit(&self, path: &Path<'_>, conditions: &Conditions) -> Result<()> {
        path.check_room(&self.tree).await?;
        if conditions.matches.is_none() && conditions.matches_none.is_none() {
            return Ok(());
        }
        match record::shown(&self.tree, path).await?.map(|shown| shown.object.summary) {
            None if conditions.matches.is_some() => Err(ObjectError::NoSuchKey(None)),
            current if conditions.hold_for(current.as_ref()) => Ok(()),
            _ => Err(ObjectError::PreconditionFailed),
        }
    }

    /// Makes the object its key's latest version, in one record with the changes `along`.
    /// Only a versioned bucket takes a `twin` of the payload.
    pub async fn publish(
        &mut self,
        path: &Path<'_>,
        mut payload: Payload,
        twin: Option<Body>,
        mut object: Object,
        along: Changes,
    ) -> Result<Stored> {
        object.summary.modified = self.now;
        object.details.lock = self.lock_for_new(object.details.lock)?;
        let mut kept = None;
        if self.settings.versioning.is_some() {
            self.catch_up(path).await?;
            let body = self.stored(payload).await?.number;
            (kept, payload) =
                (Some(body), Payload::Body(self.twin_of(body, object.summary.size, twin).await?));
        }
        self.make_room(path).await?;
        let (mut draft, mut version) = (Draft::new(&self.tree), None);
        let number = show(&mut draft, path, payload, &object, self.now).await?;
        if let Some(body) = kept {
            draft.remove(orphan_key(body));
            record::put(&mut draft, body, 0, &object);
            locks::register(&mut draft, body, &object.details.lock);
            let entry = history::next_entry(&mut draft, &self.settings, path.key, self.now).await?;
            version = self.settings.makes_versions().then_some(entry.id);
            Entry { body: kept, shown: Some((number, 0)), ..entry }.put(&mut draft, path.key);
        }
        let mut changes = draft.into_changes();
        along.into_changes().for_each(|change| changes.apply(change));
        self.tree.stage(changes).await?;
        let expiry = self.settings.expiry(path.key, &object, self.now);
        Ok(Stored { version, modified: self.now, expiry })
    }

    /// Whether an inode is still as it was when it came to show a version.
    pub async fn still_shows(&self, (number, revision): (u64, u64)) -> Result<bool> {
        let inode = query::try_inode(&self.tree, number).await?;
        Ok(inode.is_some_and(|inode| record::revision(&inode) == revision))
    }
}
