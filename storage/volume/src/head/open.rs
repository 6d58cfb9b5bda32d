use std::sync::{Arc, Weak};

use coppice_catalog::Transaction;
use coppice_log::recovery::recover;
use coppice_log::{LOGS, Log, LogError};
use parking_lot::RwLock;
use tokio::sync::{Mutex, Notify};

use super::{Control, Head, Live};
use crate::VolumeError;
use crate::backlog::Tail;
use crate::context::Context;
use crate::tables::{CLAIMS, SnapshotId, SnapshotRecord, VOLUMES, VolumeId, VolumeRecord};

/// Where a volume's one head is found. Locked for the whole of each command on the volume.
pub(crate) struct Slot {
    pub id: VolumeId,
    pub head: Arc<Mutex<Weak<Head>>>,
    /// A failed sync of an earlier head, until a new writer attaches.
    pub loss: parking_lot::Mutex<Option<LogError>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// One command, whose transactions fail if anyone claims the volume meanwhile.
    Command,
    /// Serving reads and writes, for which this host must own the volume.
    Serve,
}

impl Head {
    /// Opens a volume that has no working head here, taking it from an owner that is gone and
    /// recovering its log if need be. `None` if the volume does not exist.
    pub async fn open(
        context: &Arc<Context>,
        slot: Arc<Slot>,
        purpose: Purpose,
    ) -> Result<Option<Arc<Self>>, VolumeError> {
        let (catalog, id, me) = (context.catalog(), slot.id, context.hosts.me());
        let Some(found) = context.available_claim(id).await? else { return Ok(None) };
        let mut claim = found;
        if found.owner.is_some() || purpose == Purpose::Serve {
            claim = found.passed_to(Some(me));
            commit(context, CLAIMS.replace(&id, &found, &claim)).await?;
        }
        let Some(mut record) = catalog.get(&VOLUMES, &id).await? else { return Ok(None) };
        // Only an owner has a log, and from here on the last one can list no more segments in it.
        if found.owner.is_some() {
            let mut finish = CLAIMS.require(&id, &claim);
            let fence = finish.clone();
            if purpose == Purpose::Command {
                claim = claim.passed_to(None);
                finish = finish.and(CLAIMS.put(&id, &claim));
            }
            if !catalog.list_under(&LOGS, &id.log()).await?.is_empty() {
                record = recover_log(context, id, record, fence, finish).await?;
            } else if purpose == Purpose::Command {
                commit(context, finish).await?;
            }
        }

        let base = match context.snapshots.load(record.base.snapshot).await {
            // Without a claim the state may have been replaced and reclaimed since it was read.
            Err(_) if catalog.get(&CLAIMS, &id).await? != Some(claim) => {
                Err(LogError::Fenced.into())
            }
            loaded => loaded,
        }?;
        context.fold_later(base.clone());
        let (fence, start) = (CLAIMS.require(&id, &claim), record.log_start);
        let live = Live { base, tail: Tail::new(&context.backlog), positions: start..start };
        let head = Self {
            context: context.clone(),
            id,
            claim,
            _slot: slot,
            log: Log::new(context.segments.clone(), id.log(), record.zones.clone(), fence, start),
            live: RwLock::new(live),
            size_bytes: record.base.shape.size_bytes().into(),
            control: Mutex::new(Control::new(record)),
            tail_bytes_due: 0.into(),
            tail_is_due: Notify::new(),
            tended: false.into(),
            retired: false.into(),
            may_be_sealed: true.into(),
        };
        head.set_tail_bytes_due();
        Ok(Some(Arc::new(head)))
    }
}

async fn commit(context: &Context, transaction: Transaction) -> Result<(), LogError> {
    if context.catalog().commit(transaction).await? { Ok(()) } else { Err(LogError::Fenced) }
}

/// Seals what the last writer left and makes a snapshot of it, in one transaction with `finish`.
async fn recover_log(
    context: &Context,
    id: VolumeId,
    old: VolumeRecord,
    fence: Transaction,
    mut finish: Transaction,
) -> Result<VolumeRecord, VolumeError> {
    let mut record = old.clone();
    let mut recovered = match recover(&context.segments, id.log(), old.log_start).await {
        // By the next attempt the cache may have dropped all that shows what the device lacks.
        Err(error @ LogError::SyncFailed(_)) => {
            record.continuity += 1;
            commit(context, fence.and(VOLUMES.replace(&id, &old, &record))).await?;
            return Err(error.into());
        }
        // Whoever has taken the volume meanwhile may have moved or removed what was being read.
        Err(error) => return Err(commit(context, fence).await.err().unwrap_or(error).into()),
        Ok(recovered) => recovered,
    };
    record.log_start = recovered.end;
    record.continuity += u64::from(recovered.writes_may_be_lost);
    if !recovered.spans.is_empty() {
        record.base.snapshot = SnapshotId(context.catalog().new_id().await?);
        let spans = std::mem::take(&mut recovered.spans);
        let snapshot = SnapshotRecord::Pending { base: old.base.snapshot, spans };
        finish = finish.and(snapshot.publish_pending(record.base.snapshot));
    }
    recovered.commit(&context.segments, finish.and(VOLUMES.replace(&id, &old, &record))).await?;
    Ok(record)
}
