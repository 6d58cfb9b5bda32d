//! Temporary checkpoints, for long readers.

use std::ops::Range;
use std::sync::Arc;

use coppice_device::{BLOCK_BYTES, BlockDevice};
use coppice_log::LogError;
use coppice_tree::Diff;

use super::Volumes;
use crate::snapshot::Snapshot;
use crate::tables::{PINS, PinId};
use crate::{BlockRun, BlockVolume, Reference, VolumeError};

/// A state that stays readable, whatever is written or deleted, until its last clone is dropped.
#[derive(Clone)]
pub struct Pinned {
    device: BlockVolume,
    snapshot: Arc<Snapshot>,
    pin: Arc<Pin>,
}

struct Pin {
    volumes: Volumes,
    id: PinId,
}

impl Drop for Pin {
    fn drop(&mut self) {
        let (catalog, id) = (self.volumes.catalog().clone(), self.id);
        self.volumes.clean_up(move || {
            let catalog = catalog.clone();
            async move { Ok(catalog.commit(PINS.delete(&id)).await.map(drop)?) }
        });
    }
}

impl Volumes {
    pub async fn pin(&self, reference: &Reference) -> Result<Pinned, VolumeError> {
        let pin = Pin { volumes: self.clone(), id: PinId(self.catalog().new_id().await?) };
        let derived = self.derive(reference, |_, state| PINS.put(&pin.id, &state.snapshot)).await?;
        let (_, state) = derived.ok_or(LogError::Fenced)?;
        let snapshot = self.context.snapshots.load(state.snapshot).await?;
        let size_bytes = state.shape.size_bytes();
        let device = BlockVolume::frozen(self.context.clone(), snapshot.clone(), size_bytes);
        Ok(Pinned { device, snapshot, pin: Arc::new(pin) })
    }
}

impl Pinned {
    pub fn device(&self) -> &BlockVolume {
        &self.device
    }

    pub fn changes_to(&self, other: &Self) -> Changes {
        Changes { sides: [self.clone(), other.clone()], diff: None, gathered: None }
    }
}

/// The byte ranges that were written or cleared between two states, in order and none adjacent.
pub struct Changes {
    sides: [Pinned; 2],
    diff: Option<Diff<BlockRun>>,
    gathered: Option<Range<u64>>,
}

impl Changes {
    pub async fn next(&mut self) -> Result<Option<Range<u64>>, VolumeError> {
        let [from, to] = &self.sides;
        let context = &from.pin.volumes.context;
        let diff = match &mut self.diff {
            Some(diff) => diff,
            unstarted => {
                let roots =
                    [context.fold(&from.snapshot).await?, context.fold(&to.snapshot).await?];
                unstarted.insert(Diff::new(roots))
            }
        };
        let blocks = loop {
            match (diff.next(&context.nodes).await?, &mut self.gathered) {
                (Some(next), Some(gathered)) if gathered.end == next.start => {
                    gathered.end = next.end
                }
                (Some(next), None) => self.gathered = Some(next),
                (next, _) => break std::mem::replace(&mut self.gathered, next),
            }
        };
        let size_bytes = from.device.size_bytes().max(to.device.size_bytes());
        Ok(blocks
            .map(|blocks| blocks.start * BLOCK_BYTES..size_bytes.min(blocks.end * BLOCK_BYTES)))
    }
}
