//! Every change to where a segment is. Whoever moves one copies, syncs, swaps the placement by
//! compare-and-swap, and removes only what that swap displaced.

use std::collections::BTreeSet;
use std::sync::Arc;

use coppice_catalog::Transaction;

use super::{Segments, Tier};
use crate::crypto::SegmentKey;
use crate::recovery::Ending;
use crate::store::{Listing, Permit, SegmentWriter};
use crate::{KeyId, Location, LogError, SEGMENTS, SegmentId, SegmentRecord, SegmentState, ZoneSet};

/// A segment that has just been made, with the only means to write it.
pub(crate) struct NewSegment {
    pub key: SegmentKey,
    pub master_key: KeyId,
    pub writer: Arc<dyn SegmentWriter>,
}

impl Segments {
    /// Makes a segment. `protect` lists it in a log, in the same transaction.
    pub(crate) async fn create(
        &self,
        zones: &ZoneSet,
        fence: &Transaction,
        protect: impl Fn(SegmentId) -> Transaction,
    ) -> Result<NewSegment, LogError> {
        let catalog = self.catalog();
        loop {
            let (master_key, is_current) = self.keys().for_writing()?;
            let permit = Permit::take(catalog).await?;
            let segment = SegmentId(catalog.new_id().await?);
            let listing = Listing { catalog: catalog.clone(), segment, fence: fence.clone() };
            let writer = self.hot().create(segment.0, zones, Some(listing)).await?;
            let record = SegmentRecord {
                master_key: master_key.id(),
                salt: self.runtime().random_bytes(),
                placement: writer.placement(),
                state: SegmentState::Open,
                zones: zones.clone(),
            };
            let insert = SEGMENTS.insert(&segment, &record).and(protect(segment)).and(is_current);
            if catalog.commit(fence.clone().and(permit.condition()).and(insert)).await? {
                // Opened now, so that reading back what is written never needs the catalog.
                if let Ok(open) = self.open_copy(segment, &record).await {
                    self.0.open.insert(segment, Arc::new(open));
                }
                let key = master_key.segment_key(segment, record.salt);
                return Ok(NewSegment { key, master_key: record.master_key, writer });
            }
            self.remove_files(&record.placement, &[]).await;
            let is_rotated = self.keys().latest().await?.id() != record.master_key;
            if !is_rotated && !permit.is_revoked(catalog).await? {
                return Err(LogError::Fenced);
            }
        }
    }

    /// Seals a segment that this process has written and synced.
    pub(crate) async fn seal_written(
        &self,
        segment: SegmentId,
        length: u32,
        writer: Arc<dyn SegmentWriter>,
        fence: Transaction,
    ) -> Result<(), LogError> {
        let ending = Ending { length, placement: writer.finish().await?, is_cut: false };
        // Only once the log has passed to another can one of its segments be deleted.
        let record = self.catalog().get(&SEGMENTS, &segment).await?.ok_or(LogError::Fenced)?;
        match record.state {
            SegmentState::Open => self.seal(segment, &record, &ending, fence).await,
            // An attempt whose outcome was unknown got through.
            state if state == (SegmentState::Sealed { length }) => Ok(()),
            _ => Err(LogError::Fenced),
        }
    }

    /// Seals an open segment that no log lists. Only its synced part can be in use.
    pub async fn seal_abandoned(
        &self,
        segment: SegmentId,
        record: &SegmentRecord,
    ) -> Result<(), LogError> {
        let permit = Permit::take(self.catalog()).await?;
        let ending = self.hot().examine_abandoned(segment, record).await?;
        match self.seal(segment, record, &ending, permit.condition()).await {
            Err(LogError::Fenced) => Ok(()),
            sealed => sealed,
        }
    }

    async fn seal(
        &self,
        segment: SegmentId,
        open: &SegmentRecord,
        ending: &Ending,
        conditions: Transaction,
    ) -> Result<(), LogError> {
        if !self.catalog().commit(conditions.and(ending.seal(segment, open))).await? {
            return Err(LogError::Fenced);
        }
        self.tidy_sealed(open, ending).await;
        Ok(())
    }

    /// Frees what lies past the end of a segment that has been sealed, and the copies that fell short.
    pub(crate) async fn tidy_sealed(&self, open: &SegmentRecord, ending: &Ending) {
        self.hot().trim(&ending.placement, ending.length).await;
        self.remove_files(&open.placement, &ending.placement).await;
    }

    /// Puts `new`, whose new files are durable and the caller's own, in the place of `old`.
    pub(super) async fn swap(
        &self,
        segment: SegmentId,
        old: &SegmentRecord,
        new: &SegmentRecord,
        permit: Permit,
    ) -> Result<(), LogError> {
        // If the outcome is unknown all files stay, and `remove_strays` takes the losers.
        let swap = SEGMENTS.replace(&segment, old, new).and(permit.condition());
        let (loser, winner) =
            if self.catalog().commit(swap).await? { (old, new) } else { (new, old) };
        self.0.open.remove(&segment);
        self.remove_files(&loser.placement, &winner.placement).await;
        Ok(())
    }

    /// Deletes segments that nothing reaches, unless one of them has changed since it was seen.
    pub async fn delete(&self, dead: &[(SegmentId, SegmentRecord)]) -> Result<(), LogError> {
        let removal = dead.iter().map(|(segment, record)| SEGMENTS.remove(segment, record));
        if self.catalog().commit(removal.collect()).await? {
            for (segment, record) in dead {
                self.0.open.remove(segment);
                self.remove_files(&record.placement, &[]).await;
            }
        }
        Ok(())
    }

    /// Removes the files at `locations` that are not `kept`. One that resists becomes a stray.
    pub(super) async fn remove_files(&self, locations: &[Location], kept: &[Location]) {
        for location in locations.iter().filter(|location| !kept.contains(location)) {
            if let Err(error) = self.remove_file(*location).await {
                tracing::debug!(?location, %error, "left a file for the next sweep");
            }
        }
    }

    async fn remove_file(&self, location: Location) -> Result<(), LogError> {
        self.store(Tier::of(&[location]))?.remove(location).await
    }

    /// Removes the files that crashes and failures have left outside the catalog. Returns the nodes
    /// that could not be asked for theirs.
    pub async fn remove_strays(&self) -> Result<Vec<String>, LogError> {
        let mut silent_nodes = Vec::new();
        for store in [Tier::Hot, Tier::Cold].into_iter().filter_map(|tier| self.store(tier).ok()) {
            let inventory = store.list().await?;
            silent_nodes.extend(inventory.silent_nodes);
            let mut strays = BTreeSet::from_iter(inventory.files);
            self.spare_listed(&mut strays).await?;
            if !strays.is_empty() {
                Permit::revoke_all(self.catalog()).await?;
                self.spare_listed(&mut strays).await?;
            }
            for location in strays {
                store.remove(location).await?;
            }
        }
        Ok(silent_nodes)
    }

    async fn spare_listed(&self, strays: &mut BTreeSet<Location>) -> Result<(), LogError> {
        let records = self.catalog().list(&SEGMENTS).await?;
        records
            .iter()
            .flat_map(|(_, record)| &record.placement)
            .for_each(|listed| _ = strays.remove(listed));
        Ok(())
    }
}
