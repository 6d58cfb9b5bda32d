use std::collections::{BTreeMap, BTreeSet};

use coppice_catalog::{Catalog, Transaction};
use coppice_log::{LOGS, SEGMENTS, SegmentId, SegmentRecord};
use coppice_volume::quota::tables::{FOUNDERS, MEMBERS, QUOTAS, TURNS};
use coppice_volume::tables::{
    BOOTS, CHECKPOINTS, NODE_LOGS, PINS, SNAPSHOTS, SnapshotId, SnapshotRecord, UNFOLDED, VOLUMES,
    VolumeId,
};
use coppice_volume::{Reference, Tree, VolumeError};

use crate::ReclaimError;

pub(crate) type Roots = BTreeMap<SnapshotId, Tree>;

/// What the catalog holds at one moment, and which of it is alive.
///
/// Whatever is made later derives from something alive here, or lies in a segment that is protected
/// here or not listed here. So what a survey finds dead stays dead.
pub(crate) struct Survey {
    pub revision: u64,
    /// Every volume and checkpoint, by its volume's id and its name.
    pub named: BTreeMap<(VolumeId, Reference), SnapshotId>,
    pub snapshots: BTreeMap<SnapshotId, LiveSnapshot>,
    /// The segments that only the counts can keep alive.
    pub unprotected: Vec<(SegmentId, SegmentRecord)>,
    /// Of all sealed segments.
    pub stored_bytes: u64,
    /// Deletes the records that nothing can use again.
    pub garbage: Vec<Transaction>,
}

pub(crate) struct LiveSnapshot {
    /// `None` if the catalog has lost it.
    pub record: Option<SnapshotRecord>,
    pub holders: u64,
}

impl LiveSnapshot {
    /// `None` unless it is folded and holds something.
    pub fn tree(&self) -> Option<Tree> {
        self.record.as_ref()?.root()?
    }
}

impl Survey {
    pub async fn take(catalog: &Catalog) -> Result<Self, ReclaimError> {
        let revision = catalog.revision().await?;
        let [
            volumes,
            checkpoints,
            pins,
            snapshots,
            logs,
            node_logs,
            segments,
            boots,
            founders,
            quotas,
            turns,
        ] = catalog
            .scan([
                VOLUMES.prefix(),
                CHECKPOINTS.prefix(),
                PINS.prefix(),
                SNAPSHOTS.prefix(),
                LOGS.prefix(),
                NODE_LOGS.prefix(),
                SEGMENTS.prefix(),
                BOOTS.prefix(),
                FOUNDERS.prefix(),
                QUOTAS.prefix(),
                TURNS.prefix(),
            ])
            .await?;
        let volumes = BTreeMap::from_iter(VOLUMES.decode_rows(volumes)?);
        let mut garbage = Vec::new();

        let heads =
            volumes.iter().map(|(id, volume)| ((*id, volume.name.head()), volume.base.snapshot));
        let mut named = BTreeMap::from_iter(heads);
        for (key, checkpoint) in CHECKPOINTS.decode_rows(checkpoints)? {
            match volumes.get(&key.0) {
                Some(volume) => {
                    _ = named.insert((key.0, volume.name.at(&key.1)), checkpoint.state.snapshot)
                }
                None => garbage.push(CHECKPOINTS.delete(&key)),
            }
        }

        let origins = volumes.values().filter_map(|volume| volume.origin.as_ref());
        let parents = BTreeSet::from_iter(origins.map(|origin| VolumeId(origin.volume_id)));
        for (id, _) in BOOTS.decode_rows(boots)? {
            if !volumes.contains_key(&id) && !parents.contains(&id) {
                garbage.push(BOOTS.delete(&id));
            }
        }

        let mut families = BTreeSet::new();
        for (id, founder) in FOUNDERS.decode_rows(founders)? {
            if volumes.contains_key(&id) {
                families.insert(founder);
            } else {
                garbage.push(FOUNDERS.delete(&id).and(MEMBERS.delete(&(founder, id))));
            }
        }
        let with_quota = QUOTAS.decode_rows(quotas)?.into_iter().map(|(founder, _)| founder);
        let with_turn = TURNS.decode_rows(turns)?.into_iter().map(|(founder, _)| founder);
        for founder in BTreeSet::from_iter(with_quota.chain(with_turn)) {
            if !volumes.contains_key(&founder) && !families.contains(&founder) {
                garbage.push(QUOTAS.delete(&founder).and(TURNS.delete(&founder)));
            }
        }

        let mut protected = BTreeSet::new();
        let node_logs =
            BTreeSet::from_iter(NODE_LOGS.decode_rows(node_logs)?.into_iter().map(|(_, log)| log));
        for (key @ (log, _), entry) in LOGS.decode_rows(logs)? {
            if node_logs.contains(&log) || volumes.contains_key(&VolumeId(log.0)) {
                protected.insert(entry.segment);
            } else {
                garbage.push(LOGS.delete(&key));
            }
        }

        let mut unheld = BTreeMap::from_iter(SNAPSHOTS.decode_rows(snapshots)?);
        let mut held: Vec<SnapshotId> = named.values().copied().collect();
        held.extend(PINS.decode_rows(pins)?.into_iter().map(|(_, pin)| pin.snapshot));
        let mut snapshots = BTreeMap::new();
        while let Some(id) = held.pop() {
            let live = snapshots.entry(id).or_insert_with(|| {
                let empty = (id == SnapshotId::EMPTY).then_some(SnapshotRecord::Blocks(None));
                let record = unheld.remove(&id).or(empty);
                if let Some(SnapshotRecord::Pending { base, spans }) = &record {
                    held.push(*base);
                    protected.extend(spans.iter().map(|span| span.segment));
                }
                LiveSnapshot { record, holders: 0 }
            });
            live.holders += 1;
        }
        // Newest first, so that no snapshot outlasts its base.
        garbage.extend(unheld.keys().rev().map(|id| SNAPSHOTS.delete(id).and(UNFOLDED.delete(id))));

        let mut unprotected = SEGMENTS.decode_rows(segments)?;
        let stored_bytes = unprotected.iter().filter_map(|(_, record)| record.stored_bytes()).sum();
        unprotected.retain(|(segment, _)| !protected.contains(segment));
        Ok(Self { revision, named, snapshots, unprotected, stored_bytes, garbage })
    }

    pub fn roots(&self) -> Roots {
        let root = |(id, live): (&SnapshotId, &LiveSnapshot)| Some((*id, live.tree()?));
        self.snapshots.iter().filter_map(root).collect()
    }

    /// The snapshots that something holds and the catalog lacks.
    pub fn missing(&self) -> impl Iterator<Item = SnapshotId> {
        self.snapshots.iter().filter(|(_, live)| live.record.is_none()).map(|(id, _)| *id)
    }

    pub fn complete_roots(&self) -> Result<Roots, VolumeError> {
        self.missing()
            .next()
            .map_or_else(|| Ok(self.roots()), |id| Err(VolumeError::MissingSnapshot(id)))
    }

    /// A live snapshot and those under it, down to the first that is folded.
    pub fn chain(&self, top: SnapshotId) -> impl Iterator<Item = (SnapshotId, &LiveSnapshot)> {
        let find = |id: SnapshotId| Some((id, self.snapshots.get(&id)?));
        std::iter::successors(find(top), move |(_, live)| match live.record {
            Some(SnapshotRecord::Pending { base, .. }) => find(base),
            _ => None,
        })
    }
}
