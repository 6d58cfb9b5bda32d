//! Metrics, liveness and readiness of hosts and nodes, on the `--monitor` port.

mod api;
mod device;
mod host;
mod meter;
mod node;
mod page;
mod port;
mod process;
mod survey;

use std::net::SocketAddr;
use std::sync::Arc;

pub use api::measure_api;
use async_trait::async_trait;
pub use device::Metered;
pub use host::{HostSubject, measure_mount, measure_s3};
pub use node::{MeteredNode, NodeSubject};
use parking_lot::Mutex;
pub use port::MonitorOptions;
use sd_notify::NotifyState;
use tokio_util::sync::CancellationToken;

use self::meter::Meter;
use self::page::Page;

/// A host or a node. No method may wait for another machine for longer than a moment.
#[async_trait]
pub trait Subject: Send + Sync + 'static {
    /// What only a restart can cure.
    fn fault(&self) -> Option<&'static str>;

    /// Why it should get no new work for now.
    fn hindrance(&self) -> Option<&'static str>;

    async fn describe(&self, page: &mut Page);
}

/// It answers from before the process has opened its data until the process ends.
#[derive(Clone, Default)]
pub struct Monitor {
    address: Option<SocketAddr>,
    subject: Arc<Mutex<Option<Arc<dyn Subject>>>>,
    stopping: CancellationToken,
}

impl Monitor {
    /// Its part of the `ready` line.
    pub fn place(&self) -> Option<(&'static str, String)> {
        Some(("monitor", self.address?.to_string()))
    }

    pub fn note_started(&self, subject: impl Subject) {
        *self.subject.lock() = Some(Arc::new(subject));
    }

    pub fn note_stopping(&self) {
        tracing::info!("stopping");
        self.stopping.cancel();
        crate::daemon::tell_service_manager(NotifyState::Stopping);
    }

    /// Lets go of the subject, so that it can close its files before the runtime ends.
    pub fn note_stopped(&self) {
        self.subject.lock().take();
    }

    fn subject(&self) -> Option<Arc<dyn Subject>> {
        self.subject.lock().clone()
    }

    fn fault(&self) -> Option<&'static str> {
        self.subject()?.fault().filter(|_| !self.stopping.is_cancelled())
    }

    fn hindrance(&self) -> Option<&'static str> {
        match self.subject() {
            _ if self.stopping.is_cancelled() => Some("it is stopping"),
            Some(subject) => subject.fault().or_else(|| subject.hindrance()),
            None => Some("it is starting"),
        }
    }

    async fn metrics(&self) -> Page {
        let mut page = Page::default();
        let version = [("version", env!("CARGO_PKG_VERSION"))];
        page.gauge("coppice_build_info", "Always 1.").labelled(&version, 1);
        page.gauge("coppice_ready", "1 if /readyz succeeds.")
            .set(self.hindrance().is_none().into());
        process::describe(&mut page).await;
        meter::describe(&mut page);
        if let Some(subject) = self.subject() {
            subject.describe(&mut page).await;
        }
        page
    }
}
