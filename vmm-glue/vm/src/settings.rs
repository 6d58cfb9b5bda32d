use std::fmt;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::files::{self, MOUNTS_MAX, Mount};

pub(crate) const MIB: u64 = 1 << 20;
const CPUS: RangeInclusive<u64> = 1..=64;
const MEMORY_MIB: RangeInclusive<u64> = 128..=512 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Accelerator {
    Kvm,
    /// QEMU's emulator.
    Tcg,
}

impl fmt::Display for Accelerator {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Kvm => "kvm",
            Self::Tcg => "tcg",
        })
    }
}

/// What a user asks of a new sandbox.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub cpus: u64,
    /// Rounded up to whole MiB.
    pub memory_bytes: u64,
    /// By default, KVM where it works.
    pub accelerator: Option<Accelerator>,
    /// By default, the newest suitable one in /boot.
    pub kernel: Option<PathBuf>,
    /// By default, /lib/modules/VERSION for a kernel named vmlinuz-VERSION.
    pub kernel_modules: Option<PathBuf>,
    /// Modules to load beside those that every sandbox needs.
    pub modules: Vec<String>,
    /// Mounted in this order.
    pub mounts: Vec<Mount>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            cpus: 1,
            memory_bytes: 512 * MIB,
            accelerator: None,
            kernel: None,
            kernel_modules: None,
            modules: Vec::new(),
            mounts: Vec::new(),
        }
    }
}

impl Settings {
    pub(crate) fn check(&self) -> Result<(), Error> {
        let within = |range: RangeInclusive<u64>, unit, given| {
            let (min, max) = (*range.start(), *range.end());
            range.contains(&given).then_some(()).ok_or(Error::OutOfRange { unit, min, max, given })
        };
        within(CPUS, "CPUs", self.cpus)?;
        within(0..=MOUNTS_MAX as u64, "mounts", self.mounts.len() as u64)?;
        files::check(&self.mounts)?;
        within(MEMORY_MIB, "MiB of memory", self.memory_bytes.div_ceil(MIB))
    }
}

/// What a sandbox was given.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Machine {
    pub cpus: u64,
    pub memory_bytes: u64,
    pub accelerator: Accelerator,
    pub kernel: PathBuf,
    #[serde(default)]
    pub mounts: Vec<Mount>,
}
