//! A directory on a local file system.

mod appender;
mod incarnation;
mod reader;
mod warmer;

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use coppice_runtime::Runtime;
use rustix::fs::OFlags;

use crate::buffer::PAGE_BYTES;
use crate::{Appender, Disk, FileId, Reader, Space};
use appender::LocalAppender;
use reader::LocalReader;
use warmer::Warmer;

pub struct LocalDisk {
    path: PathBuf,
    directory: Arc<File>,
    incarnation: u128,
    warmer: Arc<Warmer>,
    runtime: Runtime,
}

impl LocalDisk {
    /// `path` must exist.
    pub fn open(path: &Path, runtime: Runtime) -> io::Result<Self> {
        let directory = File::open(path)?;
        let incarnation = incarnation::identify(&directory, &runtime)?;
        let (directory, warmer) = (Arc::new(directory), Warmer::new(runtime.clone()));
        Ok(Self { path: path.to_owned(), directory, incarnation, warmer, runtime })
    }

    fn path_of(&self, file: FileId) -> PathBuf {
        self.path.join(format!("{file:016x}"))
    }
}

/// Opens past the page cache, on file systems that can.
fn open_direct(path: &Path, options: &OpenOptions) -> io::Result<File> {
    match options.clone().custom_flags(OFlags::DIRECT.bits() as i32).open(path) {
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => options.open(path),
        opened => opened,
    }
}

#[async_trait]
impl Disk for LocalDisk {
    async fn create(&self, file: FileId) -> io::Result<Arc<dyn Appender>> {
        let (path, directory) = (self.path_of(file), self.directory.clone());
        let create = move || {
            let cached = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
            let direct = open_direct(&path, File::options().write(true))?;
            // Without a journal, a synced directory may name an inode that was never written.
            cached.sync_all()?;
            directory.sync_all()?;
            io::Result::Ok((cached, direct))
        };
        let (cached, direct) = self.runtime.blocking(create).await?;
        Ok(Arc::new(LocalAppender::new(
            file,
            cached,
            direct,
            self.warmer.clone(),
            self.runtime.clone(),
        )))
    }

    async fn open(&self, file: FileId) -> io::Result<Arc<dyn Reader>> {
        let (path, warmer, runtime) =
            (self.path_of(file), self.warmer.clone(), self.runtime.clone());
        Ok(Arc::new(
            self.runtime
                .blocking_briefly(move || LocalReader::open(file, path, warmer, runtime))
                .await?,
        ))
    }

    async fn settle(&self, file: FileId) -> io::Result<u64> {
        let path = self.path_of(file);
        let settle = || {
            let file = File::open(path)?;
            file.sync_data()?;
            Ok(file.metadata()?.len())
        };
        self.runtime.blocking(settle).await
    }

    async fn truncate(&self, file: FileId, length: u64) -> io::Result<()> {
        let path = self.path_of(file);
        // Cutting inside a page would rewrite it.
        let length = length.next_multiple_of(PAGE_BYTES as u64);
        let truncate = move || {
            let file = File::options().write(true).open(path)?;
            if file.metadata()?.len() > length { file.set_len(length) } else { Ok(()) }
        };
        self.runtime.blocking(truncate).await
    }

    async fn remove(&self, file: FileId) -> io::Result<()> {
        let path = self.path_of(file);
        match self.runtime.blocking(|| fs::remove_file(path)).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    async fn list(&self) -> io::Result<Vec<FileId>> {
        let path = self.path.clone();
        let list = || {
            let mut files = Vec::new();
            for entry in fs::read_dir(path)? {
                let name = entry?.file_name();
                let ours = name.to_str().filter(|name| name.len() == 16);
                files.extend(ours.and_then(|name| FileId::from_str_radix(name, 16).ok()));
            }
            Ok(files)
        };
        self.runtime.blocking(list).await
    }

    fn space(&self) -> io::Result<Space> {
        let stats = rustix::fs::fstatvfs(&*self.directory)?;
        Ok(Space {
            total_bytes: stats.f_blocks.saturating_mul(stats.f_frsize),
            available_bytes: stats.f_bavail.saturating_mul(stats.f_frsize),
        })
    }

    fn incarnation(&self) -> u128 {
        self.incarnation
    }
}
