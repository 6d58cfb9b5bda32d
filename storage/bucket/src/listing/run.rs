//! One listing of one directory, from its first request to its last record.

use std::collections::BTreeSet;

use coppice_posix::layout::load;
use coppice_posix::query::{find, path, site_of};
use coppice_posix::{FileKind, ROOT, Site};
use coppice_volume::VolumeError;
use coppice_volume::keyed::{Blob, Draft};
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use tokio::time::Instant;

use super::is_name;
use super::written::Watch;
use crate::attributes::{has_mode, interpret};
use crate::cache::number;
use crate::error::Result;
use crate::layout::{self, MOVED, Tree, UNLISTED, all, by_number};
use crate::link::PAGE_KEYS_MAX;
use crate::mirror::commit;
use crate::store::{Object, Page};
use crate::{BucketError, BucketMirror};

/// The top of a bucket can have no marker, so its objects are looked at if they are this few.
const ROOT_OBJECTS_DESCRIBED_MAX: usize = 256;
const HEADS_AT_ONCE: usize = 32;

/// What a listing gives for one name.
pub(super) struct Entry {
    /// That of a directory ends in a slash, and that of the listed directory's own marker is empty.
    pub name: String,
    /// For a directory, its marker.
    pub object: Option<Object>,
    pub target: Blob,
}

pub(super) struct Listing<'a> {
    pub mirror: &'a BucketMirror,
    pub directory: u64,
    pub prefix: String,
    pub is_first: bool,
    pub watch: Watch,
    /// Hashes of the names that it has given.
    pub seen: BTreeSet<u64>,
    pub hidden_count: usize,
    /// Whether its objects are worth a request each, to learn their modes.
    is_described: bool,
}

/// `None` for a directory that was removed.
pub(super) async fn prefix_of(
    tree: &impl Tree,
    directory: u64,
) -> std::result::Result<Option<String>, VolumeError> {
    Ok(match site_of(tree, directory).await? {
        Some(site) => Some(String::from_utf8_lossy(&path(tree, &site).await?).into_owned() + "/"),
        None => (directory == ROOT).then(String::new),
    })
}

impl BucketMirror {
    /// Call it with the directory's lock. False if a rename has made it pointless for now.
    pub(super) fn list(&self, directory: u64, is_walked: bool) -> BoxFuture<'_, Result<bool>> {
        async move {
            // The second round shows a file that has taken the place of a directory.
            for _ in 0..2 {
                let (watch, view) = (Watch::start(self), self.volume.view().await);
                let unlisted: Option<String> = load(&view, by_number(UNLISTED, directory)).await?;
                let (is_first, here) = (unlisted.is_some(), prefix_of(&view, directory).await?);
                let is_moving = layout::has_any(&view, all(MOVED)).await?;
                drop(view);
                let Some(here) = here else {
                    return self.call_listed(directory).await.map(|()| false);
                };
                if is_moving && !is_first {
                    return Ok(false);
                }
                let (prefix, seen) = (unlisted.unwrap_or(here), BTreeSet::new());
                let mut listing = Listing {
                    mirror: self,
                    directory,
                    prefix,
                    is_first,
                    watch,
                    seen,
                    hidden_count: 0,
                    is_described: false,
                };
                let refreshes = self.state.lock().refreshes;
                let Some(learnt) = listing.run(is_walked).await? else { return Ok(false) };
                if is_first {
                    self.call_listed(directory).await?;
                } else if listing.remove_vanished().await? && listing.hidden_count > 0 {
                    continue;
                }
                // One that takes long is not made again at once.
                let time = self.link.settings.refresh_interval.max(4 * learnt.1.elapsed());
                let mut state = self.state.lock();
                if state.refreshes == refreshes {
                    state.fresh.insert(directory, learnt.0 + time);
                } else {
                    state.fresh.insert(directory, Instant::now());
                }
                return Ok(true);
            }
            Ok(false)
        }
        .boxed()
    }

    async fn call_listed(&self, directory: u64) -> Result<()> {
        let writer = self.writer().await?;
        let mut draft = Draft::new(&writer);
        draft.remove(by_number(UNLISTED, directory));
        let changes = draft.into_changes();
        Ok(commit(writer, changes).await?)
    }
}

impl Listing<'_> {
    pub fn key(&self, name: &str) -> String {
        [&self.prefix, name].concat()
    }

    /// Whether the directory's entries still belong under the prefix that is being listed.
    pub async fn applies(&self, tree: &impl Tree) -> std::result::Result<bool, VolumeError> {
        let here = prefix_of(tree, self.directory).await?;
        if self.is_first {
            return Ok(here.is_some());
        }
        Ok(here.as_ref() == Some(&self.prefix) && !layout::has_any(tree, all(MOVED)).await?)
    }

    /// Returns how old its knowledge is, and when it began.
    async fn run(&mut self, is_walked: bool) -> Result<Option<(Instant, Instant)>> {
        let (link, began) = (&self.mirror.link, Instant::now());
        let scanned =
            if self.is_first { self.mirror.scanned(&self.prefix, is_walked).await? } else { None };
        let (mut page, learnt) = match scanned {
            Some(scanned) => scanned,
            None => (link.list(&self.prefix, true, PAGE_KEYS_MAX, None).await?, began),
        };
        self.is_described = self.directory == ROOT
            && page.next.is_none()
            && page.objects.len() + page.prefixes.len() <= ROOT_OBJECTS_DESCRIBED_MAX;
        let mut is_first_page = true;
        loop {
            let (next, prefix) = (page.next.take(), self.prefix.clone());
            let admitted = async {
                let entries = self.describe(page).await?;
                self.admit(entries, is_first_page).await
            };
            let following = async {
                let Some(next) = &next else { return Ok(None) };
                link.list(&prefix, true, PAGE_KEYS_MAX, Some(next)).await.map(Some)
            };
            let (applies, following) = tokio::join!(biased; admitted, following);
            if !applies? {
                return Ok(None);
            }
            let Some(following) = following? else { return Ok(Some((learnt, began))) };
            (page, is_first_page) = (following, false);
        }
    }

    /// Keeps the entries that the tree lacks, and finds out what the listing does not say of them.
    async fn describe(&mut self, page: Page) -> Result<Vec<Entry>> {
        let entry = |name, object| Entry { name, object, target: Blob::default() };
        let mut entries = Vec::from_iter(page.prefixes.into_iter().map(|name| entry(name, None)));
        for (name, mut object) in page.objects {
            if name.is_empty() {
                if object.metadata.is_none() {
                    object = self.mirror.link.head(&self.prefix).await?.unwrap_or(object);
                }
                self.is_described |= has_mode(&object);
            }
            entries.push(entry(name, Some(object)));
        }
        entries.sort_by(|one, other| one.name.cmp(&other.name));
        self.seen.extend(entries.iter().map(|entry| number(entry.name.as_bytes())));
        let mut news = Vec::new();
        for entry in entries {
            if self.is_first || self.is_news(&entry).await? {
                news.push(entry);
            }
        }
        let this = &*self;
        let looks = Vec::from_iter(news.into_iter().map(|entry| this.look_at(entry)));
        stream::iter(looks).buffered(HEADS_AT_ONCE).try_collect().await
    }

    async fn is_news(&self, Entry { name, object, .. }: &Entry) -> Result<bool> {
        let view = self.mirror.volume.view().await;
        if let Some(bare) = name.strip_suffix('/') {
            let site = Site::new(self.directory, bare);
            let named = if is_name(bare) { find(&view, &site).await? } else { None };
            return Ok(named.is_none_or(|named| named.kind != FileKind::Directory));
        }
        let known = layout::known(&view, &self.key(name)).await?;
        let is_same = known.zip(object.as_ref()).is_some_and(|(known, now)| known.tag == now.tag);
        Ok(!is_same || name.is_empty())
    }

    async fn look_at(&self, mut entry: Entry) -> Result<Entry> {
        let (key, link) = (self.key(&entry.name), &self.mirror.link);
        let bare = entry.name.strip_suffix('/').unwrap_or(&entry.name);
        if !is_name(bare) {
            return Ok(entry);
        }
        // An object that may be listed but not read must not fail its directory.
        let is_its_own_fault = |error: &BucketError| {
            matches!(error, BucketError::Refused { .. } | BucketError::Changed(_))
        };
        if self.is_described && entry.object.as_ref().is_none_or(|it| it.metadata.is_none()) {
            match link.head(&key).await {
                Ok(found) => entry.object = found.or(entry.object),
                Err(error) if is_its_own_fault(&error) => {}
                Err(error) => return Err(error),
            }
        }
        if let Some(object) = &mut entry.object
            && interpret(Some(object), bare != entry.name).kind == FileKind::Symlink
        {
            match link.get(&key, &object.tag, 0..object.size_bytes).await {
                Ok(target) if !target.contains(&0) => entry.target = target[..].into(),
                Err(error) if !is_its_own_fault(&error) => return Err(error),
                _ => object.metadata = None,
            }
        }
        Ok(entry)
    }
}
