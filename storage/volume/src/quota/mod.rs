//! Limits on what a tenant may take.
//!
//! A *family* is a volume that an admin made, its *founder*, and all that tokens have branched from
//! it. It has one quota, so that nothing is gained by branching. Each host keeps an [`Account`] for
//! the families that it serves.

mod account;
mod accounts;
mod commands;
mod family;
mod rate;
mod space;
pub mod tables;

pub use account::{Account, Connection};
pub(crate) use accounts::Accounts;
pub use commands::{Quotas, Standing};
pub(crate) use family::{Addition, is_unlimited, store};
use serde::{Deserialize, Serialize};

pub const BRANCHES_DEFAULT: u64 = 256;
pub const CHECKPOINTS_DEFAULT: u64 = 4096;
pub const CONNECTIONS_DEFAULT: u64 = 256;
/// Below it, a few large requests would keep others waiting until their clients gave up.
const BYTES_PER_SECOND_MIN: u64 = 1 << 20;

/// `None` is no limit on space and rates, and the default for the counts, which bind only tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quota {
    pub space_bytes: Option<u64>,
    pub branches: Option<u64>,
    pub checkpoints: Option<u64>,
    pub connections: Option<u64>,
    pub ops_per_second: Option<u64>,
    pub bytes_per_second: Option<u64>,
}

impl Quota {
    fn has_rate(&self) -> bool {
        self.ops_per_second.or(self.bytes_per_second).is_some()
    }

    fn check(&self) -> Result<(), QuotaError> {
        let is_too_slow = self.ops_per_second == Some(0)
            || self.bytes_per_second.is_some_and(|rate| rate < BYTES_PER_SECOND_MIN);
        if is_too_slow { Err(QuotaError::RateTooLow) } else { Ok(()) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum QuotaError {
    #[error(
        "the volume has reached its limit of {0} bytes: delete data, checkpoints or branches, or \
         have an admin raise it with `coppice limit --space`"
    )]
    Space(u64),
    #[error(
        "the limit of {0} branches is reached: delete one, or have an admin raise it with \
         `coppice limit --branches`"
    )]
    Branches(u64),
    #[error(
        "the limit of {0} checkpoints is reached: delete one, or have an admin raise it with \
         `coppice limit --checkpoints`"
    )]
    Checkpoints(u64),
    #[error(
        "the limit of {0} connections is reached: close one, or have an admin raise it with \
         `coppice limit --connections`"
    )]
    Connections(u64),
    #[error(
        "the limit of {0} requests a second is reached: try again in a second, or have an admin \
         raise it with `coppice limit --ops`"
    )]
    Requests(u64),
    #[error("a rate must allow at least 1 operation and 1 MiB a second: give a higher one")]
    RateTooLow,
}
