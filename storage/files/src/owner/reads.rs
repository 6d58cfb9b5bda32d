//! What mounts read.

use std::ops::Range;

use bytes::Bytes;
use coppice_posix::layout::{VOLUME, volume as facet};
use coppice_posix::query;
use coppice_volume::keyed::{Change, Found, Item, Key, Lookup, Source};

use super::Owner;
use super::session::Session;
use crate::FilesError;
use crate::protocol::{Facts, Fetch, READ_BYTES_MAX, SMALL_FILE_BYTES_MAX};

const FETCH_ITEMS_MAX: u32 = 4096;
const FETCH_BYTES_MAX: usize = 1 << 20;

impl Owner {
    /// The bytes of a file, short only at its end. Call [`Self::view`] first for the latest.
    pub async fn read(&self, inode: u64, mut bytes: Range<u64>) -> Result<Vec<Bytes>, FilesError> {
        bytes.end = bytes.end.min(bytes.start.saturating_add(READ_BYTES_MAX));
        if let Some(mirror) = self.mirror() {
            return mirror.read(inode, bytes).await;
        }
        loop {
            let view = self.volume.view().await;
            let ((runs, bytes), mark) =
                (query::runs(&view, inode, bytes.clone()).await?, view.mark());
            drop(view);
            if let Some(loaded) = self.volume.load(&runs, mark).await? {
                return Ok(query::fill_holes(
                    runs.iter().map(|run| run.key.number).zip(loaded),
                    bytes,
                ));
            }
        }
    }

    /// All that lies from a key up to some later one, under a lease.
    pub(super) async fn fetch(
        &self,
        session: &Session,
        fetch: Fetch,
    ) -> Result<(Facts, Vec<Bytes>), FilesError> {
        let Fetch { from, count, mut data_bytes } = fetch.clone();
        let limit =
            if from.object == VOLUME { Key::new(VOLUME, facet::SESSIONS, 0) } else { Key::end() };
        if !from.is_bound() || from >= limit {
            return Err(FilesError::Protocol("a key that it may not read"));
        }
        if let Some(mirror) = self.mirror() {
            mirror.prepare_fetch(&fetch).await?;
        }
        loop {
            let view = self.volume.view().await;
            let lookup =
                Lookup::limited(from.clone()..limit.clone(), count.min(FETCH_ITEMS_MAX) as usize);
            let (mut found, mark) = (view.resolve(lookup).await?, view.mark());
            let comes_along = |item: &Item| {
                let is_at_hand = item.place().is_some() && !item.is_in_bucket();
                data_bytes > 0 && is_at_hand && item.bytes().end <= SMALL_FILE_BYTES_MAX
            };
            trim(&mut found, data_bytes as usize, comes_along);
            session.note(|now| now.lease(from.object..found.end.object.saturating_add(1)));
            let mut gaps = Vec::new();
            if let Some(mirror) = self.mirror() {
                gaps = mirror.screen(&view, &fetch, &mut found).await?;
            }
            drop(view);

            let runs =
                Vec::from_iter(found.entries.iter().filter(|item| comes_along(item)).cloned());
            match self.volume.load(&runs, mark).await {
                Ok(Some(body)) => {
                    let mut facts = Facts::default();
                    let mut start = from;
                    for gap in gaps.into_iter().chain([found.end.clone()..found.end]) {
                        if start < gap.start {
                            facts.add_change(&Change::Clear(start..gap.start));
                        }
                        start = gap.end;
                    }
                    found.entries.iter().for_each(|item| facts.add(item, comes_along(item)));
                    self.mirror().inspect(|_| facts.uncount_subdirectories());
                    return Ok((facts, body));
                }
                Ok(None) => {}
                // One damaged file must not take its neighbours with it.
                Err(_) if data_bytes > 0 => data_bytes = 0,
                Err(error) => return Err(error.into()),
            }
        }
    }
}

/// Ends a page where it has grown too large, but not before its first item.
fn trim(found: &mut Found, data_bytes_max: usize, comes_along: impl Fn(&Item) -> bool) {
    let (mut value_bytes, mut data_bytes) = (0, 0);
    let is_surplus = |item: &Item| {
        let is_full =
            value_bytes > FETCH_BYTES_MAX || data_bytes > data_bytes_max.min(FETCH_BYTES_MAX);
        value_bytes += item.key.name.len() + item.value().len();
        data_bytes +=
            if comes_along(item) { (item.bytes().end - item.key.number) as usize } else { 0 };
        is_full
    };
    if let Some(surplus) = found.entries.iter().position(is_surplus) {
        found.end = found.entries[surplus].key.clone();
        found.entries.truncate(surplus);
    }
}
