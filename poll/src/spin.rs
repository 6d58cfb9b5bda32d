//! When spinning is worth its processor time.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

/// A thread whose spins always fail still tries one wait in about 2 to this power.
const MISSES_MAX: u32 = 8;

/// Skips exponentially more waits while misses outnumber hits.
#[derive(Default)]
pub(crate) struct Backoff {
    misses: u32,
    waits_to_skip: u32,
}

impl Backoff {
    pub fn is_due(&mut self) -> bool {
        let is_due = self.waits_to_skip == 0;
        self.waits_to_skip = self.waits_to_skip.saturating_sub(1);
        is_due
    }

    pub fn record(&mut self, hit: bool) {
        if hit {
            self.misses /= 2;
        } else {
            self.waits_to_skip = (1 << self.misses) - 1;
            self.misses = (self.misses + 1).min(MISSES_MAX);
        }
    }
}

/// Half of the cores may spin: the clients need the others.
static FREE_SEATS: LazyLock<AtomicUsize> = LazyLock::new(|| {
    AtomicUsize::new(std::thread::available_parallelism().map_or(0, |cores| cores.get() / 2))
});

/// The right to spin, given back on drop.
pub(crate) struct Seat(());

impl Seat {
    pub fn take() -> Option<Self> {
        let one_less = |free: usize| free.checked_sub(1);
        let taken = FREE_SEATS.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_less);
        taken.ok().map(|_| Self(()))
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        FREE_SEATS.fetch_add(1, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::Backoff;

    fn spins_in(backoff: &mut Backoff, waits: usize, hit: bool) -> usize {
        (0..waits).filter(|_| backoff.is_due().then(|| backoff.record(hit)).is_some()).count()
    }

    #[test]
    fn spinning_stops_while_it_fails_and_returns_when_it_pays() {
        let mut backoff = Backoff::default();
        assert_eq!(spins_in(&mut backoff, 1000, true), 1000);
        assert!(spins_in(&mut backoff, 10_000, false) < 50);
        assert!(spins_in(&mut backoff, 1000, true) > 700);
    }
}
