//! The versions of a key.
//!
//! Mounts know nothing of them. Where the path no longer shows the newest entry, what it shows
//! instead counts as a newer version or delete marker, and the next change through S3 records it.

use std::ops::Range;

use coppice_posix::layout::{VOLUME, decode, load, orphan_key, store, volume as facet};
use coppice_posix::take_number;
use coppice_volume::keyed::{Draft, Key};
use serde::{Deserialize, Serialize};

use crate::bodies::abandon;
use crate::editor::Editor;
use crate::path::Path;
use crate::record::{self, Shown};
use crate::request::Name;
use crate::{Object, Result, Settings, Time, Tree, Version, VersionId, locks};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub id: VersionId,
    /// Rises with each version of the volume.
    pub position: u64,
    /// `None` for a delete marker.
    pub body: Option<u64>,
    pub created: Time,
    /// The inode and revision that last showed it.
    pub shown: Option<(u64, u64)>,
}

/// No key has a zero byte, so these sort as their keys do.
pub(crate) fn keyed(facet: u8, key: &str, suffix: &[u8]) -> Key {
    Key::new(VOLUME, facet, 0).named(&[key.as_bytes(), &[0], suffix].concat()[..])
}

/// From `suffix` to the last of the key's.
pub(crate) fn keyed_from(facet: u8, key: &str, suffix: &[u8]) -> Range<Key> {
    keyed(facet, key, suffix)..keyed(facet, key, &[u8::MAX; 17])
}

fn entry_key(key: &str, position: u64) -> Key {
    keyed(facet::VERSIONS, key, &(!position).to_be_bytes())
}

fn id_key(key: &str, id: VersionId) -> Key {
    keyed(facet::VERSION_IDS, key, &id.0.to_be_bytes())
}

/// Those whose positions are below `before`, newest first.
pub(crate) async fn entries(
    tree: &impl Tree,
    key: &str,
    before: u64,
    count: usize,
) -> Result<Vec<Entry>> {
    let mut keys = keyed_from(facet::VERSIONS, key, &(!before.saturating_sub(1)).to_be_bytes());
    let items = tree.take(&mut keys, count).await?;
    items.iter().map(|item| Ok(decode(VOLUME, item.value())?)).collect()
}

pub(crate) async fn entry(tree: &impl Tree, key: &str, id: VersionId) -> Result<Option<Entry>> {
    let Some(position) = load(tree, id_key(key, id)).await? else { return Ok(None) };
    Ok(load(tree, entry_key(key, position)).await?)
}

impl Entry {
    pub fn put<S: Tree>(&self, draft: &mut Draft<'_, S>, key: &str) {
        store(draft, entry_key(key, self.position), self);
        store(draft, id_key(key, self.id), &self.position);
    }

    pub async fn remove<S: Tree>(&self, draft: &mut Draft<'_, S>, key: &str) -> Result<()> {
        draft.remove(entry_key(key, self.position));
        draft.remove(id_key(key, self.id));
        if let Some(body) = self.body {
            let lock = record::of_body(draft, body).await?.details.lock;
            locks::unregister(draft, body, &lock);
            abandon(draft, body);
        }
        Ok(())
    }

    pub async fn version(
        &self,
        tree: &impl Tree,
        settings: &Settings,
        is_latest: bool,
    ) -> Result<Version> {
        let mut object = None;
        if let Some(body) = self.body {
            let object = object.insert(record::of_body(tree, body).await?);
            object.details.lock.forget_unless_of(settings.volume_id);
        }
        let (number, position) = (self.body.unwrap_or_default(), Some(self.position));
        Ok(Version { id: self.id, object, created: self.created, is_latest, number, position })
    }
}

fn unrecorded(id: VersionId, number: u64, object: Option<Object>, created: Time) -> Version {
    Version { id, object, created, is_latest: true, number, position: None }
}

pub(crate) async fn latest(
    tree: &impl Tree,
    settings: &Settings,
    path: &Path<'_>,
) -> Result<Option<Version>> {
    let shown = record::shown(tree, path).await?;
    let newest = match settings.versioning {
        Some(_) => entries(tree, path.key, u64::MAX, 1).await?.pop(),
        None => None,
    };
    let identity = shown.as_ref().map(|shown| (shown.number, shown.revision));
    Ok(match (shown, newest) {
        (_, Some(entry)) if entry.shown == identity => {
            Some(entry.version(tree, settings, true).await?)
        }
        (Some(Shown { number, revision, changed, object, is_intact }), newest) => {
            let is_null = settings.versioning.is_none() || is_intact && newest.is_none();
            // A file that is moved away and back again must not get the id that it had before.
            let after = newest.map_or(0, |entry| entry.position).reverse_bits() >> 1;
            let derived = VersionId::derived(number, revision ^ (changed.0 as u64) << 16 ^ after);
            let id = if is_null { VersionId::NULL } else { derived };
            Some(unrecorded(id, number, Some(object), changed))
        }
        (None, Some(entry)) => {
            Some(unrecorded(VersionId::derived(entry.position, 0), 0, None, entry.created))
        }
        (None, None) => None,
    })
}

pub(crate) async fn find(
    tree: &impl Tree,
    settings: &Settings,
    name: &Name,
) -> Result<Option<Version>> {
    let Ok(path) = Path::parse(&name.key) else { return Ok(None) };
    let latest = latest(tree, settings, &path).await?;
    let Some(id) = name.version.filter(|id| latest.as_ref().is_some_and(|it| it.id != *id)) else {
        return Ok(latest);
    };
    match entry(tree, &name.key, id).await? {
        Some(entry) => Ok(Some(entry.version(tree, settings, false).await?)),
        None => Ok(None),
    }
}

impl Editor<'_> {
    /// Makes the newest entry of a versioned key what its path shows. Clients see no change.
    pub async fn catch_up(&mut self, path: &Path<'_>) -> Result<()> {
        let latest = latest(&self.tree, &self.settings, path).await?;
        let Some(Version { id, object, created, number, position: None, .. }) = latest else {
            return Ok(());
        };
        // When a mount deleted the file is not known, and must not be taken for earlier than it was.
        let mut new = Entry { id, position: 0, body: None, created: self.now, shown: None };
        if let Some(object) = &object {
            // Nor is it known when a file took a version's place: its directory may have been moved.
            let is_first = entries(&self.tree, path.key, u64::MAX, 1).await?.is_empty();
            let created = if is_first { created } else { self.now };
            let revision =
                record::revision(&coppice_posix::query::inode(&self.tree, number).await?);
            let body = self.duplicate(number, object.summary.size).await?.number;
            new = Entry { body: Some(body), created, shown: Some((number, revision)), ..new };
        }
        let mut draft = Draft::new(&self.tree);
        if let Some((body, object)) = new.body.zip(object) {
            draft.remove(orphan_key(body));
            record::put(&mut draft, body, 0, &object);
            // The file must keep this ETag too, which a change of its mode would otherwise alter.
            new.shown.into_iter().for_each(|(file, at)| record::put(&mut draft, file, at, &object));
        }
        new.position = take_number(&mut draft).await?;
        new.put(&mut draft, path.key);
        Ok(self.tree.stage(draft.into_changes()).await?)
    }
}

/// Starts a key's next entry. Unless versioning is enabled, it displaces the null version.
pub(crate) async fn next_entry<S: Tree>(
    draft: &mut Draft<'_, S>,
    settings: &Settings,
    key: &str,
    now: Time,
) -> Result<Entry> {
    let position = take_number(draft).await?;
    let id = if settings.makes_versions() { VersionId::at(position, now) } else { VersionId::NULL };
    if id == VersionId::NULL
        && let Some(displaced) = entry(draft, key, id).await?
    {
        displaced.remove(draft, key).await?;
    }
    Ok(Entry { id, position, body: None, created: now, shown: None })
}
