//! The engine's seam to a disk: a flat set of append-only files.

mod buffer;
mod local;

use std::io;
use std::sync::Arc;

use async_trait::async_trait;

pub use buffer::FileBuffer;
pub use local::LocalDisk;

/// Names one physical file. Never reused.
pub type FileId = u64;

/// Told how an append ended.
pub type AppendDone = Box<dyn FnOnce(io::Result<()>) + Send>;

#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub total_bytes: u64,
    pub available_bytes: u64,
}

/// Where a read may be answered from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Cache,
    /// Shows what would survive a power cut, and leaves the cache as it is.
    Device,
}

#[async_trait]
pub trait Disk: Send + Sync + 'static {
    /// Makes an empty file whose name is durable.
    async fn create(&self, file: FileId) -> io::Result<Arc<dyn Appender>>;

    async fn open(&self, file: FileId) -> io::Result<Arc<dyn Reader>>;

    /// Syncs a file whose appender is gone, and returns its length.
    async fn settle(&self, file: FileId) -> io::Result<u64>;

    /// Frees what lies past `length`. A crash may undo it.
    async fn truncate(&self, file: FileId, length: u64) -> io::Result<()>;

    /// Succeeds if the file is already gone. A crash may undo it.
    async fn remove(&self, file: FileId) -> io::Result<()>;

    async fn list(&self) -> io::Result<Vec<FileId>>;

    fn space(&self) -> io::Result<Space>;

    /// Differs from an earlier value if unsynced writes may have been lost since then.
    fn incarnation(&self) -> u128;
}

/// The one writer of a file. The file may run on in zeroes past what was appended.
#[async_trait]
pub trait Appender: Send + Sync + 'static {
    /// Starts to write `buffer`, which begins where the previous one ended.
    ///
    /// `done` is called, in the order of the appends and possibly before this returns, once the
    /// bytes can be read and would survive the death of the process. After one append has failed
    /// all later ones fail.
    fn append(self: Arc<Self>, buffer: FileBuffer, done: AppendDone);

    /// Makes durable every append that is done. Once a sync has failed all later ones fail, even if
    /// nobody waited for the first.
    async fn sync(self: Arc<Self>) -> io::Result<()>;
}

#[async_trait]
pub trait Reader: Send + Sync + 'static {
    /// Fills `buffer` if that takes no waiting.
    fn read_now(&self, offset: u64, buffer: &mut [u8]) -> bool;

    /// Returns fewer bytes only at the end of the file.
    async fn read(
        self: Arc<Self>,
        offset: u64,
        length: usize,
        source: Source,
    ) -> io::Result<FileBuffer>;

    /// Starts to bring a range into the cache.
    fn prefetch(&self, offset: u64, length: u64);
}
