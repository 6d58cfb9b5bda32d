//! What can be asked of a bucket. All of it can cross the network.

use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    Checksum, DefaultRetention, Details, Document, Due, Handle, Object, ObjectError, Page, Pairs,
    Part, Piece, Retention, Rule, Scope, Settings, Summary, Time, Upload, UploadId, Version,
    VersionId, Versioning,
};

/// A reply, and the bytes that were read.
pub type Answer = Result<(Reply, Vec<Bytes>), ObjectError>;

/// Ties a request to the type of its reply.
pub trait Ask: Into<Request> + Clone {
    type Reply;

    fn reply(reply: Reply) -> Option<Self::Reply>;
}

macro_rules! requests {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* } -> $reply:ty;)*) => {
        #[derive(Clone, Debug, Serialize, Deserialize)]
        #[allow(clippy::large_enum_variant, reason = "the largest is the most frequent")]
        pub enum Request { $($name($name)),* }

        #[derive(Debug, Serialize, Deserialize)]
        #[allow(clippy::large_enum_variant, reason = "the largest is the most frequent")]
        pub enum Reply { $($name($reply)),* }

        $(
            $(#[$doc])*
            #[derive(Clone, Debug, Serialize, Deserialize)]
            pub struct $name { $(pub $field: $type),* }

            impl From<$name> for Request {
                fn from(ask: $name) -> Self {
                    Self::$name(ask)
                }
            }

            impl Ask for $name {
                type Reply = $reply;

                fn reply(reply: Reply) -> Option<$reply> {
                    if let Reply::$name(reply) = reply { Some(reply) } else { None }
                }
            }
        )*
    };
}

requests! {
    /// With `reads`, the first bytes come with the reply.
    Get { name: Name, selection: Selection, reads: bool } -> Got;
    Read { handle: Handle, offset: u64 } -> ();
    /// The parts of a completed upload whose numbers are above `after`.
    ListPieces { name: Name, after: u32, count: usize } -> Vec<Piece>;
    List { scope: Scope } -> Page<Summary>;
    ListVersions { scope: Scope, after: Option<VersionId> } -> Page<Version>;
    ListUploads { scope: Scope, after: Option<UploadId> } -> Page<Upload>;
    ListParts { key: String, upload: UploadId, after: u32, count: usize } -> (Upload, Vec<Part>);
    GetSettings {} -> Settings;
    GetDocument { document: Document } -> Option<String>;

    /// Starts a body that is too long for one request, if the key can be written.
    Stage { key: String } -> Handle;
    Write { handle: Handle, offset: u64 } -> ();
    Release { handle: Handle } -> ();

    Put { key: String, content: Content, object: Object, conditions: Conditions } -> Stored;
    Delete { removals: Vec<Removal>, bypasses_governance: bool } -> Vec<Result<Removed, ObjectError>>;
    Amend { name: Name, amendment: Amendment } -> Option<VersionId>;
    CreateUpload { key: String, upload: Upload } -> Upload;
    PutPart { key: String, upload: UploadId, content: Content, part: Part } -> Time;
    /// `parts` are as they were listed.
    CompleteUpload {
        key: String,
        upload: UploadId,
        parts: Vec<Part>,
        etag: String,
        checksum: Option<Checksum>,
        conditions: Conditions
    } -> Stored;
    AbortUpload { key: String, upload: UploadId, initiated: Option<Time> } -> ();
    Configure { setting: Setting } -> ();
    /// Makes durable all that can be read.
    Flush {} -> ();
}

impl Request {
    /// Whether it does no harm if it arrives twice, or late.
    pub fn is_repeatable(&self) -> bool {
        !matches!(
            self,
            Self::Put(_)
                | Self::Delete(_)
                | Self::Amend(_)
                | Self::CreateUpload(_)
                | Self::PutPart(_)
                | Self::CompleteUpload(_)
                | Self::AbortUpload(_)
                | Self::Configure(_)
                | Self::Flush(_)
        )
    }
}

/// Without a version, the latest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Name {
    pub key: String,
    pub version: Option<VersionId>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Selection {
    All,
    /// It may reach past the end.
    Bytes(Range<u64>),
    Last(u64),
    /// Counted from 1.
    Part(u32),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Got {
    pub object: Object,
    /// `None` in a bucket that was never versioned.
    pub version: Option<VersionId>,
    pub expiry: Option<Due>,
    /// An error here counts only if the request's conditions hold.
    pub selected: Result<Piece, ObjectError>,
    /// For the bytes that did not come with the reply.
    pub rest: Option<Handle>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Content {
    /// The bytes that come with the request.
    Attached,
    Staged(Handle),
    /// Those of an object in the same volume, which must still have this ETag.
    Shared {
        name: Name,
        etag: String,
        offset: u64,
    },
}

/// Lists of ETags, in which `*` stands for any.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Conditions {
    pub matches: Option<Vec<String>>,
    pub matches_none: Option<Vec<String>>,
    pub size: Option<u64>,
    /// Compared in whole seconds.
    pub modified: Option<Time>,
}

impl Conditions {
    pub fn hold_for(&self, current: Option<&Summary>) -> bool {
        let is_listed = |etags: &Vec<String>| {
            current.is_some_and(|it| etags.iter().any(|etag| etag == "*" || *etag == it.etag))
        };
        let is_current =
            |time: Time| current.is_some_and(|it| it.modified.seconds() == time.seconds());
        self.matches.as_ref().is_none_or(is_listed)
            && !self.matches_none.as_ref().is_some_and(is_listed)
            && self.size.is_none_or(|size| current.is_some_and(|it| it.size == size))
            && self.modified.is_none_or(is_current)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stored {
    /// `None` unless versioning is enabled.
    pub version: Option<VersionId>,
    pub modified: Time,
    pub expiry: Option<Due>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Removal {
    pub name: Name,
    pub conditions: Conditions,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Removed {
    /// The delete marker that was made, or removed.
    pub marker: Option<VersionId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Amendment {
    Tags(Pairs),
    Retention { retention: Option<Retention>, bypasses_governance: bool },
    LegalHold(bool),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Setting {
    Versioning(Versioning),
    /// Enables Object Lock, for good.
    Lock(Option<DefaultRetention>),
    /// The rules that are enabled, and the document that has them all.
    Lifecycle(Vec<Rule>, Option<String>),
    Document(Document, Option<String>),
}

impl Put {
    pub fn new(key: String, content: Content, summary: Summary, details: Details) -> Self {
        let object = Object { summary, details, upload: None };
        Self { key, content, object, conditions: Conditions::default() }
    }
}
