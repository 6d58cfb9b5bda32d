//! What a mount may cache. It must be told nothing that a listing would make untrue.

use std::collections::BTreeSet;
use std::ops::Range;

use coppice_files::protocol::{Fetch, SMALL_FILE_BYTES_MAX};
use coppice_posix::layout::{VOLUME, inode as facet, load, volume};
use coppice_posix::query::try_inode;
use coppice_posix::{Inode, ROOT};
use coppice_volume::VolumeError;
use coppice_volume::keyed::{DATA, Found, Item, Key, View};
use tokio::time::Instant;

use crate::BucketMirror;
use crate::error::Result;
use crate::layout::{self, BASE, UNLISTED, by_number, value};

const DATA_BYTES_MAX: usize = 1 << 20;

fn entry_keys(directory: u64) -> Range<Key> {
    Key::new(directory, facet::NAMES, 0)..Key::of_facet(directory, facet::LISTING).end
}

fn cut_off(found: &mut Found, end: Key) {
    if end < found.end {
        found.entries.retain(|item| item.key < end);
        found.end = end;
    }
}

impl BucketMirror {
    pub(crate) async fn bring_in(&self, Fetch { from, data_bytes, .. }: &Fetch) -> Result<()> {
        if from.object != VOLUME && entry_keys(from.object).contains(from) {
            self.freshen(from.object, from.facet == facet::LISTING).await?;
        } else if from.facet == DATA && *data_bytes > 0 {
            self.read_file(from.object, 0..SMALL_FILE_BYTES_MAX).await?;
        }
        Ok(())
    }

    pub(crate) async fn screen_page(
        &self,
        view: &View<'_>,
        Fetch { from, data_bytes, .. }: &Fetch,
        found: &mut Found,
    ) -> std::result::Result<Vec<Range<Key>>, VolumeError> {
        if from.object == VOLUME {
            return Ok(Vec::new());
        }
        // A listing will make inodes from here on.
        let unused = load(view, Key::new(VOLUME, volume::COUNTER, 0)).await?.unwrap_or(ROOT + 1);
        cut_off(found, Key::of_object(from.object.max(unused - 1)).end);
        self.add_cached_data(view, *data_bytes as usize, found).await?;
        found.entries.retain(|item| item.key.facet != BASE);
        if !self.is_source {
            return Ok(Vec::new());
        }

        let mut directories = BTreeSet::new();
        if try_inode(view, from.object).await?.is_some_and(|inode| inode.is_directory()) {
            directories.insert(from.object);
        }
        for item in found.entries.iter().filter(|item| item.key.facet == facet::INODE) {
            directories.extend(value::<Inode>(item)?.is_directory().then_some(item.key.object));
        }
        let mut gaps = Vec::new();
        for directory in directories {
            let keys = entry_keys(directory);
            if keys.contains(from) && !layout::has(view, by_number(UNLISTED, directory)).await? {
                // It was fresh a moment ago, and the mount must get on.
                self.state.lock().fresh.entry(directory).or_insert_with(Instant::now);
            } else if !self.is_fresh(directory) && *from < keys.end && keys.start < found.end {
                gaps.push(keys.start.max(from.clone())..keys.end.min(found.end.clone()));
            }
        }
        let is_in_gap = |key: &Key| {
            let index = gaps.binary_search_by_key(&key.object, |gap| gap.start.object);
            index.is_ok_and(|index| gaps[index].contains(key))
        };
        found.entries.retain(|item| !is_in_gap(&item.key));
        Ok(gaps)
    }

    /// Small files that are in memory go along, as those of any volume do.
    async fn add_cached_data(
        &self,
        view: &View<'_>,
        data_bytes: usize,
        found: &mut Found,
    ) -> std::result::Result<(), VolumeError> {
        let mut room = data_bytes.min(DATA_BYTES_MAX);
        for run in found.entries.iter_mut().filter(|item| item.is_in_bucket()) {
            if room == 0 {
                break;
            }
            let base = layout::base(view, run.key.object).await?;
            let small = base.filter(|base| base.size_bytes <= SMALL_FILE_BYTES_MAX);
            if let Some(data) = small.and_then(|base| self.cached(&base).peek(run.bytes())) {
                room = room.saturating_sub(data.len());
                *run = Item::of_bytes(run.key.object, run.key.number, data);
            }
        }
        Ok(())
    }
}
