//! Volumes, their attachments and their diffs.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{
    Description, ErrorBody, HostId, ImageId, Label, Mount, Reference, Usage, VolumeName, bucket,
};

/// A volume or a checkpoint.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Volume {
    #[serde(flatten)]
    pub description: Description,
    pub attachments: Vec<Attachment>,
}

impl Volume {
    /// Into the order of the whole list.
    pub fn sort(all: &mut [Self]) {
        all.sort_by_cached_key(|volume| volume.description.rank());
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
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
    pub bucket: Option<bucket::Status>,
    /// The zones that it is held to. Empty if it may be stored anywhere.
    #[serde(default)]
    pub zones: Vec<String>,
    /// Absent unless one is set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limits: Option<super::Limits>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Branch {
    #[serde(flatten)]
    pub description: Description,
    /// If a volume's token asked: a token for the branch, whose secrets only this reply shows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<super::NewToken>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Attachment {
    pub reference: Reference,
    /// Only in a cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<HostId>,
    pub protocol: Protocol,
    /// The absolute path of the socket or file on the host. For `nbd-tcp` it is `VOL/TOKEN-ID`.
    #[schema(value_type = String)]
    pub socket: PathBuf,
    pub read_only: bool,
    #[serde(flatten)]
    pub state: AttachmentState,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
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
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(untagged)]
pub enum DiffLine {
    Changed(ChangedRange),
    Path(ChangedPath),
    Failed(ErrorBody),
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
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

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum PathChange {
    Added,
    Removed,
    Modified,
    Renamed,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ChangedRange {
    pub offset: u64,
    pub length: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Draining {
    /// Its id or address.
    pub node: String,
    pub is_draining: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Deleted {
    pub deleted: Reference,
}

/// One of `size_bytes`, `files` and `bucket`.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateRequest {
    pub name: VolumeName,
    /// For a block volume.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub size_bytes: Option<u64>,
    #[serde(default)]
    pub files: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bucket: Option<bucket::Link>,
    /// The only zones that may store it and its branches, 3 to 16 of them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub zones: Option<Vec<String>>,
}

impl CreateRequest {
    pub fn block(name: VolumeName, size_bytes: u64) -> Self {
        Self { name, size_bytes: Some(size_bytes), files: false, bucket: None, zones: None }
    }

    pub fn files(name: VolumeName) -> Self {
        Self { name, size_bytes: None, files: true, bucket: None, zones: None }
    }
}

/// For checkpoint and restore.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct LabelRequest {
    pub label: Label,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BranchRequest {
    pub name: VolumeName,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema, IntoParams)]
#[serde(deny_unknown_fields)]
pub struct ImportRequest {
    pub size_bytes: u64,
    /// Vouches that the volume holds this container image.
    pub image_id: Option<ImageId>,
    /// The only zones that may store it and its branches, with commas between them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub zones: Option<String>,
}

/// For resize.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SizeRequest {
    pub size_bytes: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
pub struct DeleteRequest {
    /// Delete the volume's checkpoints too.
    #[serde(default)]
    pub with_checkpoints: bool,
    /// Lose the writes that its bucket does not have yet.
    #[serde(default)]
    pub discard_pending: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct AttachRequest {
    pub protocol: Protocol,
    /// An absolute path on the host, for a file as well.
    #[schema(value_type = String)]
    pub socket: PathBuf,
    #[serde(default)]
    pub read_only: bool,
    /// A guest is about to boot from it.
    #[serde(default)]
    pub boot: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
pub struct DetachRequest {
    /// The one attachment to end. Without it, all end.
    #[param(value_type = Option<String>)]
    pub socket: Option<PathBuf>,
}
