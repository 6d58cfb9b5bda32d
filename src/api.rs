//! The API's types as the host uses them. The crate `coppice-client` defines them.

use std::time::Duration;

pub use coppice_client::api::*;

/// A [`Failure`] that the host's own errors convert to, in `server/errors.rs`.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub code: Code,
    pub message: String,
    pub retry_after_seconds: Option<u64>,
}

impl ApiError {
    pub fn new(code: Code, message: impl ToString) -> Self {
        Self { code, message: message.to_string(), retry_after_seconds: None }
    }

    /// Tells the client to wait this long, in whole seconds.
    pub fn retry_after(mut self, wait: Duration) -> Self {
        self.retry_after_seconds = Some(wait.as_secs_f64().ceil().max(1.0) as u64);
        self
    }
}

impl From<ApiError> for Failure {
    fn from(ApiError { code, message, retry_after_seconds }: ApiError) -> Self {
        Self { code, message, retry_after_seconds }
    }
}
