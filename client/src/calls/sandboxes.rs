use hyper::upgrade::Upgraded;
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;

use crate::Client;
use crate::api::sandbox::{
    EXEC_PROTOCOL, ForkRequest, Paused, Sandbox, Settings, StopRequest, Stopped,
};
use crate::api::{Page, Paging, Reference, VolumeName};
use crate::client::query;
use crate::error::Result;

/// MicroVM sandboxes.
impl Client {
    /// Boots a guest from the volume, and returns when it takes commands.
    pub async fn start_sandbox(
        &mut self,
        volume: &VolumeName,
        settings: &Settings,
    ) -> Result<Sandbox> {
        self.post(&format!("/v1/sandboxes/{volume}"), settings).await
    }

    /// Stores the guest's memory in its volume, and ends its process.
    pub async fn pause_sandbox(&mut self, volume: &VolumeName) -> Result<Paused> {
        self.call(Method::POST, &format!("/v1/sandboxes/{volume}/pause")).await
    }

    pub async fn resume_sandbox(&mut self, volume: &VolumeName) -> Result<Sandbox> {
        self.call(Method::POST, &format!("/v1/sandboxes/{volume}/resume")).await
    }

    /// Makes a running copy, of disk and memory, under each name.
    pub async fn fork_sandbox(
        &mut self,
        source: &Reference,
        names: Vec<VolumeName>,
    ) -> Result<Vec<Sandbox>> {
        self.post(&format!("/v1/sandboxes/{source}/forks"), ForkRequest { names }).await
    }

    pub async fn stop_sandbox(
        &mut self,
        volume: &VolumeName,
        request: StopRequest,
    ) -> Result<Stopped> {
        self.call(Method::DELETE, &format!("/v1/sandboxes/{volume}?{}", query(request)?)).await
    }

    /// Those that run on this host, and with `all` the paused ones after them.
    pub async fn sandboxes(&mut self, all: bool) -> Result<Vec<Sandbox>> {
        let mut found = self.all_pages(&format!("/v1/sandboxes?all={all}&")).await?;
        Sandbox::sort(&mut found);
        Ok(found)
    }

    pub async fn sandboxes_page(&mut self, all: bool, paging: &Paging) -> Result<Page<Sandbox>> {
        self.page(&format!("/v1/sandboxes?all={all}&"), paging).await
    }

    /// A connection on which to run one command, with `run_command` of the crate `coppice-vm`.
    pub async fn exec(&mut self, volume: &VolumeName) -> Result<TokioIo<Upgraded>> {
        let head = Request::post(format!("/v1/sandboxes/{volume}/exec"));
        self.upgrade(head, EXEC_PROTOCOL).await.map(TokioIo::new)
    }
}
