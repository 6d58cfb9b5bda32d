//! What travels between a client and a host about buckets.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use coppice_bucket::{BucketError, Credentials, Settings};
use serde::{Deserialize, Serialize};

const REFRESH_SECONDS: u64 = 60;
const BACKLOG_BYTES_MAX: u64 = 1 << 30;

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Link {
    pub url: String,
    pub endpoint: Option<String>,
    #[serde(default)]
    pub read_only: bool,
    pub refresh_seconds: Option<u64>,
    pub backlog_bytes_max: Option<u64>,
    pub credentials: Secrets,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Secrets {
    #[serde(default)]
    pub variables: BTreeMap<String, String>,
    #[serde(default)]
    pub host_role: bool,
}

impl fmt::Debug for Secrets {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Secrets").finish_non_exhaustive()
    }
}

impl From<Secrets> for Credentials {
    fn from(Secrets { variables, host_role }: Secrets) -> Self {
        Self { variables, uses_host_role: host_role }
    }
}

impl TryFrom<Link> for Settings {
    type Error = BucketError;

    fn try_from(link: Link) -> Result<Self, BucketError> {
        let seconds = link.refresh_seconds.unwrap_or(REFRESH_SECONDS).clamp(1, u32::MAX.into());
        Ok(Self {
            location: link.url.parse()?,
            endpoint: link.endpoint.map(|endpoint| endpoint.trim().trim_end_matches('/').into()),
            credentials: link.credentials.into(),
            read_only: link.read_only,
            refresh_interval: Duration::from_secs(seconds),
            backlog_bytes_max: link.backlog_bytes_max.unwrap_or(BACKLOG_BYTES_MAX),
        })
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PrefetchRequest {
    #[serde(default)]
    pub path: String,
}
