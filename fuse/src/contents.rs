//! Requests about open files.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use coppice_files::protocol::join;
use coppice_mount::{Kernel, Stale};
use coppice_posix::{AttributeChange, NewInode, Operation, Outcome, Site, query};
use fuser::{Errno, FallocateFlags, FileHandle, FopenFlags, OpenFlags, WriteFlags};

use crate::FileSystem;
use crate::directories::Entry;
use crate::translate::{Answer, Fault};

pub static NEXT_HANDLE: AtomicU64 = AtomicU64::new(1);

/// What the kernel would ask for with its first read.
const FILLED_BYTES_MAX: u64 = 128 << 10;

pub type Opened = (FileHandle, FopenFlags);

/// An open that counts from its arrival, however long it is held back: then the owner is not told
/// that nobody has the file open, and no pages are stored under a read that follows the answer.
pub struct Opening {
    file_system: Arc<FileSystem>,
    inode: u64,
    has_succeeded: bool,
}

impl Drop for Opening {
    fn drop(&mut self) {
        if !self.has_succeeded {
            self.file_system.caches.closed(self.inode);
        }
    }
}

impl FileSystem {
    fn handle(&self, inode: u64, OpenFlags(flags): OpenFlags) -> Opened {
        let mut how = FopenFlags::FOPEN_KEEP_CACHE;
        // Through the cache the kernel splits an append at a page's end, and copies all once more.
        let only_writes = flags & libc::O_ACCMODE == libc::O_WRONLY;
        if only_writes && self.direct_writes_drop_pages.load(Ordering::Relaxed)
            || flags & libc::O_APPEND != 0
        {
            how |= FopenFlags::FOPEN_DIRECT_IO;
        }
        // Closing matters only to locks, and a request for each close would halve the speed of a search.
        if flags & libc::O_ACCMODE == libc::O_RDONLY
            && !self.caches.holders.lock().has_any_on(inode)
        {
            how |= FopenFlags::FOPEN_NOFLUSH;
        }
        (FileHandle(NEXT_HANDLE.fetch_add(1, Ordering::Relaxed)), how)
    }

    /// Only for the thread that takes the kernel's requests.
    pub fn begin_open(self: &Arc<Self>, inode: u64, flags: OpenFlags) -> Opening {
        self.fill_pages(inode, flags);
        self.caches.opened(inode);
        Opening { file_system: self.clone(), inode, has_succeeded: false }
    }

    /// Saves a small file's reader the request for its contents.
    fn fill_pages(&self, inode: u64, OpenFlags(flags): OpenFlags) {
        if flags & (libc::O_ACCMODE | libc::O_TRUNC | libc::O_DIRECT) == libc::O_RDONLY
            && !self.is_in_guest
        {
            let stamp = self.session.stamp();
            let contents = || self.session.read_whole_now(inode, FILLED_BYTES_MAX).map(join);
            self.caches.fill_unopened(inode, contents, || self.trust(stamp).is_delegated);
        }
    }

    pub async fn open(
        &self,
        mut opening: Opening,
        flags: OpenFlags,
        clears_set_id: bool,
    ) -> Answer<Opened> {
        let inode = opening.inode;
        if self.caches.is_doomed(inode, &query::inode(&self.session, inode).await?) {
            // The kernel then looks the path up again.
            return Err(Fault(Errno::ESTALE));
        }
        if flags.0 & libc::O_TRUNC != 0 {
            let change = AttributeChange { size: Some(0), clears_set_id, ..Default::default() };
            self.operate(Operation::SetAttributes { inode, change }).await?;
        }
        opening.has_succeeded = true;
        Ok(self.handle(inode, flags))
    }

    /// Without a name it makes an orphan.
    pub async fn create(
        &self,
        directory: u64,
        site: Option<Site>,
        new: NewInode,
        flags: OpenFlags,
    ) -> Answer<(Entry, Opened)> {
        let _creation = site.is_none().then(|| self.caches.creation());
        let operation = match site {
            Some(site) => Operation::Create { site, new },
            None => Operation::CreateUnnamed { directory, new },
        };
        let entry = self.make(operation).await.map_err(|Fault(errno)| {
            // Another mount was quicker. The kernel then looks again, and opens that file.
            let is_race = errno == Errno::EEXIST && flags.0 & libc::O_EXCL == 0;
            Fault(if is_race { Errno::ESTALE } else { errno })
        })?;
        self.caches.opened(entry.inode);
        let opened = self.handle(entry.inode, flags);
        Ok((entry, opened))
    }

    pub async fn read(&self, inode: u64, offset: u64, length: u32) -> Answer<Vec<Bytes>> {
        self.caches.used(inode, true);
        Ok(self.session.read(inode, offset..offset.saturating_add(length.into())).await?)
    }

    pub async fn write(
        &self,
        inode: u64,
        offset: u64,
        data: Bytes,
        how: WriteFlags,
        OpenFlags(flags): OpenFlags,
    ) -> Answer<u32> {
        let is_old_kernel = !self.direct_writes_drop_pages.load(Ordering::Relaxed);
        self.caches.used(inode, is_old_kernel || flags & libc::O_ACCMODE != libc::O_WRONLY);
        let is_of_page = how.contains(WriteFlags::FUSE_WRITE_CACHE);
        // The kernel's idea of the end may be another mount's append behind.
        let offset = (is_of_page || flags & libc::O_APPEND == 0).then_some(offset);
        let (length, clears_set_id) =
            (data.len() as u32, how.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID));
        self.session
            .operate(Operation::Write { inode, offset, length, clears_set_id }, data)
            .await?;
        if is_old_kernel && offset.is_none() {
            self.caches.invalidate(Stale::Inodes(vec![inode])).await;
        }
        // The kernel sends no fsync after a write that bypasses its cache.
        if flags & libc::O_DSYNC != 0 && !is_of_page {
            self.session.sync().await?;
        }
        Ok(length)
    }

    pub async fn allocate(
        &self,
        inode: u64,
        offset: u64,
        length: u64,
        mode: FallocateFlags,
        clears_set_id: bool,
    ) -> Answer<()> {
        let punching = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_ZERO_RANGE;
        if !(punching | FallocateFlags::FALLOC_FL_KEEP_SIZE).contains(mode) {
            return Err(Fault(Errno::EOPNOTSUPP));
        }
        let (punches, grows) =
            (mode.intersects(punching), !mode.contains(FallocateFlags::FALLOC_FL_KEEP_SIZE));
        let bytes = offset..offset.saturating_add(length);
        self.operate(Operation::Allocate { inode, bytes, punches, grows, clears_set_id })
            .await
            .map(drop)
    }

    /// Programs take a short count for the end less often than they should, so it copies all.
    pub async fn copy(
        &self,
        (from, start): (u64, u64),
        (to, offset): (u64, u64),
        length: u64,
        clears_set_id: bool,
    ) -> Answer<u64> {
        let length =
            length.min(query::inode(&self.session, from).await?.size.saturating_sub(start));
        let mut copied = 0;
        while copied < length {
            let (bytes, offset) = (start + copied..start + length, offset.saturating_add(copied));
            match self.operate(Operation::Copy { from, bytes, to, offset, clears_set_id }).await {
                Ok(Outcome::CopiedBytes(count @ 1..)) => copied += count,
                Err(fault) if copied == 0 => return Err(fault),
                _ => break,
            }
        }
        Ok(copied)
    }
}
