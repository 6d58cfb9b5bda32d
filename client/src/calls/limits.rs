use hyper::Method;

use crate::Client;
use crate::api::{Limits, LimitsRequest, VolumeName};
use crate::error::Result;

/// Limits. A volume shares them with the branches that tokens have made of it.
impl Client {
    pub async fn limits(&mut self, volume: &VolumeName) -> Result<Limits> {
        self.call(Method::GET, &format!("/v1/volumes/{volume}/limits")).await
    }

    /// Changes those that the request names, and gives all.
    pub async fn set_limits(
        &mut self,
        volume: &VolumeName,
        request: LimitsRequest,
    ) -> Result<Limits> {
        self.post(&format!("/v1/volumes/{volume}/limits"), request).await
    }
}
