//! What travels between a client and a host. docs/api.md describes it to users.

mod error;
pub mod frames;

use std::path::PathBuf;

pub use coppice_engine::{
    Description, FsckReport, GcReport, HostId, Label, Reference, Status, Usage, VolumeName,
};
pub use error::{ApiError, Code, ErrorBody};
use serde::{Deserialize, Serialize};

/// The API's socket in a host's directory.
pub const SOCKET_NAME: &str = "api.sock";
/// The reply header that gives the size of an exported volume.
pub const SIZE_HEADER: &str = "coppice-size-bytes";

/// A volume or a checkpoint.
#[derive(Debug, Serialize, Deserialize)]
pub struct Volume {
    #[serde(flatten)]
    pub description: Description,
    pub attachments: Vec<Attachment>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Info {
    #[serde(flatten)]
    pub volume: Volume,
    #[serde(flatten)]
    pub usage: Usage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Protocol {
    Nbd,
    VhostUser,
}

impl Protocol {
    pub const ALL: [Self; 2] = [Self::Nbd, Self::VhostUser];

    pub fn name(self) -> &'static str {
        match self {
            Self::Nbd => "nbd",
            Self::VhostUser => "vhost-user",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    pub reference: Reference,
    /// Only in a cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<HostId>,
    pub protocol: Protocol,
    pub socket: PathBuf,
    pub read_only: bool,
    #[serde(flatten)]
    pub state: AttachmentState,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum AttachmentState {
    Serving,
    Failed {
        cause: String,
    },
    /// Its host does not answer.
    Unreachable,
}

/// A line of a diff. An error is the last line.
#[derive(Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum DiffLine {
    Changed(ChangedRange),
    Failed(ErrorBody),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ChangedRange {
    pub offset: u64,
    pub length: u64,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Draining {
    pub node: String,
    pub is_draining: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Deleted {
    pub deleted: Reference,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CreateRequest {
    pub name: VolumeName,
    pub size_bytes: u64,
}

/// For checkpoint and restore.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LabelRequest {
    pub label: Label,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BranchRequest {
    pub name: VolumeName,
}

/// For resize and import.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SizeRequest {
    pub size_bytes: u64,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DeleteRequest {
    #[serde(default)]
    pub with_checkpoints: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AttachRequest {
    pub protocol: Protocol,
    /// An absolute path on the host.
    pub socket: PathBuf,
    #[serde(default)]
    pub read_only: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DetachRequest {
    /// All of the reference's attachments if absent.
    pub socket: Option<PathBuf>,
}
