//! Which names a large directory cannot have, after the cache has dropped those that it has.
//!
//! Without it, each new name in such a directory would cost a call to the owner.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;

use coppice_posix::layout::inode::NAMES;
use coppice_volume::keyed::Key;

const DIRECTORIES_MAX: usize = 4096;

/// A Bloom filter that has seen every name of some directories.
pub(crate) struct Sieve {
    directories: BTreeSet<u64>,
    /// Empty while there are no directories.
    words: Vec<u64>,
    word_count: usize,
}

impl Sieve {
    pub fn new(bytes: usize) -> Self {
        Self { directories: BTreeSet::new(), words: Vec::new(), word_count: bytes.div_ceil(8) }
    }

    /// A word, and four bits of it.
    fn place(&self, key: &Key) -> (usize, u64) {
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one((key.object, &*key.name));
        let bits = (0..4).fold(0, |bits, index| bits | 1 << (hash >> (6 * index) & 63));
        ((hash >> 24) as usize % self.word_count, bits)
    }

    fn covers(&self, key: &Key) -> bool {
        key.facet == NAMES && self.directories.contains(&key.object)
    }

    pub fn can_adopt(&self, directory: u64) -> bool {
        !self.directories.contains(&directory) && self.directories.len() < DIRECTORIES_MAX
    }

    /// Starts from all of a directory's names. It must then hear of each that is added.
    pub fn adopt<'a>(&mut self, directory: u64, names: impl Iterator<Item = &'a Key>) {
        self.words.resize(self.word_count, 0);
        self.directories.insert(directory);
        names.for_each(|key| self.note(key));
    }

    pub fn note(&mut self, key: &Key) {
        if self.covers(key) {
            let (word, bits) = self.place(key);
            self.words[word] |= bits;
        }
    }

    /// Gives up the directories whose keys may have changed unseen.
    pub fn forget(&mut self, keys: &Range<Key>) {
        while let Some(&gone) = self.directories.range(keys.start.object..).next()
            && Key::of_object(gone).start < keys.end
        {
            self.directories.remove(&gone);
        }
        if self.directories.is_empty() {
            self.words = Vec::new();
        }
    }

    pub fn rules_out(&self, keys: &Range<Key>) -> bool {
        self.covers(&keys.start) && keys.end == keys.start.past() && {
            let (word, bits) = self.place(&keys.start);
            self.words[word] & bits != bits
        }
    }
}
