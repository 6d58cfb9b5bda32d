//! What must hold once the faults have stopped.

use std::collections::BTreeSet;
use std::time::Duration;

use coppice_device::{BLOCK_BYTES, BlockDevice};
use coppice_engine::{Reference, VolumeName};
use tokio::time::sleep;

use super::Workload;
use crate::model::{Image, SECTORS_PER_BLOCK, Stamp};
use crate::world::Footprint;

/// Long enough for every retry in the background to have had its turn.
const CONVALESCENCE: Duration = Duration::from_secs(5);
/// A block's tag and its share of the tree, at most.
const BLOCK_OVERHEAD_BYTES: u64 = 128;
/// Waste that is not worth a rewrite, and two relocation tables.
const FILE_OVERHEAD_BYTES: u64 = 4096 + 2048;

impl Workload<'_> {
    fn names(&self) -> Vec<VolumeName> {
        self.model().volumes.keys().cloned().collect()
    }

    /// Every volume takes writes again, and upkeep works, with no restart.
    pub async fn audit_service(&self) {
        sleep(CONVALESCENCE).await;
        for name in self.names() {
            if self.reconcile(&name).await.is_none() {
                continue;
            }
            let Some(device) = self.connect(&name).await else { continue };
            let mut has_worked = false;
            for _ in 0..20 {
                let written = self.change(&name, &device, self.some_writes(&device)).await;
                has_worked = written.and(self.flush(&name, &device).await).is_some();
                if has_worked {
                    break;
                }
            }
            assert!(has_worked || self.weather.harm().is_damaged, "{name} takes no more writes");
        }
        let report = self.persist("fsck", async || self.engine.fsck().await).await;
        let is_clean = report.as_ref().is_some_and(|report| report.problems.is_empty());
        assert!(is_clean || self.weather.harm().is_damaged, "fsck finds {report:?}");
    }

    /// Everything reads as the model says, and `fsck` names exactly what does not read.
    pub async fn audit_contents(&self) {
        let listed =
            self.engine.list().await.map(|listed| listed.into_iter().map(|found| found.reference));
        let listed = BTreeSet::from_iter(self.judge("list", listed).into_iter().flatten());
        let checkpoints = Vec::from_iter(self.model().checkpoints().map(|(found, _)| found));
        let known = self.names().iter().map(VolumeName::head).chain(checkpoints).collect();
        assert_eq!(listed, known, "the engine lists other things than the model has");

        let Some(report) = self.judge("fsck", self.engine.fsck().await) else {
            panic!("damage keeps fsck from reporting it");
        };
        assert!(report.problems.is_empty() || self.weather.harm().is_damaged, "{report:?}");
        let blamed: BTreeSet<_> = report.problems.iter().flat_map(|found| &found.holders).collect();
        for reference in &listed {
            let shown = self.contents(reference).await;
            let usage = self.judge("usage", self.engine.usage(reference).await);
            match (shown, usage) {
                (None, _) => {
                    assert!(blamed.contains(reference), "fsck misses {reference}: {report:?}")
                }
                (Some(shown), Some(usage)) => {
                    assert!(!blamed.contains(reference), "{reference} is sound: {report:?}");
                    assert_eq!(usage.data_bytes, data_blocks(&shown) * BLOCK_BYTES, "{reference}");
                }
                // Damage that later writes hide from reads may still keep those from being folded.
                (Some(_), None) => {}
            }
        }
    }

    async fn contents(&self, reference: &Reference) -> Option<Vec<Stamp>> {
        let name = &reference.volume;
        if reference.label.is_none() {
            let device = self.connect(name).await?;
            let image =
                Image { window: self.tick()..self.tick(), ..self.volume(name).head.clone() };
            return self.read_whole(reference, &device, &image).await;
        }
        let image = self.model().checkpoint(reference)?.clone();
        let outcome = self.engine.attach(reference, &reference.to_string(), true).await;
        let (_, device) = self.judge("attach", outcome)?;
        assert!(device.is_read_only());
        self.read_whole(reference, &device, &image).await
    }

    /// R7: what is stored is near what is alive.
    pub async fn audit_space(&self, footprint: impl Fn() -> Footprint) {
        let report = self.judge("gc", self.engine.gc().await);
        let Some(report) = report.filter(|_| !self.weather.harm().is_damaged) else { return };
        let mut data_bytes = 0;
        for found in self.judge("list", self.engine.list().await).into_iter().flatten() {
            let usage = self.judge("usage", self.engine.usage(&found.reference).await);
            data_bytes += usage.map_or(0, |usage| usage.data_bytes);
        }
        let live_bytes_max = data_bytes / BLOCK_BYTES * (BLOCK_BYTES + BLOCK_OVERHEAD_BYTES);
        assert!(report.live_bytes <= live_bytes_max, "{report:?} for {data_bytes} bytes of data");
        let Footprint { files, bytes } = footprint();
        let bytes_max = report.live_bytes * 6 / 5 + files * FILE_OVERHEAD_BYTES;
        assert!(bytes <= bytes_max, "{files} files take {bytes} bytes after {report:?}");
    }

    pub async fn delete_everything(&self) {
        for name in self.names() {
            assert!(self.delete_volume(&name).await.is_some(), "{name} cannot be deleted");
        }
        sleep(CONVALESCENCE).await;
        let report = self.engine.gc().await;
        let is_empty = report.as_ref().is_ok_and(|left| left.stored_bytes + left.live_bytes == 0);
        assert!(is_empty, "with everything deleted, gc gives {report:?}");
    }
}

fn data_blocks(stamps: &[Stamp]) -> u64 {
    let blocks = stamps.chunks(SECTORS_PER_BLOCK as usize);
    blocks.filter(|block| block.iter().any(|stamp| *stamp != 0)).count() as u64
}
