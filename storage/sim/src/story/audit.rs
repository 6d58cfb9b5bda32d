//! What must hold at the end: nothing is damaged, and deleted files give their space back.

use bytes::Bytes;
use coppice_engine::Engine;
use coppice_posix::{Operation, ROOT, Site};
use tokio::time::Instant;

use super::{PATIENCE, Stage, Story};

/// The root with its attributes, and a few sessions.
const EMPTY_BYTES_MAX: u64 = 8 << 10;

impl Story<'_> {
    pub(super) async fn audit_end(&self) {
        let began = Instant::now();
        while let problems @ [_, ..] = &self.insist("fsck", Engine::fsck).await.problems[..] {
            // In a cluster a replica that the storm has left short takes a while to be replaced.
            let may_heal = matches!(self.stage, Stage::Cluster(_)) && began.elapsed() < PATIENCE;
            let is_harmless = problems.iter().all(|problem| problem.holders.is_empty());
            assert!(may_heal && is_harmless, "fsck finds {problems:?}");
            self.pause(5000).await;
        }
        for found in self.insist("list", Engine::list).await {
            if found.reference.label.is_some() {
                self.insist("delete", async |engine| engine.delete(&found.reference, false).await)
                    .await;
            }
        }
        self.mounts().iter().for_each(|mount| mount.kernel.state.lock().open.clear());
        let (mount, tree) = (self.writer().await, self.ledger.borrow().current.clone());
        let (mut sites, mut ahead) = (Vec::new(), vec![ROOT]);
        while let Some(directory) = ahead.pop() {
            for (name, inode) in &tree.0[&directory].entries {
                sites.push((Site::new(directory, name.clone()), tree.0[inode].is_directory()));
                ahead.push(*inode);
            }
        }
        for (site, is_directory) in sites.into_iter().rev() {
            let unlink =
                mount.session.operate(Operation::Unlink { site, is_directory }, Bytes::new());
            assert!(self.on(&mount, unlink).await.is_some(), "a mount fails in the calm");
        }
        self.await_space(EMPTY_BYTES_MAX).await;
        for mount in self.mounts() {
            self.leave(&mount).await;
        }
        self.insist("delete", async |engine| engine.delete(&self.name().head(), true).await).await;
        self.await_space(0).await;
    }

    async fn await_space(&self, live_bytes_max: u64) {
        let began = Instant::now();
        loop {
            let report = self.insist("gc", Engine::gc).await;
            if report.live_bytes <= live_bytes_max
                && (live_bytes_max > 0 || report.stored_bytes == 0)
            {
                return;
            }
            assert!(began.elapsed() < PATIENCE, "space does not come back: {report:?}");
            self.pause(5000).await;
        }
    }
}
