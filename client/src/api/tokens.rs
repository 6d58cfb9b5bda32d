//! Tokens.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::VolumeName;

/// Either `volume` or `admin`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TokenRequest {
    /// The token reaches this volume and its checkpoints.
    pub volume: Option<VolumeName>,
    #[serde(default)]
    pub read_only: bool,
    /// The token allows all that the host's owner may do.
    #[serde(default)]
    pub admin: bool,
    /// It ends after this long, and no later than the token with which it is made.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires_in_seconds: Option<u64>,
}

/// All that is shown of a token after it is made.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Token {
    /// 16 hexadecimal digits, and no secret.
    pub id: String,
    #[serde(flatten)]
    pub scope: Scope,
    pub created_unix_ms: u64,
    pub expires_unix_ms: Option<u64>,
    /// The id of the token with which it was made. Revoking that one ends this one.
    pub made_by: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "scope", rename_all = "snake_case")]
pub enum Scope {
    Admin,
    Volume { volume: VolumeName, volume_id: u64, read_only: bool },
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct NewToken {
    #[serde(flatten)]
    pub about: Token,
    /// The bearer token.
    pub token: Secret,
    /// With `secret_access_key`, the same credential in the form that S3 takes.
    pub access_key_id: String,
    pub secret_access_key: Secret,
}

/// Text that is not for logs.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn reveal(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Secret").finish_non_exhaustive()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Revoked {
    /// The token's id.
    pub revoked: String,
}
