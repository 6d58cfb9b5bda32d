//! Which parts of a disk were read, in the order of their first reading.

use std::collections::BTreeSet;
use std::ops::Range;

use serde::{Deserialize, Serialize};

/// The same as a page of the host's cache.
const CHUNK_BYTES: u64 = 64 << 10;
/// 256 MiB, in a record of at most 28 KiB.
const CHUNKS_MAX: usize = 4096;
const RUN_CHUNKS_MAX: u8 = 16;

#[derive(Default)]
pub struct Trace {
    record: BootRecord,
    seen: BTreeSet<u64>,
}

/// Runs of chunks: the first of each, and their number.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BootRecord(Vec<(u64, u8)>);

impl Trace {
    pub fn note(&mut self, bytes: Range<u64>) {
        for chunk in bytes.start / CHUNK_BYTES..bytes.end.div_ceil(CHUNK_BYTES) {
            if self.seen.len() == CHUNKS_MAX {
                return;
            }
            if !self.seen.insert(chunk) {
                continue;
            }
            match self.record.0.last_mut() {
                Some((first, count))
                    if *first + u64::from(*count) == chunk && *count < RUN_CHUNKS_MAX =>
                {
                    *count += 1;
                }
                _ => self.record.0.push((chunk, 1)),
            }
        }
    }

    /// A new record, unless `old` foresaw nine tenths of this. Most boots then store nothing.
    pub fn improve_on(&self, old: &BootRecord) -> Option<BootRecord> {
        let chunks = old.ranges().flat_map(|bytes| bytes.step_by(CHUNK_BYTES as usize));
        let foreseen = chunks.filter(|start| self.seen.contains(&(start / CHUNK_BYTES))).count();
        (10 * foreseen < 9 * self.seen.len()).then(|| self.record.clone())
    }
}

impl BootRecord {
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> + use<> {
        self.0.clone().into_iter().map(|(first, count)| {
            let start = first.saturating_mul(CHUNK_BYTES);
            start..start.saturating_add(u64::from(count) * CHUNK_BYTES)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn trace_of(chunks: impl IntoIterator<Item = u64>) -> Trace {
        let mut trace = Trace::default();
        chunks
            .into_iter()
            .for_each(|at| trace.note(at * CHUNK_BYTES + 512..at * CHUNK_BYTES + 1024));
        trace
    }

    #[test]
    fn it_keeps_the_order_of_first_reads_and_joins_neighbours() {
        let trace = trace_of([7, 8, 7, 2].into_iter().chain(100..120));
        assert_eq!(trace.record.0, [(7, 2), (2, 1), (100, 16), (116, 4)]);
    }

    #[test]
    fn a_guest_cannot_make_the_record_large() {
        let last = crate::SIZE_BYTES_MAX / CHUNK_BYTES - 1;
        let trace = trace_of((0..100_000).map(|index| last - 2 * index));
        assert_eq!(trace.record.ranges().count(), CHUNKS_MAX);
        assert!(postcard::to_stdvec(&trace.record).unwrap().len() <= 28 << 10);
    }

    #[test]
    fn only_a_boot_that_reads_much_else_replaces_a_record() {
        let old = trace_of(0..100).record;
        for (chunks, is_replaced) in
            [(0..0, false), (0..5, false), (10..110, false), (11..111, true)]
        {
            assert_eq!(trace_of(chunks).improve_on(&old).is_some(), is_replaced);
        }
    }
}
