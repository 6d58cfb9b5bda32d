//! Who belongs to a family, and what it may add.

use coppice_catalog::Transaction;
use coppice_log::LogError;
use futures::future::try_join_all;
use tokio::sync::OwnedMutexGuard;

use super::tables::{FOUNDERS, MEMBERS, QUOTAS, TURNS};
use super::{BRANCHES_DEFAULT, CHECKPOINTS_DEFAULT, Quota, QuotaError};
use crate::VolumeError;
use crate::context::Context;
use crate::tables::{CHECKPOINTS, SnapshotId, VOLUMES, VolumeId};

#[derive(Clone, Copy)]
pub(crate) enum Addition {
    Branch(VolumeId),
    Checkpoint,
}

/// Leave for a token to add one thing to its family. The default is an admin's, who needs none.
#[derive(Default)]
pub(crate) struct Leave {
    /// Goes with the addition. It fails if another host has made one since the count.
    pub transaction: Transaction,
    turn: Option<(VolumeId, Option<u64>, OwnedMutexGuard<()>)>,
}

type Members = [(VolumeId, SnapshotId)];

pub(super) fn branches_among(members: &Members, founder: VolumeId) -> u64 {
    members.iter().filter(|(id, _)| *id != founder).count() as u64
}

impl Context {
    /// The family's volumes, each with its last published snapshot.
    pub(super) async fn members(
        &self,
        founder: VolumeId,
    ) -> Result<Vec<(VolumeId, SnapshotId)>, VolumeError> {
        let branches = self.catalog().list_under(&MEMBERS, &founder).await?;
        let ids = Vec::from_iter(branches.into_iter().map(|(id, ())| id).chain([founder]));
        let records = Vec::from_iter(ids.iter().map(|id| self.catalog().get(&VOLUMES, id)));
        let records = try_join_all(records).await?.into_iter().zip(ids);
        Ok(records.filter_map(|(record, id)| Some((id, record?.base.snapshot))).collect())
    }

    pub(super) async fn checkpoints_of(
        &self,
        members: &Members,
    ) -> Result<Vec<SnapshotId>, VolumeError> {
        let lists = members.iter().map(|(id, _)| self.catalog().list_under(&CHECKPOINTS, id));
        let all = try_join_all(Vec::from_iter(lists)).await?.into_iter().flatten();
        Ok(all.map(|(_, checkpoint)| checkpoint.state.snapshot).collect())
    }

    /// `asker` is the volume of the token that asks, if one does.
    pub(crate) async fn leave_to_add(
        &self,
        asker: Option<VolumeId>,
        addition: Addition,
    ) -> Result<Leave, VolumeError> {
        let Some(asker) = asker else { return Ok(Leave::default()) };
        let account = self.accounts.of_volume(self.catalog(), asker).await?;
        let (founder, held) =
            (VolumeId(account.founder()), account.turn.clone().lock_owned().await);
        let turn = self.catalog().get(&TURNS, &founder).await?;
        let (members, quota) = (self.members(founder).await?, account.quota());
        let unchanged =
            turn.map_or(TURNS.require_absent(&founder), |it| TURNS.require(&founder, &it));
        let mut transaction = unchanged.and(TURNS.put(&founder, &turn.map_or(0, |it| it + 1)));
        match addition {
            Addition::Branch(id) => {
                let limit = quota.branches.unwrap_or(BRANCHES_DEFAULT);
                if branches_among(&members, founder) >= limit {
                    return Err(QuotaError::Branches(limit).into());
                }
                let join = FOUNDERS.put(&id, &founder).and(MEMBERS.put(&(founder, id), &()));
                transaction = transaction.and(join);
            }
            Addition::Checkpoint => {
                let limit = quota.checkpoints.unwrap_or(CHECKPOINTS_DEFAULT);
                if self.checkpoints_of(&members).await?.len() as u64 >= limit {
                    return Err(QuotaError::Checkpoints(limit).into());
                }
            }
        }
        Ok(Leave { transaction, turn: Some((founder, turn, held)) })
    }

    /// After an addition has failed: fails as fenced if another host's came between.
    pub(crate) async fn check_leave(&self, leave: &Leave) -> Result<(), VolumeError> {
        match &leave.turn {
            Some((founder, turn, _)) if self.catalog().get(&TURNS, founder).await? != *turn => {
                Err(LogError::Fenced.into())
            }
            _ => Ok(()),
        }
    }
}

/// The default quota has no row.
pub(crate) fn store(founder: VolumeId, quota: Quota) -> Transaction {
    if quota == Quota::default() { QUOTAS.delete(&founder) } else { QUOTAS.put(&founder, &quota) }
}

/// Holds if the volume certainly has the default quota.
pub(crate) fn is_unlimited(id: VolumeId) -> Transaction {
    QUOTAS.require_absent(&id).and(FOUNDERS.require_absent(&id))
}
