//! What must hold once the faults have stopped.

use std::time::Duration;

use coppice_volume::tables::VOLUMES;
use tokio::time::{Instant, sleep};

use super::Trial;
use super::volume::Volume;

/// Longer than a call that was lost takes to fail.
const RESUMPTION: Duration = Duration::from_secs(30);
/// Longer than it takes to give up on a host, and then on its files.
const UPKEEP: Duration = Duration::from_secs(150);

/// Repeats `attempt` until it succeeds.
async fn within<T>(time_max: Duration, mut attempt: impl AsyncFnMut() -> Result<T, String>) -> T {
    let began = Instant::now();
    loop {
        match attempt().await {
            Ok(done) => return done,
            Err(why) => assert!(began.elapsed() < time_max, "after {time_max:?} of calm, {why}"),
        }
        sleep(Duration::from_millis(300).max(began.elapsed() / 4)).await;
    }
}

#[expect(clippy::expect_used, reason = "a failure of the simulation is a panic")]
impl Trial<'_> {
    /// Some host takes the volume, finds its data and writes to it.
    pub(super) async fn audit_service(&self, volume: &mut Volume) {
        if volume.restoring.is_some() {
            return;
        }
        let resume = async || {
            self.detach_all(volume).await.ok_or("a volume cannot be detached")?;
            let session = self.attach(volume, [self.some_host()].into_iter()).await.pop();
            let session = session.ok_or("a volume cannot be attached")?;
            let write = async { self.write(&session).await.and(self.flush(&session).await) };
            let written = session.host.process.run(write).await.flatten();
            session.tenure.is_served.set(false);
            Ok(written.ok_or("a volume takes no writes")?)
        };
        within(RESUMPTION, resume).await;
    }

    /// Unasked, segments return to three zones and leave nodes that drain. Then damage is healed.
    pub(super) async fn audit_repair(&self) {
        let host = self.some_host();
        let repaired = async || {
            if let Some(short) = self.cluster.short_segment().await {
                return Err(format!("a segment is short of a zone: {short:?}"));
            }
            let status = self.command("status", &host, host.engine.status()).await;
            let nodes = status.ok_or("there is no status")?.nodes;
            let stuck = nodes.iter().find(|node| node.is_draining && node.replica_bytes > 0);
            stuck.map_or(Ok(()), |node| Err(format!("a node is not drained: {node:?}")))
        };
        within(UPKEEP, repaired).await;
        let sound = async || {
            let report = self.command("fsck", &host, host.engine.fsck()).await;
            let problems = report.ok_or("fsck fails")?.problems;
            if problems.is_empty() { Ok(()) } else { Err(format!("fsck finds {problems:?}")) }
        };
        within(UPKEEP, sound).await;
        within(UPKEEP, repaired).await;
    }

    pub(super) async fn audit_end(&self, volumes: &[Volume]) {
        for volume in volumes {
            self.audit_contents(volume).await;
        }
        let empty = async || {
            let host = self.some_host();
            let listed = self.command("list", &host, host.engine.list()).await.ok_or("no list")?;
            for volume in volumes {
                if listed.iter().any(|found| found.reference == volume.name.head()) {
                    self.detach_all(volume).await.ok_or("a volume cannot be detached")?;
                }
            }
            for found in listed.iter().filter(|found| found.reference.label.is_none()) {
                // A deletion that was given up on may land at any time.
                _ = host.process.run(host.engine.delete(&found.reference, true)).await;
            }
            self.reclaim().await;
            match (self.cluster.file_count().await, self.cluster.segments().await) {
                (0, segments) if segments.is_empty() => Ok(()),
                (files, segments) => Err(format!("{files} files are left of {segments:?}")),
            }
        };
        within(UPKEEP, empty).await;
    }

    async fn audit_contents(&self, volume: &Volume) {
        let unreadable = |reference| format!("{reference} cannot be read");
        for (reference, capture) in &volume.captures {
            let read = async || {
                self.read_capture(reference, capture).await.ok_or(unreadable(reference.clone()))
            };
            within(RESUMPTION, read).await;
        }
        let head = volume.name.head();
        let read = async || self.contents(&head).await.ok_or(unreadable(head.clone()));
        let shown = within(RESUMPTION, read).await;
        let since = volume.tenure.durable.get();
        if volume.restoring.as_ref() != Some(&shown) {
            volume.tenure.check_prefix(since, &shown, "a volume ends with the wrong data");
        }
        let record = self.cluster.catalog_rows().get(&VOLUMES, &volume.id).await;
        let restores = record.expect("rows never fail").expect("it exists").restores as usize;
        let asked = volume.restores..=volume.restores + usize::from(volume.restoring.is_some());
        assert!(asked.contains(&restores), "{restores} restores were made of {asked:?}");
    }
}
