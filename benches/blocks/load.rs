//! One description of a load, which fio runs over NBD and our own client over vhost-user.

use std::path::PathBuf;

use anyhow::Result;

use crate::bench::{KIB, MIB};
use crate::blocks::{fio, vhost};

#[derive(Clone, Copy)]
pub enum Protocol {
    Nbd,
    Vhost,
}

impl Protocol {
    pub fn name(self) -> &'static str {
        match self {
            Self::Nbd => "nbd",
            Self::Vhost => "vhost",
        }
    }

    /// Runs `load` on each of `sockets` at once.
    pub fn run(self, sockets: &[PathBuf], load: Load) -> Result<Sample> {
        match self {
            Self::Nbd => fio::run(sockets, load),
            Self::Vhost => vhost::run(sockets, load),
        }
    }
}

/// Data is random. A load that writes ends with a flush, inside the timed span.
#[derive(Clone, Copy)]
pub struct Load {
    pub block_bytes: u64,
    pub depth: u64,
    pub read_percent: u32,
    /// In random order no block comes twice until all have come. Otherwise they ascend.
    pub is_random: bool,
    /// Writes between flushes, or 0 for only the last flush.
    pub flush_period: u64,
    /// Reads and writes on each disk.
    pub requests: u64,
    /// How much of the disk is used, from its start.
    pub span_bytes: u64,
    pub seed: u64,
}

impl Load {
    pub const fn random_writes(span_bytes: u64, requests: u64, depth: u64) -> Self {
        Self {
            block_bytes: 4 * KIB,
            depth,
            read_percent: 0,
            is_random: true,
            flush_period: 0,
            requests,
            span_bytes,
            seed: 1,
        }
    }

    /// Writes the whole span, 1 MiB at a time.
    pub const fn fill(span_bytes: u64) -> Self {
        let small = Self::random_writes(span_bytes, span_bytes / MIB, 8);
        Self { block_bytes: MIB, is_random: false, ..small }
    }

    pub const fn as_reads(self) -> Self {
        Self { read_percent: 100, ..self }
    }

    pub const fn flushing_every(self, flush_period: u64) -> Self {
        Self { flush_period, ..self }
    }

    pub const fn total_bytes(self) -> u64 {
        self.requests * self.block_bytes
    }
}

#[derive(Clone, Copy)]
pub struct Sample {
    /// Reads and writes on all disks. Flushes take time but are not counted.
    pub requests_per_second: f64,
    /// The highest of the 99th percentiles of reads, writes and periodic flushes.
    pub p99_microseconds: f64,
}
