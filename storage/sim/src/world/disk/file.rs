use std::ops::Range;

use coppice_disk::Source;

use crate::Dice;

const SECTOR_BYTES: usize = 512;

/// One file, as the cache shows it and as the device has it.
#[derive(Default)]
pub(super) struct File {
    cache: Vec<u8>,
    device: Vec<u8>,
    /// What was appended and has not been handed to the device.
    dirty: Range<usize>,
    /// A truncation that a power cut may undo.
    cut_at: Option<usize>,
}

impl File {
    pub fn length(&self) -> usize {
        self.cache.len()
    }

    pub fn appended_bytes(&self) -> usize {
        self.dirty.end
    }

    /// Adds `bytes`, and lets the file run on in at least `padding` zeroes.
    pub fn append(&mut self, bytes: &[u8], padding: usize) {
        let start = self.dirty.end;
        self.dirty.end += bytes.len();
        self.cache.resize(self.cache.len().max(self.dirty.end + padding), 0);
        self.cache[start..self.dirty.end].copy_from_slice(bytes);
    }

    pub fn read(&self, offset: u64, length: usize, source: Source) -> &[u8] {
        let bytes = if source == Source::Cache { &self.cache } else { &self.device };
        let rest = bytes[..bytes.len().min(self.cache.len())].get(offset as usize..).unwrap_or(&[]);
        &rest[..length.min(rest.len())]
    }

    /// Hands the dirty bytes before `end` to the device, which gets each sector that `arrives`.
    /// Returns which bytes those were.
    pub fn write_back(&mut self, end: usize, mut arrives: impl FnMut() -> bool) -> Range<usize> {
        let written = self.dirty.start..end.clamp(self.dirty.start, self.dirty.end);
        self.dirty.start = written.end;
        self.device.resize(self.device.len().max(self.cache.len()), 0);
        let mut start = written.start;
        while start < written.end {
            let end = written.end.min((start + 1).next_multiple_of(SECTOR_BYTES));
            if arrives() {
                self.device[start..end].copy_from_slice(&self.cache[start..end]);
            }
            start = end;
        }
        written
    }

    /// As [`Self::write_back`] of everything, losing all, some or none of it.
    pub fn write_back_badly(&mut self, dice: &Dice) {
        let lost_one_in = dice.one_of([0, 1, 2, 16, 64]);
        self.write_back(usize::MAX, || !dice.one_in(lost_one_in));
    }

    pub fn truncate(&mut self, length: usize) {
        if length < self.cache.len() {
            self.cache.truncate(length);
            self.dirty = self.dirty.start.min(length)..self.dirty.end.min(length);
            self.cut_at = Some(length);
        }
    }

    pub fn cut_power(&mut self, dice: &Dice) {
        let synced_length = self.device.len();
        self.write_back_badly(dice);
        if dice.one_in(2) {
            let length = dice.within(synced_length..=self.device.len());
            self.device.truncate(synced_length.max(length - length % SECTOR_BYTES));
        }
        if let Some(length) = self.cut_at.take().filter(|_| dice.one_in(2)) {
            self.device.truncate(length);
        }
        self.cache.clone_from(&self.device);
        self.dirty = self.cache.len()..self.cache.len();
    }

    /// The bytes that the device should have.
    pub fn stored_bytes(&self) -> usize {
        self.dirty.start
    }

    /// Changes stored bytes, as far as they go. The cache shows it if it has dropped its copy.
    pub fn damage(&mut self, range: Range<usize>, is_evicted: bool, change: impl Fn(&mut [u8])) {
        let range = range.start.min(self.dirty.start)..range.end.min(self.dirty.start);
        change(&mut self.device[range.clone()]);
        if is_evicted {
            self.cache[range.clone()].copy_from_slice(&self.device[range]);
        }
    }
}
