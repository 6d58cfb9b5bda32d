//! Sectors that say which write they come from and where they belong.

use std::ops::Range;

use coppice_device::{BLOCK_BYTES, SECTOR_BYTES};

pub(crate) const SECTORS_PER_BLOCK: u64 = BLOCK_BYTES / SECTOR_BYTES;

/// Names one write. A sector of zeroes has stamp 0.
pub(crate) type Stamp = u32;

/// What one write or trim puts where.
#[derive(Clone, Debug)]
pub(crate) struct Piece {
    pub sectors: Range<u64>,
    pub stamp: Stamp,
    /// Whether every third block is zeroes.
    pub has_gaps: bool,
}

impl Piece {
    pub fn stamp_at(&self, sector: u64) -> Stamp {
        if self.has_gaps && (sector / SECTORS_PER_BLOCK).is_multiple_of(3) { 0 } else { self.stamp }
    }

    pub fn bytes(&self) -> Vec<u8> {
        let sectors = self.sectors.clone().map(|sector| contents(sector, self.stamp_at(sector)));
        Vec::from_iter(sectors).into_flattened().into_flattened()
    }
}

fn contents(sector: u64, stamp: Stamp) -> [[u8; 8]; SECTOR_BYTES as usize / 8] {
    let word = if stamp == 0 { 0 } else { sector << 32 | u64::from(stamp) };
    [word.to_le_bytes(); _]
}

/// The stamps of the sectors in `bytes`, each of which must be whole and in its place.
pub(crate) fn stamps(first_sector: u64, bytes: &[u8]) -> Vec<Stamp> {
    let stamp = |(bytes, sector): (&[u8], u64)| {
        let stamp = Stamp::from_le_bytes(std::array::from_fn(|index| bytes[index]));
        assert!(bytes == contents(sector, stamp).as_flattened(), "nobody wrote this to {sector}");
        stamp
    };
    bytes.chunks(SECTOR_BYTES as usize).zip(first_sector..).map(stamp).collect()
}
