//! Checkpoints, branches and restores, through any host.

use coppice_engine::Reference;

use super::Trial;
use super::session::Tenure;
use super::volume::Volume;
use crate::model::{History, Moment, Stamp, parse};
use crate::workload::io::{all_sectors, read};

/// A checkpoint, or a branch that nobody writes to.
pub(super) struct Capture {
    history: History,
    /// It has every write that completed before this.
    since: Moment,
    /// Once it has been read.
    stamps: Option<Vec<Stamp>>,
}

impl Capture {
    fn of(tenure: &Tenure) -> Self {
        Self { history: tenure.history.borrow().clone(), since: tenure.durable.get(), stamps: None }
    }
}

impl Trial<'_> {
    /// A command that ran twice would find its own name taken, which no fault excuses.
    pub(super) async fn capture(&self, volume: &mut Volume) {
        let (host, name, began) =
            (self.some_host(), format!("capture-{}", self.serial()), self.tick());
        let made = if self.dice.one_in(3) {
            let (source, name) = (volume.name.head(), parse(&name));
            self.command("branch", &host, host.engine.branch(&source, &name)).await
        } else {
            let label = parse(&name);
            self.command("checkpoint", &host, host.engine.checkpoint(&volume.name, &label)).await
        };
        let Some(made) = made else { return };
        let tenure = &volume.tenure;
        if self.still_owns(tenure).await {
            tenure.durable.set(tenure.durable.get().max(began));
        }
        // It need not have what was written and flushed while it was being made.
        let since = tenure.durable.get().min(began);
        volume.captures.insert(made.reference, Capture { since, ..Capture::of(tenure) });
    }

    pub(super) async fn delete_capture(&self, volume: &mut Volume) {
        let Some(reference) = self.dice.pick(volume.captures.keys().cloned()) else { return };
        let host = self.some_host();
        volume.captures.remove(&reference);
        self.command("delete", &host, host.engine.delete(&reference, false)).await;
    }

    pub(super) async fn contents(&self, reference: &Reference) -> Option<Vec<Stamp>> {
        let host = self.some_host();
        let pinned = self.command("pin", &host, host.engine.pin(reference)).await?;
        let shown = host.process.run(read(pinned.device(), &all_sectors(pinned.device()))).await?;
        let excuse = |error| assert!(self.has_disk_errors.get(), "reading {reference}: {error}");
        shown.map_err(excuse).ok()
    }

    pub(super) async fn read_capture(
        &self,
        reference: &Reference,
        capture: &Capture,
    ) -> Option<Vec<Stamp>> {
        let shown = self.contents(reference).await?;
        if let Err(why) = capture.history.explains(capture.since..Moment::MAX, 0, &shown) {
            panic!("{reference} is wrong: {why}");
        }
        assert!(capture.stamps.iter().all(|seen| *seen == shown), "{reference} has changed");
        Some(shown)
    }

    pub(super) async fn read_some_capture(&self, volume: &mut Volume) {
        let Some((reference, capture)) = self.dice.pick(&mut volume.captures) else { return };
        capture.stamps = self.read_capture(reference, capture).await.or(capture.stamps.take());
    }

    pub(super) async fn restore(&self, volume: &mut Volume) {
        let checkpoints = volume.captures.iter().filter_map(|(reference, capture)| {
            Some((reference.label.clone()?, reference, capture))
        });
        let Some((label, reference, capture)) = self.dice.pick(checkpoints) else { return };
        let Some(target) = self.read_capture(reference, capture).await else { return };
        if self.detach_all(volume).await.is_none() {
            return;
        }
        let host = self.some_host();
        match self.command("restore", &host, host.engine.restore(&volume.name, &label)).await {
            Some(kept) => {
                volume.captures.insert(kept.reference, Capture::of(&volume.tenure));
                (volume.tenure, volume.served) = (Tenure::new(volume.id, None, target), None);
                volume.restores += 1;
            }
            None => volume.restoring = Some(target),
        }
    }

    pub(super) async fn reclaim(&self) {
        let host = self.some_host();
        self.command("gc", &host, host.engine.gc()).await;
    }
}
