//! The rate of the host's cycle counter, which an emulated guest reads as its own.
//!
//! A kernel that is not told the rate measures it. On a busy host that fails, and a microvm, having
//! no other clock to fall back on, then hangs.

use std::time::{Duration, Instant};

use tokio::sync::OnceCell;

use crate::Error;

const MEASURING_TIME: Duration = Duration::from_millis(20);
const READINGS: usize = 16;

pub(crate) async fn kilohertz() -> Result<u128, Error> {
    static RATE: OnceCell<u128> = OnceCell::const_new();
    let measure = async || {
        let (start, first) = reading()?;
        tokio::time::sleep(MEASURING_TIME).await;
        let (end, last) = reading()?;
        Some(u128::from(last.wrapping_sub(first)) * 1_000_000 / (end - start).as_nanos())
    };
    RATE.get_or_try_init(async || measure().await.ok_or(Error::Architecture)).await.copied()
}

/// The time and the counter together, from the attempt that was least interrupted.
fn reading() -> Option<(Instant, u64)> {
    let attempts = (0..READINGS).filter_map(|_| Some((Instant::now(), counter()?, Instant::now())));
    let (time, cycles, _) = attempts.min_by_key(|(before, _, after)| *after - *before)?;
    Some((time, cycles))
}

#[cfg(target_arch = "x86_64")]
fn counter() -> Option<u64> {
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    Some(unsafe { std::arch::x86_64::_rdtsc() })
}

#[cfg(not(target_arch = "x86_64"))]
fn counter() -> Option<u64> {
    None
}
