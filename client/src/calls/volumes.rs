use std::path::PathBuf;

use hyper::Method;

use crate::Client;
use crate::api::{self, Description, Label, Page, Paging, Reference, VolumeName};
use crate::client::query;
use crate::error::Result;

/// Volumes, checkpoints and attachments.
impl Client {
    pub async fn create(&mut self, request: api::CreateRequest) -> Result<Description> {
        self.post("/v1/volumes", request).await
    }

    /// Names the volume's present state, with every write that has completed.
    pub async fn checkpoint(&mut self, volume: &VolumeName, label: Label) -> Result<Description> {
        self.post(&format!("/v1/volumes/{volume}/checkpoints"), api::LabelRequest { label }).await
    }

    /// Makes a volume that starts from a checkpoint, or from a volume as it is now. A volume's token
    /// gets a token for the branch.
    pub async fn branch(&mut self, from: &Reference, name: VolumeName) -> Result<api::Branch> {
        self.post(&format!("/v1/volumes/{from}/branches"), api::BranchRequest { name }).await
    }

    /// Rolls a volume back, and describes the checkpoint that keeps the state left behind.
    pub async fn restore(&mut self, volume: &VolumeName, label: Label) -> Result<Description> {
        self.post(&format!("/v1/volumes/{volume}/restore"), api::LabelRequest { label }).await
    }

    /// Grows a block volume.
    pub async fn resize(&mut self, volume: &VolumeName, size_bytes: u64) -> Result<Description> {
        self.post(&format!("/v1/volumes/{volume}/resize"), api::SizeRequest { size_bytes }).await
    }

    /// Deletes a volume or checkpoint. Its branches live on.
    pub async fn delete(
        &mut self,
        reference: &Reference,
        request: api::DeleteRequest,
    ) -> Result<api::Deleted> {
        self.call(Method::DELETE, &format!("/v1/volumes/{reference}?{}", query(request)?)).await
    }

    /// Volumes by name, each followed by its checkpoints from oldest to newest.
    pub async fn list(&mut self) -> Result<Vec<api::Volume>> {
        let mut all = self.all_pages("/v1/volumes?").await?;
        api::Volume::sort(&mut all);
        Ok(all)
    }

    /// Some volumes by id, each followed by its checkpoints by label.
    pub async fn list_page(&mut self, paging: &Paging) -> Result<Page<api::Volume>> {
        self.page("/v1/volumes?", paging).await
    }

    pub async fn info(&mut self, reference: &Reference) -> Result<api::Info> {
        self.call(Method::GET, &format!("/v1/volumes/{reference}")).await
    }

    /// Serves a block volume or its checkpoint at a path on the host.
    pub async fn attach(
        &mut self,
        reference: &Reference,
        request: api::AttachRequest,
    ) -> Result<api::Attachment> {
        self.post(&format!("/v1/volumes/{reference}/attachments"), request).await
    }

    /// Ends the attachment at `socket`, or all, and gives those that it ended.
    pub async fn detach(
        &mut self,
        reference: &Reference,
        socket: Option<PathBuf>,
    ) -> Result<Vec<api::Attachment>> {
        let query = query(api::DetachRequest { socket })?;
        self.call(Method::DELETE, &format!("/v1/volumes/{reference}/attachments?{query}")).await
    }
}
