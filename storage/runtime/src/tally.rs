//! Counting for an operator's eyes. Nothing in the engine acts on a count.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

const LANES: usize = 16;

static NEXT_LANE: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static LANE: usize = NEXT_LANE.fetch_add(1, Relaxed) % LANES;
}

/// A counter that busy threads can share, as each adds to a cache line of its own.
#[derive(Default)]
pub struct Tally(Box<[Lane; LANES]>);

#[derive(Default)]
#[repr(align(128))]
struct Lane(AtomicU64);

impl Tally {
    /// Returns what this thread's lane held before.
    #[inline]
    pub fn add(&self, count: u64) -> u64 {
        self.0[LANE.with(|lane| *lane)].0.fetch_add(count, Relaxed)
    }

    pub fn total(&self) -> u64 {
        self.0.iter().fold(0, |sum, lane| sum.wrapping_add(lane.0.load(Relaxed)))
    }
}

/// How often a cache had what was asked of it.
#[derive(Default)]
pub struct Lookups {
    pub hits: Tally,
    pub misses: Tally,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct CacheReading {
    pub hits: u64,
    pub misses: u64,
    pub bytes: u64,
    pub capacity_bytes: u64,
}

impl Lookups {
    pub fn reading(&self, bytes: u64, capacity_bytes: u64) -> CacheReading {
        CacheReading { hits: self.hits.total(), misses: self.misses.total(), bytes, capacity_bytes }
    }
}
