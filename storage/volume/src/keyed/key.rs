use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Blob;

/// The facet that holds an object's bytes, with their offset as the number. It sorts last.
pub const DATA: u8 = u8::MAX;
/// A full inner node of such keys still fits a log record.
pub const NAME_BYTES_MAX: usize = 1536;

/// Keys sort by their fields in order, so all that belongs to an object lies together.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key {
    pub object: u64,
    pub facet: u8,
    pub number: u64,
    pub name: Blob,
    /// Set only in the bound of a range: the place just after the key.
    pub is_past: bool,
}

impl Key {
    /// After every key of every object.
    pub fn end() -> Self {
        Self::new(u64::MAX, 0, 0)
    }

    pub fn new(object: u64, facet: u8, number: u64) -> Self {
        Self { object, facet, number, ..Self::default() }
    }

    pub fn named(self, name: impl Into<Blob>) -> Self {
        Self { name: name.into(), ..self }
    }

    pub fn past(&self) -> Self {
        Self { is_past: true, ..self.clone() }
    }

    /// The range that holds this key alone.
    pub fn alone(self) -> Range<Self> {
        let end = self.past();
        self..end
    }

    pub fn of_object(object: u64) -> Range<Self> {
        Self::new(object, 0, 0)..Self::new(object.saturating_add(1), 0, 0)
    }

    /// For any facet but [`DATA`].
    pub fn of_facet(object: u64, facet: u8) -> Range<Self> {
        Self::new(object, facet, 0)..Self::new(object, facet + 1, 0)
    }

    pub fn of_bytes(object: u64, bytes: Range<u64>) -> Range<Self> {
        Self::new(object, DATA, bytes.start)..Self::new(object, DATA, bytes.end)
    }

    /// Whether a range may start or end here. A run can only be cut between two bytes.
    pub fn is_bound(&self) -> bool {
        self.name.len() <= NAME_BYTES_MAX
            && (self.facet != DATA || self.name.is_empty() && !self.is_past)
    }

    pub(super) fn can_hold_value(&self) -> bool {
        self.is_bound() && self.facet != DATA && !self.is_past
    }
}
