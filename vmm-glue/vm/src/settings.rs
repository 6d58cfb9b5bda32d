use std::ops::RangeInclusive;

pub use coppice_types::sandbox::{Accelerator, Machine, Settings};

use crate::Error;
use crate::files::{self, MOUNTS_MAX};

pub(crate) const MIB: u64 = 1 << 20;
const CPUS: RangeInclusive<u64> = 1..=64;
const MEMORY_MIB: RangeInclusive<u64> = 128..=512 * 1024;

pub(crate) fn check(settings: &Settings) -> Result<(), Error> {
    let within = |range: RangeInclusive<u64>, unit, given| {
        let (min, max) = (*range.start(), *range.end());
        range.contains(&given).then_some(()).ok_or(Error::OutOfRange { unit, min, max, given })
    };
    within(CPUS, "CPUs", settings.cpus)?;
    within(0..=MOUNTS_MAX as u64, "mounts", settings.mounts.len() as u64)?;
    files::check(&settings.mounts)?;
    within(MEMORY_MIB, "MiB of memory", settings.memory_bytes.div_ceil(MIB))
}
