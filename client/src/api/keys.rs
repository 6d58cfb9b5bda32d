//! The master key.

pub use coppice_types::{HostKeys, KeyStatus};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct KeyReport {
    #[serde(flatten)]
    pub status: KeyStatus,
    /// The ids of the tokens whose secrets a former key can derive.
    pub old_tokens: Vec<String>,
}
