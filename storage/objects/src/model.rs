//! What is known of an object.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Lock, ObjectError, Result, Time, UploadId};

pub type Pairs = Vec<(String, String)>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct VersionId(pub u128);

impl VersionId {
    /// Of what is written while versioning is not enabled.
    pub const NULL: Self = Self(0);

    /// A restore gives positions out again, and the time tells the two apart.
    pub(crate) fn at(position: u64, now: Time) -> Self {
        Self(u128::from(position) << 64 | u128::from(now.0 as u64) & !1)
    }

    /// For what a mount has done.
    pub(crate) fn derived(number: u64, state: u64) -> Self {
        Self(u128::from(number) << 64 | u128::from(state << 1 | 1))
    }

    /// Where the version is or was in its key's history, if the id says.
    pub(crate) fn position(self) -> Option<u64> {
        (self != Self::NULL && self.0 & 1 == 0).then_some((self.0 >> 64) as u64)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Algorithm {
    Crc32,
    Crc32c,
    Crc64Nvme,
    Sha1,
    Sha256,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checksum {
    pub algorithm: Algorithm,
    pub digest: Vec<u8>,
    /// Whether it is of the parts' checksums, and not of the bytes.
    pub is_composite: bool,
}

/// What a listing shows.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub size: u64,
    /// Without quotes.
    pub etag: String,
    pub modified: Time,
    pub checksum: Option<Checksum>,
    /// Zero unless it was uploaded in parts.
    pub parts: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Details {
    /// Content headers and user metadata, under their HTTP names in lowercase.
    pub headers: Pairs,
    pub tags: Pairs,
    pub lock: Lock,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Object {
    pub summary: Summary,
    pub details: Details,
    /// The upload that made it, so that a repeated completion can be answered.
    pub upload: Option<UploadId>,
}

/// One part of a completed upload.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Piece {
    pub number: u32,
    pub bytes: Range<u64>,
    pub checksum: Option<Checksum>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    pub id: VersionId,
    /// `None` for a delete marker.
    pub object: Option<Object>,
    /// Unlike the time of modification, a mount cannot set it back.
    pub created: Time,
    pub is_latest: bool,
    /// The file or body that has its bytes.
    pub(crate) number: u64,
    /// `None` if a mount made it, or it is older than the history.
    pub(crate) position: Option<u64>,
}

impl Version {
    /// `asked` is the version that the request named.
    pub(crate) fn require(found: Option<Self>, asked: Option<VersionId>) -> Result<(Self, Object)> {
        let Some(mut version) = found else {
            return Err(asked.map_or(ObjectError::NoSuchKey(None), |_| ObjectError::NoSuchVersion));
        };
        match (version.object.take(), asked) {
            (Some(object), _) => Ok((version, object)),
            (None, None) => Err(ObjectError::NoSuchKey(Some(version.id))),
            (None, Some(id)) => Err(ObjectError::IsDeleteMarker(id, version.created)),
        }
    }
}
