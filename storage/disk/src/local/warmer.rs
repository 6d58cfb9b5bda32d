//! Large appends bypass the page cache, which makes them several times faster. If such a file is then
//! read in small pieces, it is fetched whole: a cached write would have left it there.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use coppice_runtime::Runtime;
use parking_lot::Mutex;

use crate::FileId;

/// Only so many of the latest files are remembered, as the cache would not have kept the rest.
const RECENT_FILES_MAX: usize = 128;
const MISSES_BEFORE_WARMING: u32 = 16;
const STEP_BYTES: usize = 256 << 10;

pub(super) struct Warmer {
    state: Mutex<State>,
    runtime: Runtime,
}

#[derive(Default)]
struct State {
    /// Oldest first, with the reads of each that have missed the cache.
    bypassed: VecDeque<(FileId, u32)>,
    /// The first is being read.
    due: VecDeque<PathBuf>,
}

impl Warmer {
    pub fn new(runtime: Runtime) -> Arc<Self> {
        Arc::new(Self { state: Mutex::default(), runtime })
    }

    pub fn note_bypass(&self, file: FileId) {
        let bypassed = &mut self.state.lock().bypassed;
        if !bypassed.iter().rev().any(|(known, _)| *known == file) {
            bypassed.drain(..(bypassed.len() + 1).saturating_sub(RECENT_FILES_MAX));
            bypassed.push_back((file, 0));
        }
    }

    pub fn note_miss(self: &Arc<Self>, file: FileId, path: &Path) {
        let mut state = self.state.lock();
        let Some(index) = state.bypassed.iter().position(|(known, _)| *known == file) else {
            return;
        };
        state.bypassed[index].1 += 1;
        if state.bypassed[index].1 < MISSES_BEFORE_WARMING || state.due.len() == RECENT_FILES_MAX {
            return;
        }
        state.bypassed.remove(index);
        state.due.push_back(path.to_owned());
        if state.due.len() == 1 {
            let warmer = self.clone();
            drop(self.runtime.blocking(move || warmer.work()));
        }
    }

    fn work(&self) {
        let mut scratch = vec![0; STEP_BYTES];
        let mut next = self.state.lock().due.front().cloned();
        while let Some(path) = next {
            // Only speed depends on it, so any failure just ends the file.
            if let Ok(file) = File::open(path) {
                let mut offsets = (0..).step_by(STEP_BYTES);
                offsets
                    .find(|offset| !matches!(file.read_at(&mut scratch, *offset), Ok(STEP_BYTES)));
            }
            let mut state = self.state.lock();
            state.due.pop_front();
            next = state.due.front().cloned();
        }
    }
}
