use std::sync::{Arc, Weak};

use coppice_log::{LOGS, Log, LogError, recover};
use parking_lot::RwLock;
use tokio::sync::{Mutex, Notify};

use super::{Control, Head, Live};
use crate::VolumeError;
use crate::backlog::Tail;
use crate::context::Context;
use crate::tables::{EPOCHS, Epoch, SnapshotId, SnapshotRecord, VOLUMES, VolumeId, VolumeRecord};

/// Where a volume's one head is found. Locked for the whole of each command on the volume.
pub(crate) struct Slot {
    pub id: VolumeId,
    pub head: Arc<Mutex<Weak<Head>>>,
}

impl Head {
    /// Opens a volume that has no working head, recovering its log if it was left open.
    ///
    /// `None` if the volume is gone.
    pub async fn open(
        context: &Arc<Context>,
        slot: Arc<Slot>,
    ) -> Result<Option<Arc<Self>>, VolumeError> {
        let (catalog, id) = (context.catalog(), slot.id);
        let Some(mut epoch) = catalog.get(&EPOCHS, &id).await? else { return Ok(None) };
        let left_open = !catalog.list_under(&LOGS, &id.log()).await?.is_empty();
        if left_open {
            if !catalog.commit(EPOCHS.replace(&id, &epoch, &epoch.next())).await? {
                return Err(LogError::Fenced.into());
            }
            epoch = epoch.next();
        }
        let Some(mut record) = catalog.get(&VOLUMES, &id).await? else { return Ok(None) };
        if left_open {
            record = recover_log(context, id, epoch, record).await?;
        }

        let base = context.snapshots.load(record.base.snapshot).await?;
        context.fold_later(base.clone());
        let (fence, start) = (EPOCHS.require(&id, &epoch), record.log_start);
        let live = Live { base, tail: Tail::new(&context.backlog), positions: start..start };
        let head = Self {
            context: context.clone(),
            id,
            epoch,
            _slot: slot,
            log: Log::new(context.segments.clone(), id.log(), fence, start),
            live: RwLock::new(live),
            size_bytes: record.base.shape.size_bytes().into(),
            control: Mutex::new(Control::new(record)),
            tail_bytes_due: 0.into(),
            tail_is_due: Notify::new(),
            tended: false.into(),
            retired: false.into(),
        };
        head.set_tail_bytes_due();
        Ok(Some(Arc::new(head)))
    }
}

/// Seals what the last writer left, and makes a snapshot of it.
async fn recover_log(
    context: &Context,
    id: VolumeId,
    epoch: Epoch,
    old: VolumeRecord,
) -> Result<VolumeRecord, VolumeError> {
    let mut record = old.clone();
    let mut publish = EPOCHS.require(&id, &epoch);
    let mut recovered = match recover(&context.segments, id.log(), old.log_start).await {
        // By the next attempt the cache may have dropped all that shows what the device lacks.
        Err(error @ LogError::SyncFailed(_)) => {
            record.continuity += 1;
            context.catalog().commit(publish.and(VOLUMES.replace(&id, &old, &record))).await?;
            return Err(error.into());
        }
        recovered => recovered?,
    };
    record.log_start = recovered.end;
    record.continuity += u64::from(recovered.writes_may_be_lost);
    if !recovered.spans.is_empty() {
        record.base.snapshot = SnapshotId(context.catalog().new_id().await?);
        let spans = std::mem::take(&mut recovered.spans);
        let snapshot = SnapshotRecord::Pending { base: old.base.snapshot, spans };
        publish = publish.and(snapshot.publish_pending(record.base.snapshot));
    }
    recovered.commit(&context.segments, publish.and(VOLUMES.replace(&id, &old, &record))).await?;
    Ok(record)
}
