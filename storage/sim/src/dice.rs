use std::sync::Arc;

use parking_lot::Mutex;
use rand::distr::uniform::{SampleRange, SampleUniform};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

/// One seeded stream of choices, shared by its clones.
#[derive(Clone)]
pub struct Dice(Arc<Mutex<StdRng>>);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(StdRng::seed_from_u64(seed))))
    }

    pub fn within<T: SampleUniform>(&self, range: impl SampleRange<T>) -> T {
        self.0.lock().random_range(range)
    }

    pub fn seed(&self) -> u64 {
        self.0.lock().random()
    }

    /// Never, if `times` is 0.
    pub fn one_in(&self, times: u32) -> bool {
        times > 0 && self.within(0..times) == 0
    }

    pub fn one_of<T: Copy, const N: usize>(&self, choices: [T; N]) -> T {
        choices[self.within(0..N)]
    }

    pub fn pick<T>(&self, choices: impl IntoIterator<Item = T>) -> Option<T> {
        let mut choices = Vec::from_iter(choices);
        (!choices.is_empty()).then(|| choices.swap_remove(self.within(0..choices.len())))
    }
}
