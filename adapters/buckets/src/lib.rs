//! Clients for users' own buckets.
//!
//! object_store finds and renews credentials for all three clouds, and carries the requests to GCS
//! and Azure. Those are spelt here, as its paths cannot hold every key that a bucket can.

mod azure;
mod environment;
mod gcs;
mod rest;
mod s3;

use std::sync::Arc;

use coppice_bucket::store::{Connector, Store, StoreError};
use coppice_bucket::{Provider, Settings};
pub use environment::{EnvironmentError, read_environment};

pub struct Clients {
    /// Whether the operator lets buckets be reached with this machine's own credentials.
    pub allows_host_role: bool,
}

impl Connector for Clients {
    fn connect(&self, settings: &Settings) -> Result<Arc<dyn Store>, StoreError> {
        if settings.credentials.uses_host_role && !self.allows_host_role {
            return Err(refused("the host does not lend its role: start it with --lend-role"));
        }
        if let Some(endpoint) = &settings.endpoint {
            let is_plain = |url: url::Url| {
                matches!(url.scheme(), "http" | "https")
                    && !url.authority().contains('@')
                    && url.query().is_none()
            };
            if !url::Url::parse(endpoint).is_ok_and(is_plain) {
                return Err(refused("an endpoint looks like https://HOST:PORT"));
            }
        }
        Ok(match settings.location.provider {
            Provider::S3 => Arc::new(s3::S3::new(settings)?),
            Provider::Gcs => Arc::new(gcs::Gcs::new(settings)?),
            Provider::Azure => Arc::new(azure::Azure::new(settings)?),
        })
    }
}

fn refused(cause: impl ToString) -> StoreError {
    StoreError::Refused(cause.to_string())
}

/// With the error's innermost cause, which is the one that says something and holds no URL.
fn unavailable(error: &dyn std::error::Error) -> StoreError {
    let causes = std::iter::successors(Some(error), |error| error.source());
    StoreError::Unavailable(causes.last().map(ToString::to_string).unwrap_or_default())
}

fn by_status(status: u16, detail: &str) -> StoreError {
    let cause = format!("HTTP {status} {detail}").trim_end().to_owned();
    match status {
        412 | 416 => StoreError::Changed,
        501 => StoreError::Refused(cause),
        200 | 408 | 409 | 429 | 500.. => StoreError::Unavailable(cause),
        _ => StoreError::Refused(cause),
    }
}

fn unquote(tag: &str) -> String {
    tag.trim_matches('"').to_owned()
}

fn quote(tag: &str) -> String {
    format!("\"{tag}\"")
}

fn range_header(bytes: &std::ops::Range<u64>) -> String {
    format!("bytes={}-{}", bytes.start, bytes.end - 1)
}
