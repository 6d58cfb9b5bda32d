//! Checkpoint, branch and restore. Each is one transaction, whatever the volume holds.

use coppice_catalog::Transaction;
use coppice_log::{LogError, ZoneSet};

use super::{Description, Volumes, describe};
use crate::quota::{self, Addition, Quota};
use crate::tables::{CHECKPOINTS, CLAIMS, CheckpointRecord, VOLUMES, VolumeId, VolumeRecord};
use crate::{Label, Origin, Reference, VolumeError, VolumeName};

impl Volumes {
    pub async fn checkpoint(
        &self,
        name: &VolumeName,
        label: &Label,
    ) -> Result<Description, VolumeError> {
        if label.marks_image() {
            return Err(VolumeError::ReservedLabel(label.clone()));
        }
        self.refuse_after_loss(&name.head()).await?;
        let leave = self.context.leave_to_add(self.confinement, Addition::Checkpoint).await?;
        let created_unix_ms = self.context.runtime().unix_millis();
        let record = |state| CheckpointRecord { state, created_unix_ms };
        let insert = |id, state, _: &ZoneSet| {
            CHECKPOINTS
                .insert(&(id, label.clone()), &record(state))
                .and(self.add_hold(id))
                .and(leave.transaction.clone())
        };
        let derived = self.derive(&name.head(), insert).await?;
        if derived.is_none() {
            self.context.check_leave(&leave).await?;
        }
        let (id, state, _) = derived.ok_or_else(|| VolumeError::Exists(name.at(label)))?;
        Ok(describe::of_checkpoint(id, name.at(label), &record(state)))
    }

    pub async fn branch(
        &self,
        source: &Reference,
        name: &VolumeName,
    ) -> Result<Description, VolumeError> {
        self.refuse_after_loss(source).await?;
        let new = self.new_volume(name).await?;
        let record = |parent: VolumeId, state, zones: &ZoneSet| {
            let origin = Origin { volume_id: parent.0, reference: source.clone() };
            VolumeRecord { zones: zones.clone(), ..new.record(state, Some(origin)) }
        };
        let leave = self.context.leave_to_add(self.confinement, Addition::Branch(new.id)).await?;
        let attempt = async |terms: &(dyn Fn(VolumeId) -> Transaction + Sync)| {
            self.derive(source, |parent, state, zones| {
                new.insert(&record(parent, state, zones)).and(terms(parent))
            })
            .await
        };
        // A token's branch joins its family. An admin's starts one with a copy of the quota, which is
        // looked up only if there is one.
        let mut derived = match self.confinement {
            Some(_) => attempt(&|_| leave.transaction.clone()).await?,
            None => attempt(&quota::is_unlimited).await?,
        };
        if derived.is_none() && self.confinement.is_none() {
            let quota: Quota = self.quotas().quota(&source.volume).await?;
            derived = attempt(&|_| quota::store(new.id, quota)).await?;
        }
        if derived.is_none() {
            self.context.check_leave(&leave).await?;
        }
        let (parent, state, zones) = derived.ok_or_else(|| new.name_taken())?;
        Ok(describe::of_volume(new.id, record(parent, state, &zones)))
    }

    /// Returns the checkpoint that keeps the state which the volume leaves. Fails as fenced unless
    /// `proviso` holds at the commit.
    pub async fn restore(
        &self,
        name: &VolumeName,
        label: &Label,
        proviso: Transaction,
    ) -> Result<Description, VolumeError> {
        let leave = self.context.leave_to_add(self.confinement, Addition::Checkpoint).await?;
        let (_locked, head) = self.lock_head(name).await?;
        let id = head.id;
        let (target, target_exists) = self.find_checkpoint(id, name, label).await?;
        let displace =
            self.displace_attachments(id, |attached| attached.reference.label.is_none()).await?;
        head.freeze(true).await?;
        let old = head.record().await?;
        head.retire().await?;

        let mut restores = old.restores + 1;
        let kept_key = |restores| (id, Label::before_restore(restores));
        while self.catalog().get(&CHECKPOINTS, &kept_key(restores)).await?.is_some() {
            restores += 1;
        }
        let created_unix_ms = self.context.runtime().unix_millis();
        let kept = CheckpointRecord { state: old.base, created_unix_ms };
        let record = VolumeRecord { base: target.state, restores, ..old.clone() };
        let restore = target_exists
            .and(proviso)
            .and(displace)
            .and(leave.transaction.clone())
            .and(self.add_hold(id))
            .and(CHECKPOINTS.insert(&kept_key(restores), &kept))
            .and(VOLUMES.replace(&id, &old, &record))
            .and(CLAIMS.replace(&id, &head.claim, &head.claim.passed_to(None)));
        if !self.catalog().commit(restore).await? {
            return Err(LogError::Fenced.into());
        }
        Ok(describe::of_checkpoint(id, name.at(&Label::before_restore(restores)), &kept))
    }
}
