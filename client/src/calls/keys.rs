use hyper::Method;

use crate::Client;
use crate::api::KeyReport;
use crate::error::Result;

/// The master key. No key ever crosses the API: hosts read them from their own files.
impl Client {
    pub async fn key_status(&mut self) -> Result<KeyReport> {
        self.call(Method::GET, "/v1/key").await
    }

    /// Makes the next key, which every running host must have, the master key.
    pub async fn rotate_key(&mut self) -> Result<KeyReport> {
        self.call(Method::POST, "/v1/key/rotate").await
    }

    /// Rewrites what a former key can read, and returns when that is done.
    pub async fn reencrypt(&mut self) -> Result<KeyReport> {
        self.call(Method::POST, "/v1/key/reencrypt").await
    }
}
