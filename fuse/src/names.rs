//! The names that the kernel may still believe without asking.

use std::time::Instant;

use coppice_files::protocol::LEASE;
use coppice_volume::keyed::Blob;
use foldhash::HashMap;

/// Past this many in one lease's time, the kernel is told to keep no more.
const NAMES_MAX: usize = 1 << 19;

type ByDirectory = HashMap<u64, Vec<Blob>>;

/// No name outlasts a lease, so those of the lease before last need no record.
#[derive(Default)]
pub struct Names {
    young: ByDirectory,
    old: ByDirectory,
    young_count: usize,
    young_since: Option<Instant>,
}

impl Names {
    pub fn has_room(&mut self) -> bool {
        if self.young_since.is_none_or(|since| since.elapsed() >= LEASE) {
            self.old = std::mem::take(&mut self.young);
            (self.young_count, self.young_since) = (0, Some(Instant::now()));
        }
        self.young_count < NAMES_MAX
    }

    pub fn add(&mut self, directory: u64, name: Blob) {
        self.young.entry(directory).or_default().push(name);
        self.young_count += 1;
    }

    /// Those in the given directories, or all.
    pub fn take(&mut self, directories: Option<&[u64]>) -> Vec<(u64, Vec<Blob>)> {
        let take = |names: &mut ByDirectory| match directories {
            Some(chosen) => {
                Vec::from_iter(chosen.iter().filter_map(|each| names.remove_entry(each)))
            }
            None => Vec::from_iter(std::mem::take(names)),
        };
        [take(&mut self.young), take(&mut self.old)].concat()
    }
}
