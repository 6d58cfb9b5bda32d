//! What travels between a client and a host. docs/api.md describes it to users.

mod error;
pub mod frames;

use std::path::PathBuf;
use std::time::Duration;

use coppice_access::{Credentials, Token, TokenId};
pub use coppice_engine::{
    Description, FsckReport, GcReport, HostId, ImageId, Kind, Label, Mount, Reference, Status,
    Usage, VolumeName,
};
pub use error::{ApiError, Code, ErrorBody};
use serde::{Deserialize, Serialize};

/// The API's socket in a host's directory.
pub const SOCKET_NAME: &str = "api.sock";
/// The reply header that gives the size of an exported volume.
pub const SIZE_HEADER: &str = "coppice-size-bytes";
/// The reply header that says whether a diff is of `block` or `files` volumes.
pub const KIND_HEADER: &str = "coppice-kind";
/// How long a host waits on TCP for the headers of the next request.
pub const IDLE_TIME_MAX: Duration = Duration::from_secs(10);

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
    /// Of a file volume.
    #[serde(default)]
    pub mounts: Vec<Mount>,
    /// Of a volume whose files come from a bucket.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bucket: Option<coppice_bucket::Status>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Protocol {
    Nbd,
    VhostUser,
    File,
    /// Made by a client's connection to `--nbd`, and never by `attach`.
    NbdTcp,
}

impl Protocol {
    pub const ALL: [Self; 4] = [Self::Nbd, Self::VhostUser, Self::File, Self::NbdTcp];

    pub fn name(self) -> &'static str {
        match self {
            Self::Nbd => "nbd",
            Self::VhostUser => "vhost-user",
            Self::File => "file",
            Self::NbdTcp => "nbd-tcp",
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
    Path(ChangedPath),
    Failed(ErrorBody),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ChangedPath {
    pub change: PathChange,
    /// From `/`, and ending in `/` for a directory. Bytes that are not UTF-8 are replaced.
    pub path: String,
    /// Where a renamed file was.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
    /// The exact bytes, for a path that is not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path_hex: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from_hex: Option<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PathChange {
    Added,
    Removed,
    Modified,
    Renamed,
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
    /// For a block volume.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub size_bytes: Option<u64>,
    #[serde(default)]
    pub files: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bucket: Option<crate::bucket::api::Link>,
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

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ImportRequest {
    pub size_bytes: u64,
    /// The container image that the volume holds.
    pub image_id: Option<ImageId>,
}

/// For resize.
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
    #[serde(default)]
    pub discard_pending: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AttachRequest {
    pub protocol: Protocol,
    /// An absolute path on the host, for a file as well.
    pub socket: PathBuf,
    #[serde(default)]
    pub read_only: bool,
    /// A guest is about to boot from it.
    #[serde(default)]
    pub boot: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DetachRequest {
    /// All of the reference's attachments if absent.
    pub socket: Option<PathBuf>,
}

/// Either `volume` or `admin`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TokenRequest {
    pub volume: Option<VolumeName>,
    #[serde(default)]
    pub read_only: bool,
    #[serde(default)]
    pub admin: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct NewToken {
    #[serde(flatten)]
    pub about: Token,
    #[serde(flatten)]
    pub credentials: Credentials,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Revoked {
    pub revoked: TokenId,
}
