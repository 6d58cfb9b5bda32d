use serde::{Deserialize, Serialize};

/// What programs may rely on in an error. Messages are for people, and may change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    NotFound,
    Exists,
    InUse,
    Invalid,
    NoSpace,
    Damaged,
    Unavailable,
    Unauthenticated,
    Forbidden,
    /// Also what a client makes of a newer host's code.
    #[serde(other)]
    Internal,
}

#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub code: Code,
    pub message: String,
}

impl ApiError {
    pub fn new(code: Code, message: impl ToString) -> Self {
        Self { code, message: message.to_string() }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ErrorBody {
    pub error: ApiError,
}
