//! What a request says of a bucket, as the engine takes it.

use std::time::Duration;

use coppice_bucket::{BucketError, Credentials, Settings};

use crate::api::bucket::{Link, Secrets};

const REFRESH_SECONDS: u64 = 60;
const BACKLOG_BYTES_MAX: u64 = 1 << 30;

pub fn credentials(Secrets { variables, host_role }: Secrets) -> Credentials {
    Credentials { variables, uses_host_role: host_role }
}

pub fn settings(link: Link) -> Result<Settings, BucketError> {
    let seconds = link.refresh_seconds.unwrap_or(REFRESH_SECONDS).clamp(1, u32::MAX.into());
    Ok(Settings {
        location: link.url.parse()?,
        endpoint: link.endpoint.map(|endpoint| endpoint.trim().trim_end_matches('/').into()),
        credentials: credentials(link.credentials),
        read_only: link.read_only,
        refresh_interval: Duration::from_secs(seconds),
        backlog_bytes_max: link.backlog_bytes_max.unwrap_or(BACKLOG_BYTES_MAX),
    })
}
