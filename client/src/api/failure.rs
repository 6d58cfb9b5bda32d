//! Errors, and their stable codes.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

macro_rules! codes {
    // The schema's derive overlooks a `rename` whose value was matched as a `literal`.
    ($($variant:ident, $name:tt, $status:literal, $meaning:literal;)*) => {
        /// What programs may rely on in an error. Messages are for people, and may change.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
        #[serde(from = "String")]
        pub enum Code {
            $(#[doc = $meaning] #[serde(rename = $name)] $variant,)*
        }

        impl Code {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// As JSON spells it.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// The HTTP status of a reply with this code.
            pub fn status(self) -> u16 {
                match self { $(Self::$variant => $status,)* }
            }

            pub fn meaning(self) -> &'static str {
                match self { $(Self::$variant => $meaning,)* }
            }
        }
    };
}

codes! {
    Invalid, "invalid", 400, "The request is malformed or cannot be right.";
    Unauthenticated, "unauthenticated", 401, "The token is missing, wrong, expired or revoked.";
    Forbidden, "forbidden", 403, "The token does not allow this.";
    NotFound, "not_found", 404, "No such volume, checkpoint, attachment or route.";
    Exists, "exists", 409, "The name or path is taken.";
    InUse, "in_use", 409, "An attachment, checkpoint or listener is in the way.";
    LimitExceeded, "limit_exceeded", 409, "It would pass a limit, and waiting will not help.";
    InProgress, "in_progress", 409, "The first request with this idempotency key still runs.";
    OutcomeUnknown, "outcome_unknown", 409, "The first request with this key lost its host, and may have had its effect.";
    KeyReused, "key_reused", 422, "The idempotency key was used for another request.";
    RateLimited, "rate_limited", 429, "Too many requests: wait for as long as `Retry-After` says.";
    Damaged, "damaged", 500, "Stored data cannot be read or fails its check.";
    Internal, "internal", 500, "A fault in the host.";
    Unavailable, "unavailable", 503, "The host is stopping, or lacks a resource.";
    NoSpace, "no_space", 507, "The host's disk is full, or the volume is at its limit on space.";
}

/// A code that only a newer host knows counts as [`Code::Internal`].
impl From<String> for Code {
    fn from(name: String) -> Self {
        Self::ALL.iter().copied().find(|code| code.name() == name).unwrap_or(Self::Internal)
    }
}

impl fmt::Display for Code {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

/// Why a host refused a request, or failed at it.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub code: Code,
    pub message: String,
    /// When it is worth trying again. The header `Retry-After` says the same.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retry_after_seconds: Option<u64>,
}

impl Failure {
    pub fn new(code: Code, message: impl ToString) -> Self {
        Self { code, message: message.to_string(), retry_after_seconds: None }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ErrorBody {
    pub error: Failure,
}
