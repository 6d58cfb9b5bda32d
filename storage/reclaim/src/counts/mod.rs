//! Reference counts of nodes and extents, stored by segment.
//!
//! A node counts one for each root and each counted parent that names it. A byte of data counts one
//! for each counted leaf that names it.

mod ranges;
mod update;

use std::collections::BTreeMap;

use coppice_catalog::{Catalog, CatalogError, Table, Transaction};
use coppice_log::SegmentId;
use coppice_volume::Tree;
use coppice_volume::tables::SnapshotId;

use crate::ReclaimError;
use crate::survey::Roots;
pub(crate) use ranges::{RangeCounts, Summary};
pub(crate) use update::Unreadable;

/// Where one set of counts is stored.
pub(crate) struct Tables {
    /// Present only while the other tables agree with each other.
    complete: Table<(), ()>,
    roots: Table<SnapshotId, Tree>,
    summaries: Table<SegmentId, Summary>,
    ranges: Table<SegmentId, RangeCounts>,
}

pub(crate) static KEPT: Tables = Tables {
    complete: Table::new("whole"),
    roots: Table::new("tree"),
    summaries: Table::new("summary"),
    ranges: Table::new("ranges"),
};

/// For the full walk that `fsck` holds the kept counts against.
pub(crate) static CHECK: Tables = Tables {
    complete: Table::new("check-whole"),
    roots: Table::new("check-tree"),
    summaries: Table::new("check-summary"),
    ranges: Table::new("check-ranges"),
};

/// Complete counts. An update consumes them, so that none are left after one that fails.
pub(crate) struct Counts {
    store: Catalog,
    tables: &'static Tables,
    roots: Roots,
    /// Of each segment that anything reaches.
    pub summaries: BTreeMap<SegmentId, Summary>,
}

impl Counts {
    /// The stored counts, or counts of nothing if an update was cut short.
    pub async fn load(store: &Catalog, tables: &'static Tables) -> Result<Self, ReclaimError> {
        if store.get(&tables.complete, &()).await?.is_none() {
            return Self::blank(store, tables).await;
        }
        let roots = store.list(&tables.roots).await?.into_iter().collect();
        let summaries = store.list(&tables.summaries).await?.into_iter().collect();
        Ok(Self { store: store.clone(), tables, roots, summaries })
    }

    /// Discards the stored counts.
    pub async fn blank(store: &Catalog, tables: &'static Tables) -> Result<Self, ReclaimError> {
        let mut discard = tables.complete.delete(&());
        for (snapshot, _) in store.list(&tables.roots).await? {
            discard = discard.and(tables.roots.delete(&snapshot));
        }
        for (segment, _) in store.list(&tables.summaries).await? {
            discard = discard.and(tables.store_ranges(segment, &RangeCounts::default()));
        }
        store.commit(discard).await?;
        Ok(Self { store: store.clone(), tables, roots: Roots::new(), summaries: BTreeMap::new() })
    }

    pub async fn ranges(&self, segment: SegmentId) -> Result<RangeCounts, ReclaimError> {
        let Some(summary) = self.summaries.get(&segment) else { return Ok(RangeCounts::default()) };
        match self.store.get(&self.tables.ranges, &segment).await {
            Ok(Some(ranges)) if ranges.summary() == *summary => Ok(ranges),
            Ok(_) | Err(CatalogError::Damaged { .. }) => Err(ReclaimError::CountsDisagree),
            Err(error) => Err(error.into()),
        }
    }

    pub fn live_bytes(&self) -> u64 {
        self.summaries.values().map(|summary| summary.live_bytes).sum()
    }
}

impl Tables {
    fn store_ranges(&self, segment: SegmentId, ranges: &RangeCounts) -> Transaction {
        if ranges.run_count() == 0 {
            return self.ranges.delete(&segment).and(self.summaries.delete(&segment));
        }
        self.ranges.put(&segment, ranges).and(self.summaries.put(&segment, &ranges.summary()))
    }
}
