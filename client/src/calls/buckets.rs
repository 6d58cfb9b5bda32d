use hyper::Method;

use crate::Client;
use crate::api::bucket::{PrefetchRequest, Prefetched, Secrets, Status};
use crate::api::{Reference, VolumeName};
use crate::error::Result;

/// Volumes on the user's own bucket.
impl Client {
    /// Returns when the bucket holds every write.
    pub async fn sync(&mut self, volume: &VolumeName) -> Result<Status> {
        self.call(Method::POST, &format!("/v1/volumes/{volume}/sync")).await
    }

    /// Shows at once what others have changed in the bucket.
    pub async fn refresh(&mut self, volume: &VolumeName) -> Result<Status> {
        self.call(Method::POST, &format!("/v1/volumes/{volume}/refresh")).await
    }

    /// Brings a file or directory into the host's cache. An empty path means all.
    pub async fn prefetch(&mut self, reference: &Reference, path: String) -> Result<Prefetched> {
        self.post(&format!("/v1/volumes/{reference}/prefetch"), PrefetchRequest { path }).await
    }

    pub async fn replace_credentials(
        &mut self,
        volume: &VolumeName,
        secrets: Secrets,
    ) -> Result<Status> {
        self.post(&format!("/v1/volumes/{volume}/credentials"), secrets).await
    }
}
