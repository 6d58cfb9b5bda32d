//! Files that show a version under Object Lock.

use coppice_volume::keyed::Source;
use serde::{Deserialize, Serialize};

use crate::layout::{home_key, load};
use crate::{Inode, Stop, Time};

/// Keeps a file's contents and names as they are, in one volume and not in its branches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Guard {
    pub volume_id: u64,
    pub until: Time,
}

pub(crate) async fn require_unguarded<S: Source>(
    source: &S,
    file: &Inode,
    now: Time,
) -> Result<(), Stop<S::Error>> {
    if let Some(guard) = file.guard.filter(|guard| guard.until > now) {
        ensure!(load(source, home_key()).await? != Some(guard.volume_id), NotPermitted);
    }
    Ok(())
}
