use coppice_catalog::{Catalog, Table, Transaction};

use crate::{Location, LogError, SEGMENTS, SegmentId, SegmentRecord, SegmentState};

/// Raised before stray files are removed.
const SWEEPS: Table<(), u64> = Table::new("sweeps");

/// The right to enter in the catalog files that are made after it was taken.
///
/// A file exists before the catalog names it, and looks like a stray until then. So a sweep first
/// revokes every permit, and whoever held one makes its file again.
pub struct Permit(Option<u64>);

impl Permit {
    pub(crate) async fn take(catalog: &Catalog) -> Result<Self, LogError> {
        Ok(Self(catalog.get(&SWEEPS, &()).await?))
    }

    pub(crate) fn condition(&self) -> Transaction {
        self.0.map_or(SWEEPS.require_absent(&()), |sweeps| SWEEPS.require(&(), &sweeps))
    }

    pub(crate) async fn is_revoked(&self, catalog: &Catalog) -> Result<bool, LogError> {
        Ok(Self::take(catalog).await?.0 != self.0)
    }

    pub(crate) async fn revoke_all(catalog: &Catalog) -> Result<(), LogError> {
        let current = Self::take(catalog).await?;
        let raise = SWEEPS.put(&(), &(current.0.unwrap_or(0) + 1));
        // If the condition fails, someone else has just done the same.
        catalog.commit(current.condition().and(raise)).await?;
        Ok(())
    }
}

/// A writer's hold on the catalog's record of its open segment.
pub struct Listing {
    pub(crate) catalog: Catalog,
    pub segment: SegmentId,
    pub(crate) fence: Transaction,
}

impl Listing {
    /// Fails if the writer is fenced, or its segment is not listed yet.
    pub async fn permit(&self) -> Result<Permit, LogError> {
        if !self.catalog.commit(self.fence.clone()).await? {
            return Err(LogError::Fenced);
        }
        self.catalog.get(&SEGMENTS, &self.segment).await?.ok_or(LogError::Gone(self.segment))?;
        Permit::take(&self.catalog).await
    }

    /// Lists the segment at `placement`. False if the permit was revoked and it is not listed so.
    pub async fn relist(&self, permit: &Permit, placement: &[Location]) -> Result<bool, LogError> {
        loop {
            let old = self.catalog.get(&SEGMENTS, &self.segment).await?;
            let old = old.filter(|old| old.state == SegmentState::Open).ok_or(LogError::Fenced)?;
            let new = SegmentRecord { placement: placement.to_vec(), ..old.clone() };
            // Even a record that is already right proves nothing without the fence.
            let permitted = if new == old { Transaction::default() } else { permit.condition() };
            let relist = SEGMENTS.replace(&self.segment, &old, &new).and(permitted);
            if self.catalog.commit(self.fence.clone().and(relist)).await? {
                return Ok(true);
            }
            // Read in this order, no earlier attempt can still be applied after the answer.
            let revoked = permit.is_revoked(&self.catalog).await?;
            if self.catalog.get(&SEGMENTS, &self.segment).await? == Some(old.clone()) {
                return if revoked && new != old { Ok(false) } else { Err(LogError::Fenced) };
            }
        }
    }
}
