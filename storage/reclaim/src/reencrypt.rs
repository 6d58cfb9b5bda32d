//! Rewriting what a former master key can still read.

use coppice_log::SEGMENTS;

use crate::clean::Effort;
use crate::{ReclaimError, Reclaimer};

/// A round may lose its races, or do no more than seal what the next can rewrite.
const FRUITLESS_ROUNDS_MAX: u32 = 3;

impl Reclaimer {
    /// Goes on until no segment is left under a former key, or none of those left can be rewritten.
    pub async fn reencrypt(&self) -> Result<(), ReclaimError> {
        let segments = self.volumes.segments();
        let current = segments.keys().latest().await?.id();
        self.volumes.settle_all().await?;
        let (mut fewest, mut fruitless_rounds) = (usize::MAX, 0);
        loop {
            let round = self.round(Effort::Reencrypt { current }).await?;
            let records = segments.catalog().list(&SEGMENTS).await?;
            let left = records.iter().filter(|(_, record)| record.master_key != current).count();
            fruitless_rounds = if left < fewest { 0 } else { fruitless_rounds + 1 };
            fewest = fewest.min(left);
            if left == 0 || fruitless_rounds == FRUITLESS_ROUNDS_MAX {
                let silent_nodes = segments.remove_strays().await?;
                if !silent_nodes.is_empty() && segments.keys().rotation().is_some() {
                    return Err(ReclaimError::SilentNodes(silent_nodes));
                }
                return round.failure.map_or(Ok(()), Err);
            }
        }
    }
}
