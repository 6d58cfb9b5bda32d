use std::sync::Arc;

use coppice_tree::Lookup;

use crate::VolumeError;
use crate::context::Context;
use crate::forest::Planted;
use crate::head::Head;
use crate::snapshot::{Snapshot, Stack};
use crate::tables::SnapshotId;

/// What an open volume or checkpoint reads from.
#[derive(Clone)]
pub(crate) enum Backing {
    Head { head: Arc<Head>, read_only: bool },
    Frozen { snapshot: Arc<Snapshot>, size_bytes: u64 },
}

impl Backing {
    pub fn head(&self) -> Option<&Arc<Head>> {
        if let Self::Head { head, .. } = self { Some(head) } else { None }
    }

    pub fn writable_head(&self) -> Option<&Arc<Head>> {
        if let Self::Head { head, read_only: false } = self { Some(head) } else { None }
    }

    pub fn failure(&self) -> Option<VolumeError> {
        self.head()?.check().err().map(Into::into)
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        match self {
            Self::Head { head, .. } => head.base(),
            Self::Frozen { snapshot, .. } => snapshot.clone(),
        }
    }

    /// Consults every delta, and returns the stack whose tree is left to consult.
    pub fn consult<E: Planted>(&self, lookup: &mut Lookup<E>) -> Result<Stack, VolumeError> {
        let stack = match self {
            Self::Head { head, .. } => head.consult(lookup)?,
            Self::Frozen { snapshot, .. } => snapshot.stack(),
        };
        stack.consult(lookup);
        Ok(stack)
    }

    /// Whether a read that failed over `floor` may merely have lost to an overwrite, its fold and
    /// the cleaner.
    pub async fn has_left(
        &self,
        context: &Context,
        floor: SnapshotId,
    ) -> Result<bool, VolumeError> {
        if let Some(head) = self.head() {
            // Nothing keeps the data of a head that has stopped, so its loss is no damage.
            head.check()?;
            head.verify_claim().await?;
        }
        Ok(context.snapshots.refresh(&self.snapshot()).await?.floor != floor)
    }
}
