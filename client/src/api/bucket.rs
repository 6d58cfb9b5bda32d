//! Volumes on the user's own bucket.

use std::collections::BTreeMap;
use std::fmt;

pub use coppice_types::bucket::*;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Link {
    /// `s3://`, `gs://` or `az://`, and `BUCKET/PREFIX`.
    pub url: String,
    pub endpoint: Option<String>,
    #[serde(default)]
    pub read_only: bool,
    /// How long a directory's listing is believed. By default 60.
    pub refresh_seconds: Option<u64>,
    /// While the bucket fails, writes are refused once this much is waiting. By default 1 GiB.
    pub backlog_bytes_max: Option<u64>,
    pub credentials: Secrets,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Secrets {
    /// By the names of environment variables, such as `AWS_ACCESS_KEY_ID`.
    #[serde(default)]
    pub variables: BTreeMap<String, String>,
    /// Use the role of the host's machine, which `serve --lend-role` must allow.
    #[serde(default)]
    pub host_role: bool,
}

impl fmt::Debug for Secrets {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Secrets").finish_non_exhaustive()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PrefetchRequest {
    /// A file or directory, from the top of the volume. By default all.
    #[serde(default)]
    pub path: String,
}
