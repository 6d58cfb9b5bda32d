//! Bringing files into the cache before they are read.

use std::ops::Range;
use std::time::Duration;

use coppice_files::FilesError;
use coppice_files::protocol::SMALL_FILE_BYTES_MAX;
use coppice_posix::query::{entries, find};
use coppice_posix::{FileKind, ROOT, Refusal, Site};
pub use coppice_types::bucket::Prefetched;
use coppice_volume::keyed::{Key, Source};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::Instant;

use crate::BucketMirror;
use crate::cache::SPAN_BYTES;
use crate::error::Result;
use crate::layout::{self, BASE, Base, value};

/// Reads of small files that follow each other within this time make a streak.
const STREAK_PAUSE_MAX: Duration = Duration::from_secs(2);
const NEIGHBOURS: Range<u64> = 16..512;
const ENTRIES_PER_STEP: usize = 1024;
const REQUESTS_AT_ONCE: usize = 32;

#[derive(Default)]
pub(crate) struct Streak {
    last: Option<(u64, Instant)>,
    window: u64,
    /// The inodes that were last fetched ahead.
    covered: Range<u64>,
}

impl Streak {
    /// The inodes to fetch, now that this one is read. One file alone starts nothing.
    fn after(&mut self, inode: u64) -> Option<Range<u64>> {
        let last = self.last.replace((inode, Instant::now()));
        let Some((last, _)) = last.filter(|(_, time)| time.elapsed() < STREAK_PAUSE_MAX) else {
            (self.window, self.covered) = (0, 0..0);
            return None;
        };
        if last == inode {
            return None;
        }
        let is_covered = (self.covered.start..=self.covered.end).contains(&inode);
        let is_near = is_covered || inode.abs_diff(last) <= NEIGHBOURS.end;
        let window = if is_near { 2 * self.window } else { self.window / 2 };
        self.window = window.clamp(NEIGHBOURS.start, NEIGHBOURS.end);
        let start = if is_covered { self.covered.end.max(inode + 1) } else { inode + 1 };
        (start <= inode + self.window / 2).then(|| {
            self.covered = inode..inode + 1 + self.window;
            start..self.covered.end
        })
    }
}

impl BucketMirror {
    /// A listing numbers a directory's files in order, so those that follow are its neighbours.
    pub(crate) fn prefetch_neighbours(&self, inode: u64) {
        let Some(inodes) = self.state.lock().streak.after(inode) else { return };
        let this = self.clone();
        self.runtime().spawn(async move {
            let mut keys = Key::new(inodes.start, 0, 0)..Key::new(inodes.end, 0, 0);
            let count = 8 * NEIGHBOURS.end as usize;
            let mut items =
                this.volume.view().await.take(&mut keys, count).await.unwrap_or_default();
            // The rest may not have been listed yet.
            let reached = items.last().map_or(inodes.start, |last| last.key.object + 1);
            let mut state = this.state.lock();
            if state.streak.covered.end == inodes.end {
                state.streak.covered.end = reached;
            }
            drop(state);
            items.retain(|item| item.key.facet != BASE || item.key.number == 0);
            for pair in
                items.windows(2).filter(|it| it[0].key.facet == BASE && it[1].is_in_bucket())
            {
                let base = value::<Base>(&pair[0]).ok();
                if let Some(base) = base.filter(|base| base.size_bytes <= SMALL_FILE_BYTES_MAX) {
                    this.cached(&base).fetch_ahead(0..base.size_bytes);
                }
            }
        });
    }

    /// Lists all that lies at a path, and brings its contents to this host's disk.
    pub async fn prefetch(&self, path: &str) -> Result<Prefetched> {
        let (mut reached, mut done) = ((ROOT, FileKind::Directory), Prefetched::default());
        for name in path.split('/').filter(|name| !matches!(*name, "" | ".")) {
            self.freshen(reached.0, false).await?;
            let named = find(&self.volume.view().await, &Site::new(reached.0, name)).await?;
            let named = named.ok_or(FilesError::Refused(Refusal::NotFound))?;
            reached = (named.inode, named.kind);
        }
        let (mut directories, mut files) = (Vec::new(), Vec::new());
        if reached.1 == FileKind::Directory { &mut directories } else { &mut files }
            .push(reached.0);
        while let Some(directory) = directories.pop() {
            self.freshen(directory, true).await?;
            let (mut from, first_child) = (Some(0), directories.len());
            while let Some(cookie) = from {
                let view = self.volume.view().await;
                let page = entries(&view, directory, cookie, ENTRIES_PER_STEP).await?;
                drop(view);
                from = page.last().map(|(cookie, _)| cookie + 1);
                for (_, listed) in page {
                    let is_directory = listed.kind == FileKind::Directory;
                    if is_directory { &mut directories } else { &mut files }.push(listed.inode);
                }
                if files.len() >= ENTRIES_PER_STEP {
                    self.warm(std::mem::take(&mut files), &mut done).await?;
                }
            }
            directories[first_child..].reverse();
        }
        self.warm(files, &mut done).await?;
        Ok(done)
    }

    async fn warm(&self, files: Vec<u64>, done: &mut Prefetched) -> Result<()> {
        let mut spans = Vec::new();
        for inode in files {
            let view = self.volume.view().await;
            let Some(base) = layout::base(&view, inode).await? else { continue };
            if layout::depends_on(&view, inode, &base.key).await? {
                (done.files, done.bytes) = (done.files + 1, done.bytes + base.size_bytes);
                let (cached, size) = (self.cached(&base), base.size_bytes);
                let starts = (0..size).step_by(SPAN_BYTES as usize);
                spans.extend(
                    starts.map(|start| (cached.clone(), start..size.min(start + SPAN_BYTES))),
                );
            }
        }
        let warm = |(cached, bytes): (crate::cache::Cached, _)| async move {
            match cached.warm(bytes).await {
                // A read will find it elsewhere, or say what has happened.
                Err(crate::BucketError::Changed(_)) => Ok(()),
                warmed => warmed,
            }
        };
        let warming = Vec::from_iter(spans.into_iter().map(warm));
        stream::iter(warming).buffer_unordered(REQUESTS_AT_ONCE).try_collect().await
    }
}
