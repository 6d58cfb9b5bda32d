//! Hands out blocks in order, stepping over the groups' headers.

use std::ops::Range;

use super::geometry::{GROUP_BLOCKS, Geometry};
use crate::Result;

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
        let start = self.next.max(range.start + self.geometry.header_blocks(group));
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

    /// How many of a group's blocks are in use. They are always its first.
    pub fn used_blocks(&self, group: u64) -> u64 {
        let range = self.geometry.group_range(group);
        let skipped = self.skipped.iter().find(|skipped| range.contains(&skipped.start));
        let end = skipped.map_or(self.next.clamp(range.start, range.end), |skipped| skipped.start);
        (end - range.start).max(self.geometry.header_blocks(group))
    }
}
