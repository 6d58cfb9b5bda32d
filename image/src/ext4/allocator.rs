//! Hands out blocks in order, stepping over the groups' headers.

use std::ops::Range;

use super::geometry::{GROUP_BLOCKS, Geometry};
use crate::Result;

/// Every header gets the room that it takes on a disk of 1 TiB, so that what follows does not move.
const HEADER_ROOM_BLOCKS: u64 = 65;

pub struct Allocator<'a> {
    geometry: &'a Geometry,
    next: u64,
    /// Ends of groups that were too short for what came next, and stay free.
    skipped: Vec<Range<u64>>,
}

impl<'a> Allocator<'a> {
    pub fn new(geometry: &'a Geometry) -> Self {
        Self { geometry, next: 0, skipped: Vec::new() }
    }

    /// At least one block and at most `count`, all in one group.
    pub fn up_to(&mut self, count: u64) -> Result<Range<u64>> {
        let group = self.next / GROUP_BLOCKS;
        let range = self.geometry.group_range(group);
        let start = self.next.max(range.start + self.header_room(group));
        if start >= range.end {
            return Err(self.geometry.too_small());
        }
        self.next = range.end.min(start + count);
        Ok(start..self.next)
    }

    /// The first of `count` blocks in a row.
    pub fn exactly(&mut self, count: u64) -> Result<u64> {
        loop {
            let blocks = self.up_to(count)?;
            if blocks.end - blocks.start == count {
                return Ok(blocks.start);
            }
            self.skipped.push(blocks);
        }
    }

    /// A group's free blocks, counted from its start: those right after its header, and its last.
    pub fn free_blocks(&self, group: u64) -> [Range<u64>; 2] {
        let range = self.geometry.group_range(group);
        let skipped = self.skipped.iter().find(|skipped| range.contains(&skipped.start));
        let end = skipped.map_or(self.next.clamp(range.start, range.end), |skipped| skipped.start);
        let length = range.end - range.start;
        let first = self.header_room(group).min(length);
        [self.geometry.header_blocks(group)..first, first.max(end - range.start)..length]
    }

    fn header_room(&self, group: u64) -> u64 {
        match self.geometry.header_blocks(group) {
            0 => 0,
            blocks => blocks.max(HEADER_ROOM_BLOCKS),
        }
    }
}

pub fn count(ranges: &[Range<u64>]) -> u64 {
    ranges.iter().map(|range| range.end - range.start).sum()
}
