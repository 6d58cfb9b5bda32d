use coppice_log::Extent;
pub use coppice_types::Usage;
use coppice_volume::{Below, Reference, Tree, VolumeError};

use crate::counts::Counts;
use crate::{ReclaimError, Reclaimer};

const EXTENTS_IN_MEMORY_MAX: usize = 1 << 20;

impl Reclaimer {
    /// As of the last fold. Its cost follows the bytes that are not shared.
    pub async fn usage(&self, reference: &Reference) -> Result<Usage, ReclaimError> {
        let key = (self.volumes.resolve(&reference.volume).await?, reference.clone());
        let census = self.census().await?;
        let top = census.survey.named.get(&key).ok_or(VolumeError::NotFound(key.1.clone()))?;
        let chain: Vec<_> = census.survey.chain(*top).map(|(_, live)| live).collect();
        let Some(root) = &chain.last().and_then(|live| live.tree()) else {
            return Ok(Usage::default());
        };
        let is_shared = chain.iter().any(|live| live.holders > 1);
        let own_bytes = if is_shared { 0 } else { self.own_bytes(&census.counts, root).await? };
        Ok(Usage {
            data_bytes: root.data_bytes(),
            own_bytes,
            shared_bytes: root.data_bytes() - own_bytes,
        })
    }

    async fn own_bytes(&self, counts: &Counts, root: &Tree) -> Result<u64, ReclaimError> {
        let (mut own_bytes, mut extents) = (0, Vec::new());
        let mut level = vec![root.clone()];
        while !level.is_empty() {
            level.sort_by_key(|subtree| subtree.node());
            let mut below = Vec::new();
            for together in level.chunk_by(|a, b| a.node().segment == b.node().segment) {
                let ranges = counts.ranges(together[0].node().segment).await?;
                for subtree in
                    together.iter().filter(|subtree| ranges.at(subtree.node().offset) == 1)
                {
                    match self.volumes.forest().below(subtree).await? {
                        Below::Trees(children) => below.extend(children),
                        Below::Extents(held) => extents.extend(held),
                    }
                    if extents.len() >= EXTENTS_IN_MEMORY_MAX {
                        own_bytes += sole_bytes(counts, std::mem::take(&mut extents)).await?;
                    }
                }
            }
            level = below;
        }
        Ok(own_bytes + sole_bytes(counts, extents).await?)
    }
}

/// The plaintext of `extents` that has one reference.
async fn sole_bytes(counts: &Counts, mut extents: Vec<Extent>) -> Result<u64, ReclaimError> {
    extents.sort_unstable_by_key(|extent| extent.segment);
    let mut bytes = 0;
    for together in extents.chunk_by(|a, b| a.segment == b.segment) {
        let segment = together[0].segment;
        if counts.summaries.get(&segment).is_some_and(|summary| summary.shared_bytes == 0) {
            bytes += together.iter().map(|extent| u64::from(extent.length)).sum::<u64>();
            continue;
        }
        let ranges = counts.ranges(segment).await?;
        for extent in together {
            let stored = extent.stored();
            bytes += ranges.sole_bytes(&stored) * u64::from(extent.length) / stored.len() as u64;
        }
    }
    Ok(bytes)
}
