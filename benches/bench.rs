//! What every case is given.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
pub const TIB: u64 = 1 << 40;

pub struct Bench<'a> {
    pub quick: bool,
    pub rounds: u64,
    /// Lasts for the whole run.
    pub shared: &'a Path,
    /// Removed after the case. All sockets are directly in it.
    pub scratch: &'a Path,
}

impl Bench<'_> {
    /// A size or count, reduced in a quick run.
    pub fn scaled(&self, amount: u64) -> u64 {
        if self.quick { amount.div_ceil(16) } else { amount }
    }
}

/// Calls `sample(side, round)` for every side in each round, starting each round on another side,
/// so that drift in the machine's speed falls on all alike. Returns each side's samples.
pub fn interleave<T, const SIDES: usize>(
    rounds: u64,
    mut sample: impl FnMut(usize, u64) -> Result<T>,
) -> Result<[Vec<T>; SIDES]> {
    let mut samples = std::array::from_fn(|_| Vec::new());
    for round in 0..rounds {
        for turn in 0..SIDES {
            let side = (turn + round as usize) % SIDES;
            samples[side].push(sample(side, round)?);
        }
    }
    Ok(samples)
}

/// The least value that `fraction` of them do not exceed. Not a number if there are none.
pub fn quantile(values: impl IntoIterator<Item = f64>, fraction: f64) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let rank = (values.len() as f64 * fraction).ceil() as usize;
    values.get(rank.saturating_sub(1)).copied().unwrap_or(f64::NAN)
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    quantile(values, 0.5)
}

pub fn milliseconds<T>(work: impl FnOnce() -> Result<T>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

pub fn mebibytes(bytes: u64) -> f64 {
    bytes as f64 / MIB as f64
}
