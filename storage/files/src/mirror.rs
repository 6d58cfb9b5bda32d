//! The seam to the user's bucket, for a volume whose files come from one.
//!
//! A mirror fills and changes the tree on its own, so no mount of such a volume runs ahead.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use coppice_posix::Operation;
use coppice_volume::VolumeError;
use coppice_volume::keyed::{Changes, Found, Key, View, Writer};

use crate::protocol::Fetch;
use crate::{FilesError, Owner};

#[async_trait]
pub trait Mirrors: Send + Sync {
    /// It makes no request to the bucket.
    async fn open(&self, owner: &Arc<Owner>, source: u64) -> Result<Arc<dyn Mirror>, FilesError>;
}

/// The methods that take no view or writer may wait for the bucket, so their callers must hold none.
#[async_trait]
pub trait Mirror: Any + Send + Sync {
    /// Brings a directory's entries into the tree.
    async fn reveal(&self, directory: u64) -> Result<(), FilesError>;

    /// Whether [`Self::reveal`] would do nothing.
    fn is_revealed(&self, directory: u64) -> bool;

    /// For a gateway: refuses a change, or one that adds a key of this length.
    async fn admit_write(&self, new_key_bytes: Option<usize>) -> Result<(), FilesError>;

    /// Brings all of a file's bytes into the log, so that its runs can be shared.
    async fn localise(&self, inode: u64) -> Result<(), FilesError>;

    /// The content type and user metadata that only a file's object has, as S3's headers.
    async fn headers(&self, inode: u64) -> Result<Option<Vec<(String, String)>>, FilesError>;

    async fn prepare_fetch(&self, fetch: &Fetch) -> Result<(), FilesError>;

    /// Makes a page fit for a mount's cache. Returns, in order, the keys that it says nothing of.
    async fn screen(
        &self,
        view: &View<'_>,
        fetch: &Fetch,
        found: &mut Found,
    ) -> Result<Vec<Range<Key>>, VolumeError>;

    /// Brings in what an operation depends on, or refuses it.
    async fn prepare(&self, operation: &Operation) -> Result<(), FilesError>;

    /// Adds to a transaction what must be written back because of it.
    async fn note(&self, before: &Writer<'_>, changes: &mut Changes) -> Result<(), VolumeError>;

    /// Like [`Owner::read`].
    async fn read(&self, inode: u64, bytes: Range<u64>) -> Result<Vec<Bytes>, FilesError>;

    /// Starts what is due. It is called about once a second.
    fn tend(&self);

    /// Whether the volume must stay open, as the bucket lacks some of its writes.
    async fn is_behind(&self) -> Result<bool, VolumeError>;
}
