//! Files as objects, each named by its id in 16 hex digits.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use async_trait::async_trait;
use coppice_disk::{Appender, Disk, FileBuffer, FileId, Reader, Source, Space};
use coppice_runtime::Runtime;
use futures::TryStreamExt;
use object_store::client::HttpError;
use object_store::path::Path;
use object_store::{GetOptions, ObjectStore, ObjectStoreExt};

use crate::error::{cause, to_io};
use crate::upload;

/// Its futures may be polled on any thread.
pub struct ColdDisk {
    pub(crate) objects: Arc<dyn ObjectStore>,
    pub(crate) directory: Path,
    pub(crate) runtime: Runtime,
}

pub(crate) struct Object {
    pub(crate) objects: Arc<dyn ObjectStore>,
    pub(crate) path: Path,
    pub(crate) runtime: Runtime,
}

fn name(file: FileId) -> String {
    format!("{file:016x}")
}

impl ColdDisk {
    fn object(&self, file: FileId) -> Object {
        let path = self.directory.clone().join(name(file));
        Object { objects: self.objects.clone(), path, runtime: self.runtime.clone() }
    }
}

#[async_trait]
impl Disk for ColdDisk {
    async fn create(&self, file: FileId) -> io::Result<Arc<dyn Appender>> {
        Ok(upload::start(self.object(file)))
    }

    async fn open(&self, file: FileId) -> io::Result<Arc<dyn Reader>> {
        Ok(Arc::new(self.object(file)))
    }

    async fn settle(&self, file: FileId) -> io::Result<u64> {
        let object = self.object(file);
        self.runtime.complete(async move { object.size_bytes().await }).await
    }

    async fn truncate(&self, _: FileId, _: u64) -> io::Result<()> {
        Err(io::Error::new(ErrorKind::Unsupported, "an object cannot be shortened"))
    }

    async fn remove(&self, file: FileId) -> io::Result<()> {
        let object = self.object(file);
        self.runtime.complete(async move { object.remove().await }).await
    }

    async fn list(&self) -> io::Result<Vec<FileId>> {
        let (objects, directory) = (self.objects.clone(), self.directory.clone());
        let listing = async move { objects.list_with_delimiter(Some(&directory)).await };
        let listing = self.runtime.complete(listing).await.map_err(to_io)?;
        let names = listing.objects.iter().filter_map(|object| object.location.filename());
        let ours = |text| FileId::from_str_radix(text, 16).ok().filter(|file| name(*file) == text);
        Ok(names.filter_map(ours).collect())
    }

    fn space(&self) -> io::Result<Space> {
        Ok(Space { total_bytes: u64::MAX, available_bytes: u64::MAX })
    }

    /// No unsynced write is ever visible, so none can be lost.
    fn incarnation(&self) -> u128 {
        0
    }
}

impl Object {
    async fn size_bytes(&self) -> io::Result<u64> {
        Ok(self.objects.head(&self.path).await.map_err(to_io)?.size)
    }

    pub(crate) async fn remove(&self) -> io::Result<()> {
        match self.objects.delete(&self.path).await {
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            outcome => outcome.map_err(to_io),
        }
    }

    async fn fetch(&self, offset: u64, length: usize) -> io::Result<FileBuffer> {
        if length == 0 {
            return Ok(FileBuffer::new(offset, 0));
        }
        let range = offset..offset.saturating_add(length as u64);
        let options = GetOptions::new().with_range(Some(range));
        let reply = match self.objects.get_opts(&self.path, options).await {
            Ok(reply) => reply,
            Err(error) => {
                // A range that starts past the end is refused, with no error type of its own.
                let refused = matches!(error, object_store::Error::Generic { .. })
                    && cause::<HttpError>(&error).is_none();
                if refused && self.size_bytes().await? <= offset {
                    return Ok(FileBuffer::new(offset, 0));
                }
                return Err(to_io(error));
            }
        };
        let expected_bytes = reply.meta.size.saturating_sub(offset).min(length as u64);
        let mut buffer = FileBuffer::new(offset, expected_bytes as usize);
        let wrong_length = || {
            let text = format!("the cold store sent the wrong number of bytes of {}", self.path);
            io::Error::new(ErrorKind::ConnectionAborted, text)
        };
        let (mut unfilled, mut chunks) = (&mut buffer[..], reply.into_stream());
        while let Some(chunk) = chunks.try_next().await.map_err(to_io)? {
            let target = unfilled.split_off_mut(..chunk.len()).ok_or_else(wrong_length)?;
            target.copy_from_slice(&chunk);
        }
        if unfilled.is_empty() { Ok(buffer) } else { Err(wrong_length()) }
    }
}

#[async_trait]
impl Reader for Object {
    fn read_now(&self, _: u64, _: &mut [u8]) -> bool {
        false
    }

    async fn read(
        self: Arc<Self>,
        offset: u64,
        length: usize,
        _: Source,
    ) -> io::Result<FileBuffer> {
        let object = self.clone();
        let (mut caller, outcome) = tokio::sync::oneshot::channel();
        // A read that nobody waits for ends, so a stalled store cannot make them pile up.
        self.runtime.spawn(async move {
            tokio::select! {
                fetched = object.fetch(offset, length) => drop(caller.send(fetched)),
                () = caller.closed() => {}
            }
        });
        outcome.await.map_err(io::Error::other)?
    }

    /// There is no cache at this level.
    fn prefetch(&self, _: u64, _: u64) {}
}
