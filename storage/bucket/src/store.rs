//! The seam to an object store. Keys are exact, and no method retries.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use coppice_posix::Time;

use crate::Settings;

#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    /// The request may have had its effect, and may succeed later.
    #[error("{0}")]
    Unavailable(String),
    /// Bad credentials, a missing bucket, or a request that the store does not take.
    #[error("{0}")]
    Refused(String),
    /// The object is not the version that was named, or is gone.
    #[error("the object has changed")]
    Changed,
}

/// What an object carries beside its bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Metadata {
    /// By the names in [`CONTENT_HEADERS`].
    pub content: BTreeMap<String, String>,
    pub user: BTreeMap<String, String>,
}

pub const CONTENT_HEADERS: [&str; 5] = [
    "cache-control",
    "content-disposition",
    "content-encoding",
    "content-language",
    "content-type",
];

#[derive(Clone, Debug)]
pub struct Object {
    /// Names one version of its bytes: an ETag or a generation.
    pub tag: String,
    pub size_bytes: u64,
    pub modified: Time,
    /// `None` in a listing that does not give it.
    pub metadata: Option<Metadata>,
    /// Whether [`Store::get`] finds this version even after it is replaced.
    pub is_versioned: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Page {
    pub objects: Vec<(String, Object)>,
    /// Each ends in a slash.
    pub prefixes: Vec<String>,
    /// There may be more even after an empty page.
    pub next: Option<String>,
}

/// An object to be made.
#[derive(Clone, Debug)]
pub struct Destination {
    pub key: String,
    pub size_bytes: u64,
    pub metadata: Metadata,
    /// The tag that the key must have. With `None` it must not exist.
    pub replaces: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Part {
    /// From zero.
    pub index: usize,
    pub bytes: Range<u64>,
    pub content: PartContent,
}

#[derive(Clone, Debug)]
pub enum PartContent {
    Bytes(Bytes),
    /// The same range of another object.
    Copy {
        key: String,
        tag: String,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Abilities {
    pub copies_parts: bool,
    /// All but the last.
    pub needs_equal_parts: bool,
    pub needs_parts_in_order: bool,
    pub lists_in_order: bool,
}

#[async_trait]
pub trait Store: Send + Sync + 'static {
    fn abilities(&self) -> Abilities;

    /// With `is_shallow`, keys that go on past a slash are given as prefixes.
    async fn list(
        &self,
        prefix: &str,
        is_shallow: bool,
        count_max: usize,
        next: Option<&str>,
    ) -> Result<Page, StoreError>;

    async fn head(&self, key: &str) -> Result<Option<Object>, StoreError>;

    async fn get(&self, key: &str, tag: &str, bytes: Range<u64>) -> Result<Bytes, StoreError>;

    /// Returns the new tag.
    async fn put(&self, to: &Destination, body: Bytes) -> Result<String, StoreError>;

    /// Returns the upload's id.
    async fn begin_upload(&self, to: &Destination) -> Result<String, StoreError>;

    /// Returns a receipt. No reader sees anything yet.
    async fn add_part(
        &self,
        to: &Destination,
        upload: &str,
        part: &Part,
    ) -> Result<String, StoreError>;

    /// Takes the last part, and returns the new tag.
    async fn finish_upload(
        &self,
        to: &Destination,
        upload: &str,
        receipts: &[String],
        last: &Part,
    ) -> Result<String, StoreError>;

    async fn abort_upload(&self, key: &str, upload: &str) -> Result<(), StoreError>;

    async fn delete(&self, key: &str, tag: &str) -> Result<(), StoreError>;
}

pub trait Connector: Send + Sync + 'static {
    /// It makes no request.
    fn connect(&self, settings: &Settings) -> Result<Arc<dyn Store>, StoreError>;
}
