use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::BucketError;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Provider {
    S3,
    Gcs,
    Azure,
}

const SCHEMES: [(Provider, &str); 3] =
    [(Provider::S3, "s3"), (Provider::Gcs, "gs"), (Provider::Azure, "az")];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Location {
    pub provider: Provider,
    pub bucket: String,
    /// Empty, or ends in a slash.
    pub prefix: String,
}

impl FromStr for Location {
    type Err = BucketError;

    /// The prefix is taken as it is typed, as the stores' own tools take it.
    fn from_str(url: &str) -> Result<Self, BucketError> {
        let (scheme, rest) = url.trim().split_once("://").ok_or(BucketError::InvalidUrl)?;
        let provider = SCHEMES.iter().find(|(_, known)| scheme.eq_ignore_ascii_case(known));
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let prefix = prefix.trim_end_matches('/');
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-._".contains(letter);
        let is_sound = bucket.starts_with(|first: char| first.is_ascii_alphanumeric())
            && bucket.chars().all(is_plain)
            && !prefix.split('/').any(|name| matches!(name, "." | ".."));
        let (provider, _) = *provider.filter(|_| is_sound).ok_or(BucketError::InvalidUrl)?;
        let prefix = if prefix.is_empty() { String::new() } else { format!("{prefix}/") };
        Ok(Self { provider, bucket: bucket.into(), prefix })
    }
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = SCHEMES.iter().find(|(provider, _)| *provider == self.provider);
        write!(formatter, "{}://{}/{}", scheme.map_or("", |it| it.1), self.bucket, self.prefix)
    }
}

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credentials {
    /// By the names that the provider's own tools read from the environment.
    pub variables: BTreeMap<String, String>,
    /// Sign as the host does, with the role of its machine.
    pub uses_host_role: bool,
}

impl fmt::Debug for Credentials {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_list().entries(self.variables.keys()).finish()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    pub location: Location,
    pub endpoint: Option<String>,
    pub credentials: Credentials,
    pub read_only: bool,
    /// How long a directory's listing is believed.
    pub refresh_interval: Duration,
    /// While write-back fails, writes are refused once this much is waiting.
    pub backlog_bytes_max: u64,
}
