//! Adding a copy of a sealed segment, and giving up one that is gone or leaving.

use super::{Segments, Tier};
use crate::recovery::Inspection;
use crate::store::Permit;
use crate::{LogError, SegmentId, SegmentRecord, SegmentState};

impl Segments {
    /// Whether [`Self::repair`] can do anything for this segment.
    pub fn needs_repair(&self, record: &SegmentRecord) -> bool {
        record.stored_bytes().is_some_and(|bytes| bytes > 0)
            && Tier::of(&record.placement) == Tier::Hot
            && self.hot().can_improve(record)
    }

    /// Adds a copy of a sealed segment that is short of one, or moves one off a node that is leaving.
    pub async fn repair(&self, segment: SegmentId, record: &SegmentRecord) -> Result<(), LogError> {
        let Some(bytes) = record.stored_bytes() else { return Ok(()) };
        let permit = Permit::take(self.catalog()).await?;
        let placement = self.hot().improve(record, bytes as u32).await?;
        let mut new = SegmentRecord { placement, ..record.clone() };
        let mut dropped = record.placement.clone();
        dropped.retain(|location| !new.placement.contains(location));
        if !dropped.is_empty() {
            match self.is_intact(segment, &new).await {
                Ok(true) => {}
                Err(error) if error.is_transient() => {
                    self.remove_files(&new.placement, &record.placement).await;
                    return Err(error);
                }
                // Copying spreads damage, so a copy that is away may be the last good one.
                Ok(false) | Err(_) => new.placement.extend(dropped),
            }
        }
        self.swap(segment, record, &new, permit).await
    }

    /// Whether every part of the segment is good in one of these copies.
    async fn is_intact(
        &self,
        segment: SegmentId,
        record: &SegmentRecord,
    ) -> Result<bool, LogError> {
        let open = self.open_copy(segment, record).await?;
        let SegmentState::Sealed { length } = record.state else {
            return open.keeps_all_intact().await;
        };
        let (mut inspections, mut outcome) = (Vec::new(), Ok(false));
        for copy in open.readers.each {
            match Inspection::take(copy, segment, record.salt).await {
                Ok(inspection) => inspections.push(inspection),
                Err(error) if error.is_transient() => outcome = Err(error),
                Err(_) => {}
            }
            if Inspection::joint_end(inspections.iter(), 0) >= length {
                return Ok(true);
            }
        }
        outcome
    }
}
