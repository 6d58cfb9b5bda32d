use hyper::Method;

use crate::error::Result;
use crate::{Client, api};

/// The whole installation.
impl Client {
    pub async fn status(&mut self) -> Result<api::Status> {
        self.call(Method::GET, "/v1/status").await
    }

    /// Starts or stops moving every replica off the node with this id or address.
    pub async fn set_draining(&mut self, node: String, is_draining: bool) -> Result<api::Draining> {
        self.post("/v1/drain", api::Draining { node, is_draining }).await
    }

    /// Gives unused space back, and returns when that is done.
    pub async fn gc(&mut self) -> Result<api::GcReport> {
        self.call(Method::POST, "/v1/gc").await
    }

    /// Verifies every checksum and refcount. Damage is in the report, and is no error.
    pub async fn fsck(&mut self) -> Result<api::FsckReport> {
        self.call(Method::POST, "/v1/fsck").await
    }

    /// The host's OpenAPI document.
    pub async fn openapi(&mut self) -> Result<serde_json::Value> {
        self.call(Method::GET, "/v1/openapi.json").await
    }
}
