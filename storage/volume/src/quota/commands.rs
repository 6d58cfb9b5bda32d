//! Setting and showing quotas.

use std::sync::Arc;

use super::family::{branches_among, store};
use super::tables::{QUOTA_CHANGES, QUOTAS};
use super::{Account, Quota};
use crate::tables::VolumeId;
use crate::{VolumeError, VolumeName, Volumes};

#[derive(Clone)]
pub struct Quotas(Volumes);

/// A family's quota, and what counts against it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Standing {
    pub quota: Quota,
    /// Counted only under a limit.
    pub space_bytes: Option<u64>,
    pub branches: u64,
    pub checkpoints: u64,
}

impl Volumes {
    pub fn quotas(&self) -> Quotas {
        Quotas(self.clone())
    }
}

impl Quotas {
    /// By the id of the family's founder.
    pub async fn account(&self, founder: u64) -> Result<Arc<Account>, VolumeError> {
        let context = self.0.context();
        Ok(context.accounts.of_family(context.catalog(), VolumeId(founder)).await?)
    }

    pub async fn account_of(&self, name: &VolumeName) -> Result<Arc<Account>, VolumeError> {
        let context = self.0.context();
        Ok(context.accounts.of_volume(context.catalog(), self.0.resolve(name).await?).await?)
    }

    /// The quota of the volume's family, as the catalog has it now.
    pub async fn quota(&self, name: &VolumeName) -> Result<Quota, VolumeError> {
        Ok(self.fresh_account(name).await?.quota())
    }

    async fn fresh_account(&self, name: &VolumeName) -> Result<Arc<Account>, VolumeError> {
        let (context, account) = (self.0.context(), self.account_of(name).await?);
        context.accounts.reload(context.catalog(), &account).await?;
        Ok(account)
    }

    pub async fn standing(&self, name: &VolumeName) -> Result<Standing, VolumeError> {
        let (context, account) = (self.0.context(), self.fresh_account(name).await?);
        let (founder, quota) = (VolumeId(account.founder()), account.quota());
        let members = context.members(founder).await?;
        Ok(Standing {
            quota,
            space_bytes: match quota.space_bytes {
                Some(_) => Some(context.count_space(&account).await?),
                None => None,
            },
            branches: branches_among(&members, founder),
            checkpoints: context.checkpoints_of(&members).await?.len() as u64,
        })
    }

    /// Changes the quota of the volume's family. It holds here at once, and on other hosts soon.
    pub async fn set_quota(
        &self,
        name: &VolumeName,
        change: impl Fn(&mut Quota),
    ) -> Result<(), VolumeError> {
        let (context, account) = (self.0.context(), self.account_of(name).await?);
        let (catalog, founder) = (context.catalog(), VolumeId(account.founder()));
        loop {
            let old = catalog.get(&QUOTAS, &founder).await?;
            let mut new = old.unwrap_or_default();
            change(&mut new);
            new.check()?;
            let unchanged =
                old.map_or(QUOTAS.require_absent(&founder), |old| QUOTAS.require(&founder, &old));
            let mark =
                QUOTA_CHANGES.put(&(), &u64::from_le_bytes(context.runtime().random_bytes()));
            if catalog.commit(unchanged.and(store(founder, new)).and(mark)).await? {
                return Ok(context.accounts.reload(catalog, &account).await?);
            }
        }
    }
}
