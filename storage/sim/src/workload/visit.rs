//! Long readers, and the operator's upkeep.

use std::time::Duration;

use coppice_device::{BLOCK_BYTES, BlockDevice};
use coppice_engine::{BlockVolume, Error, Pinned, Reference, VolumeName};
use tokio::time::sleep;

use super::Workload;
use super::io::{all_sectors, is_alive, read};
use crate::model::{Image, SECTORS_PER_BLOCK, Stamp};

impl Workload<'_> {
    /// Reads all of a device and holds it against `image`. `None` if it meets damage, in which case
    /// every block that can be read is still checked.
    pub(super) async fn read_whole(
        &self,
        reference: &Reference,
        device: &BlockVolume,
        image: &Image,
    ) -> Option<Vec<Stamp>> {
        image.check_size(device.size_bytes());
        let check = |first_sector, shown: &[Stamp]| {
            if let Err(why) = image.history.explains(image.window.clone(), first_sector, shown) {
                panic!("{reference} is wrong: {why}");
            }
        };
        let sectors = all_sectors(device);
        if let Some(shown) = self.persist("read", async || read(device, &sectors).await).await {
            check(0, &shown);
            return Some(shown);
        }
        for first in sectors.clone().step_by(SECTORS_PER_BLOCK as usize) {
            let block = first..sectors.end.min(first + SECTORS_PER_BLOCK);
            if let Some(shown) = self.judge("read", read(device, &block).await) {
                check(first, &shown);
            }
        }
        None
    }

    /// A pinned state outlasts whatever happens while its reader dawdles.
    async fn read_slowly(
        &self,
        reference: &Reference,
        pinned: &Pinned,
        image: &Image,
    ) -> Option<Vec<Stamp>> {
        sleep(Duration::from_millis(self.dice.one_of([0, 300, 2000]))).await;
        self.read_whole(reference, pinned.device(), image).await
    }

    pub(super) async fn visit_head(&self, name: &VolumeName, device: &BlockVolume) {
        let (began, reference) = (self.tick(), name.head());
        let Some(outcome) = self.impatiently(self.engine.pin(&reference)).await else { return };
        let Some(pinned) = self.judge("pin", outcome) else { return };
        let (window, has_survived) = (began..self.tick(), is_alive(device).await);
        let image = self.volume(name).captured(window, self.weather.harm(), has_survived);
        let Some(shown) = self.read_slowly(&reference, &pinned, &image).await else { return };
        self.compare_with_checkpoint(&pinned, &shown).await;
    }

    pub(super) async fn visit_checkpoints(&self) {
        if let Some((pinned, shown)) = self.visit_checkpoint().await {
            self.compare_with_checkpoint(&pinned, &shown).await;
        }
    }

    async fn visit_checkpoint(&self) -> Option<(Pinned, Vec<Stamp>)> {
        let (reference, image) = self.some_checkpoint()?;
        let pinned = match self.engine.pin(&reference).await {
            Err(error) if self.was_deleted(&reference, error.kind()) => None,
            outcome => self.judge("pin", outcome),
        }?;
        let shown = self.read_slowly(&reference, &pinned, &image).await?;
        if let Some(image) = self.model().checkpoint(&reference) {
            *image = Image::exactly(shown.clone(), pinned.device().size_bytes());
        }
        Some((pinned, shown))
    }

    /// A diff must name every block that differs.
    async fn compare_with_checkpoint(&self, from: &Pinned, before: &[Stamp]) {
        let Some((to, after)) = self.visit_checkpoint().await else { return };
        let (mut changes, mut ranges) = (from.changes_to(&to), Vec::new());
        let gather = async {
            while let Some(range) = changes.next().await? {
                ranges.push(range);
            }
            Ok::<(), Error>(())
        };
        if self.judge("diff", gather.await).is_none() {
            return;
        }
        assert!(ranges.is_sorted_by(|a, b| a.end < b.start), "a diff is out of order: {ranges:?}");
        for sector in 0..before.len().max(after.len()) {
            let offset = sector as u64 / SECTORS_PER_BLOCK * BLOCK_BYTES;
            let is_same = before.get(sector).unwrap_or(&0) == after.get(sector).unwrap_or(&0);
            let is_named = || ranges.iter().any(|range| range.contains(&offset));
            assert!(is_same || is_named(), "a diff misses sector {sector}: {ranges:?}");
        }
    }

    pub(super) async fn tidy(&self) {
        if !self.dice.one_in(3) {
            if let Some(outcome) = self.impatiently(self.engine.gc()).await {
                self.judge("gc", outcome);
            }
        } else if let Some(report) = self.judge("fsck", self.engine.fsck().await) {
            let harm = self.weather.harm();
            let is_excused = harm.is_damaged || harm.faults_in_this_life > 0;
            assert!(is_excused || report.problems.is_empty(), "fsck finds {:?}", report.problems);
        }
    }
}
