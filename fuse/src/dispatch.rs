//! From each of the kernel's requests to the work that answers it.

use std::ffi::OsStr;
use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use coppice_posix::{
    AttributeChange, FileKind, LockFamily, NAME_BYTES_MAX, NewInode, Operation, RenameMode, Site,
    Time, XattrMode, query,
};
use coppice_volume::keyed::{Blob, RUN_BYTES_MAX};
use fuser::*;

use crate::contents::Opened;
use crate::directories::Entry;
use crate::locks::{WHOLE_FILE, lock};
use crate::requests::{Kind, Requests};
use crate::translate::{Fault, file_kind};
use crate::{CONTROL_ATTRIBUTE, FileSystem};

const BLOCK_BYTES: u32 = 4096;
const BACKGROUND_REQUESTS_MAX: u16 = 64;
/// There is no limit, but programs want to see room.
const INODES: u64 = 1 << 40;

/// Runs `$work` with the file system as `$fs`, and on success answers with `$answer`.
macro_rules! serve {
    ($self:ident, $kind:ident, $request:ident, $reply:ident, |$fs:ident| $work:expr, |$value:pat_param| $answer:expr) => {{
        let $fs = $self.file_system.clone();
        $self.requests.run(
            $request.request_id(),
            Kind::$kind,
            async move { Ok($work) },
            move |done| match done {
                Ok($value) => $answer,
                Err(errno) => $reply.error(errno),
            },
        )
    }};
}

pub struct Dispatcher {
    file_system: Arc<FileSystem>,
    requests: Requests,
}

fn send_entry(reply: ReplyEntry, Entry { attributes, timeouts, .. }: Entry) {
    reply.entry_with_ttls(&timeouts.0, &timeouts.1, &attributes, Generation(0));
}

fn send_created(
    reply: ReplyCreate,
    (Entry { attributes, timeouts, .. }, (handle, how)): (Entry, Opened),
) {
    reply.created_with_ttls(&timeouts.0, &timeouts.1, &attributes, Generation(0), handle, how);
}

/// A size of zero asks how much there is.
fn send_xattr(reply: ReplyXattr, size: u32, bytes: &[u8]) {
    match size as usize {
        0 => reply.size(bytes.len() as u32),
        room if room < bytes.len() => reply.error(Errno::ERANGE),
        _ => reply.data(bytes),
    }
}

fn new_inode(kind: FileKind, mode: Mode, Owner { uid, gid, .. }: Owner) -> NewInode {
    NewInode { kind, permissions: mode.bits(), uid, gid, device: 0, target: Blob::default() }
}

/// The kernel does not say for every request whether the caller may keep set-id bits.
fn clears_set_id(request: &Request) -> bool {
    request.uid() != Some(0)
}

impl Dispatcher {
    pub fn new(file_system: Arc<FileSystem>) -> io::Result<Self> {
        Ok(Self { requests: Requests::new(file_system.session.clone())?, file_system })
    }

    pub fn device(&self) -> Arc<OnceLock<OwnedFd>> {
        self.requests.device.clone()
    }

    fn inode(&self, node: INodeNo) -> u64 {
        self.file_system.numbering.inode(node)
    }

    fn site(&self, parent: INodeNo, name: &OsStr) -> Site {
        Site::new(self.inode(parent), name.as_bytes())
    }

    fn make(&self, request: &Request, operation: Operation, reply: ReplyEntry) {
        serve!(self, Change, request, reply, |fs| fs.make(operation).await?, |entry| send_entry(
            reply, entry
        ));
    }

    fn operate(&self, request: &Request, operation: Operation, reply: ReplyEmpty) {
        serve!(self, Change, request, reply, |fs| fs.operate(operation).await?, |_| reply.ok());
    }

    fn sync(&self, request: &Request, reply: ReplyEmpty) {
        serve!(self, Read, request, reply, |fs| fs.session.sync().await?, |()| reply.ok());
    }

    fn lock(
        &self,
        request: &Request,
        node: INodeNo,
        handle: FileHandle,
        lock: coppice_posix::Lock,
        waits: bool,
        reply: ReplyEmpty,
    ) {
        let (inode, interrupt) =
            (self.inode(node), waits.then(|| self.requests.interrupt_of(request.request_id())));
        serve!(
            self,
            Change,
            request,
            reply,
            |fs| fs.lock(inode, handle, lock, interrupt).await?,
            |()| { reply.ok() }
        );
    }
}

impl Filesystem for Dispatcher {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // Only with the first does the kernel heed a timeout before it reads from its pages.
        let mut needed = InitFlags::FUSE_AUTO_INVAL_DATA
            | InitFlags::FUSE_NO_OPENDIR_SUPPORT
            | InitFlags::FUSE_NO_OPEN_SUPPORT;
        if !self.file_system.options.is_frozen {
            needed |= InitFlags::FUSE_POSIX_LOCKS
                | InitFlags::FUSE_FLOCK_LOCKS
                | InitFlags::FUSE_ATOMIC_O_TRUNC;
        }
        let welcome = InitFlags::FUSE_DO_READDIRPLUS
            | InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_CACHE_SYMLINKS
            | InitFlags::FUSE_HANDLE_KILLPRIV_V2
            | InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP
            | InitFlags::FUSE_HAS_SYNCFS;
        // It came with Linux 6.6, as did dropping the pages that a direct write covers.
        let is_recent = config.capabilities().contains(InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP);
        self.file_system.direct_writes_drop_pages.store(is_recent, Ordering::Relaxed);
        let added = config.add_capabilities(needed | welcome & config.capabilities());
        added.map_err(|lacking| io::Error::other(format!("the kernel lacks {lacking:?}")))?;
        // Both are within what fuser allows.
        _ = config.set_max_write(RUN_BYTES_MAX as u32);
        _ = config.set_max_background(BACKGROUND_REQUESTS_MAX);
        Ok(())
    }

    fn interrupt(&self, _: &Request, id: RequestId) -> Result<(), Errno> {
        self.requests.interrupt(id)
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let site = self.site(parent, name);
        serve!(self, Read, request, reply, |fs| fs.look_up(site).await?, |entry| send_entry(
            reply, entry
        ));
    }

    fn forget(&self, _: &Request, node: INodeNo, lookups: u64) {
        self.file_system.caches.forget(self.inode(node), lookups);
        self.requests.await_next();
    }

    fn batch_forget(&self, _: &Request, nodes: &[Forget]) {
        nodes.iter().for_each(|node| {
            self.file_system.caches.forget(self.inode(node.ino()), node.nlookup())
        });
    }

    fn getattr(&self, request: &Request, node: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let inode = self.inode(node);
        serve!(self, Read, request, reply, |fs| fs.attributes(inode).await?, |(time, found)| reply
            .attr(&time, &found));
    }

    fn setattr(
        &self,
        request: &Request,
        node: INodeNo,
        set: SetAttr,
        _: Option<FileHandle>,
        clears_set_id: bool,
        reply: ReplyAttr,
    ) {
        let time = |time| match time {
            TimeOrNow::SpecificTime(time) => Time::from(time),
            TimeOrNow::Now => self.file_system.session.runtime().now().into(),
        };
        let (inode, SetAttr { uid, gid, size, .. }) = (self.inode(node), set);
        let (permissions, accessed, modified) =
            (set.mode.map(|mode| mode.bits()), set.atime.map(time), set.mtime.map(time));
        let change =
            AttributeChange { permissions, uid, gid, size, accessed, modified, clears_set_id };
        let operation = Operation::SetAttributes { inode, change };
        serve!(
            self,
            Change,
            request,
            reply,
            |fs| {
                fs.operate(operation).await?;
                fs.attributes(inode).await?
            },
            |(time, found)| reply.attr(&time, &found)
        );
    }

    fn readlink(&self, request: &Request, node: INodeNo, reply: ReplyData) {
        let inode = self.inode(node);
        serve!(
            self,
            Read,
            request,
            reply,
            |fs| query::target(&fs.session, inode).await?,
            |target| reply.data(&target)
        );
    }

    fn mknod(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        kind: FileType,
        mode: Mode,
        _: Mode,
        device: u32,
        owner: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        let new = NewInode { device, ..new_inode(file_kind(kind), mode, owner) };
        self.make(request, Operation::Create { site: self.site(parent, name), new }, reply);
    }

    fn mkdir(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: Mode,
        _: Mode,
        owner: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        let new = new_inode(FileKind::Directory, mode, owner);
        self.make(request, Operation::Create { site: self.site(parent, name), new }, reply);
    }

    fn symlink(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        owner: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        let link = new_inode(FileKind::Symlink, Mode::from_bits_truncate(0o777), owner);
        let new = NewInode { target: target.as_os_str().as_bytes().into(), ..link };
        self.make(request, Operation::Create { site: self.site(parent, name), new }, reply);
    }

    fn link(
        &self,
        request: &Request,
        node: INodeNo,
        parent: INodeNo,
        name: &OsStr,
        reply: ReplyEntry,
    ) {
        self.make(
            request,
            Operation::Link { inode: self.inode(node), site: self.site(parent, name) },
            reply,
        );
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.operate(
            request,
            Operation::Unlink { site: self.site(parent, name), is_directory: false },
            reply,
        );
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.operate(
            request,
            Operation::Unlink { site: self.site(parent, name), is_directory: true },
            reply,
        );
    }

    fn rename(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let may_replace = !flags.contains(RenameFlags::RENAME_NOREPLACE);
        let mode = match flags {
            _ if flags.contains(RenameFlags::RENAME_EXCHANGE) => RenameMode::Exchange,
            _ if flags.contains(RenameFlags::RENAME_WHITEOUT) => {
                RenameMode::Whiteout { may_replace }
            }
            _ if may_replace => RenameMode::Replace,
            _ => RenameMode::NoReplace,
        };
        let (from, to) = (self.site(parent, name), self.site(new_parent, new_name));
        let operation = Operation::Rename { from: from.clone(), to: to.clone(), mode };
        serve!(
            self,
            Change,
            request,
            reply,
            |fs| fs.operate(operation).await.map(|_| fs.caches.renamed([from, to]))?,
            |()| reply.ok()
        );
    }

    fn open(
        &self,
        request: &Request,
        node: INodeNo,
        flags: OpenFlags,
        clears_set_id: bool,
        reply: ReplyOpen,
    ) {
        if self.file_system.options.is_frozen {
            // The kernel then opens files by itself from now on.
            return reply.error(Errno::ENOSYS);
        }
        let opening = self.file_system.begin_open(self.inode(node), flags);
        serve!(
            self,
            Change,
            request,
            reply,
            |fs| fs.open(opening, flags, clears_set_id).await?,
            |(handle, how)| { reply.opened(handle, how) }
        );
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: Mode,
        _: Mode,
        flags: OpenFlags,
        _: bool,
        owner: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyCreate,
    ) {
        let (site, new) = (self.site(parent, name), new_inode(FileKind::File, mode, owner));
        serve!(
            self,
            Change,
            request,
            reply,
            |fs| fs.create(site.directory, Some(site), new, flags).await?,
            |made| send_created(reply, made)
        );
    }

    fn tmpfile(
        &self,
        request: &Request,
        parent: INodeNo,
        mode: Mode,
        _: Mode,
        flags: OpenFlags,
        _: bool,
        owner: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyCreate,
    ) {
        let (directory, new) = (self.inode(parent), new_inode(FileKind::File, mode, owner));
        serve!(
            self,
            Change,
            request,
            reply,
            |fs| fs.create(directory, None, new, flags).await?,
            |made| { send_created(reply, made) }
        );
    }

    fn read(
        &self,
        request: &Request,
        node: INodeNo,
        _: FileHandle,
        offset: u64,
        length: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let inode = self.inode(node);
        serve!(self, Read, request, reply, |fs| fs.read(inode, offset, length).await?, |parts| {
            match &parts[..] {
                [] | [_] | [_, _] => reply
                    .data_vectored(&Vec::from_iter(parts.iter().map(|part| IoSlice::new(part)))),
                // One write takes only so many.
                many => reply.data(&many.concat()),
            }
        });
    }

    fn write(
        &self,
        request: &Request,
        node: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        how: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let (inode, data) = (self.inode(node), Bytes::copy_from_slice(data));
        serve!(
            self,
            Change,
            request,
            reply,
            |fs| fs.write(inode, offset, data, how, flags).await?,
            |count| reply.written(count)
        );
    }

    fn flush(
        &self,
        request: &Request,
        node: INodeNo,
        _: FileHandle,
        owner: LockOwner,
        reply: ReplyEmpty,
    ) {
        if self.file_system.options.is_frozen {
            return reply.error(Errno::ENOSYS);
        }
        let inode = self.inode(node);
        serve!(self, Close, request, reply, |fs| fs.flush(inode, owner).await?, |()| reply.ok());
    }

    fn release(
        &self,
        request: &Request,
        node: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let inode = self.inode(node);
        serve!(self, Close, request, reply, |fs| fs.release(inode, handle).await?, |()| reply.ok());
    }

    fn fsync(&self, request: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        self.sync(request, reply);
    }

    fn fsyncdir(&self, request: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        self.sync(request, reply);
    }

    fn syncfs(&self, request: &Request, _: INodeNo, reply: ReplyEmpty) {
        self.sync(request, reply);
    }

    /// A listing needs no state, so the kernel may open directories by itself and cache them.
    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        reply.error(Errno::ENOSYS);
    }

    fn readdirplus(
        &self,
        request: &Request,
        node: INodeNo,
        _: FileHandle,
        offset: u64,
        reply: ReplyDirectoryPlus,
    ) {
        let (inode, room, filler) =
            (self.inode(node), reply.remaining_capacity(), self.file_system.clone());
        serve!(
            self,
            Read,
            request,
            reply,
            |fs| fs.list_with_inodes(inode, offset, room).await?,
            |listing| filler.fill_listing(listing, reply)
        );
    }

    fn statfs(&self, request: &Request, _: INodeNo, reply: ReplyStatfs) {
        serve!(self, Read, request, reply, |fs| fs.session.space().await?, |space| {
            let [used, spare] =
                [space.used_bytes, space.spare_bytes].map(|bytes| bytes / u64::from(BLOCK_BYTES));
            reply.statfs(
                used + spare,
                spare,
                spare,
                INODES,
                INODES,
                BLOCK_BYTES,
                NAME_BYTES_MAX as u32,
                BLOCK_BYTES,
            )
        });
    }

    fn setxattr(
        &self,
        request: &Request,
        node: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: XattrFlags,
        _: u32,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let mode = match flags {
            _ if flags.contains(XattrFlags::XATTR_CREATE) => XattrMode::Create,
            _ if flags.contains(XattrFlags::XATTR_REPLACE) => XattrMode::Replace,
            _ => XattrMode::Any,
        };
        let (inode, name, value) = (self.inode(node), name.as_bytes().into(), Some(value.into()));
        self.operate(request, Operation::SetXattr { inode, name, value, mode }, reply);
    }

    fn removexattr(&self, request: &Request, node: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let (inode, name) = (self.inode(node), name.as_bytes().into());
        self.operate(
            request,
            Operation::SetXattr { inode, name, value: None, mode: XattrMode::Any },
            reply,
        );
    }

    fn getxattr(
        &self,
        request: &Request,
        node: INodeNo,
        name: &OsStr,
        size: u32,
        reply: ReplyXattr,
    ) {
        if name == CONTROL_ATTRIBUTE {
            return send_xattr(reply, size, self.file_system.options.control.as_bytes());
        }
        let (inode, name) = (self.inode(node), name.as_bytes().into());
        serve!(
            self,
            Read,
            request,
            reply,
            |fs| query::xattr(&fs.session, inode, name).await?,
            |value| { send_xattr(reply, size, &value) }
        );
    }

    fn listxattr(&self, request: &Request, node: INodeNo, size: u32, reply: ReplyXattr) {
        let (inode, is_root) = (self.inode(node), request.uid() == Some(0));
        serve!(
            self,
            Read,
            request,
            reply,
            |fs| query::xattr_names(&fs.session, inode).await?,
            |names| {
                let shown = names.iter().filter(|name| is_root || !name.starts_with(b"trusted."));
                send_xattr(
                    reply,
                    size,
                    &Vec::from_iter(shown.flat_map(|name| name.iter().copied().chain([0]))),
                )
            }
        );
    }

    fn getlk(
        &self,
        request: &Request,
        node: INodeNo,
        _: FileHandle,
        owner: LockOwner,
        first: u64,
        last: u64,
        kind: LockType,
        reply: ReplyLock,
    ) {
        let (inode, lock) =
            (self.inode(node), lock(LockFamily::Fcntl, owner, (first, last), kind, 0));
        serve!(self, Read, request, reply, |fs| fs.obstacle(inode, lock).await?, |(
            first,
            last,
            kind,
            process,
        )| reply
            .locked(first, last, kind, process));
    }

    fn setlk(
        &self,
        request: &Request,
        node: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        first: u64,
        last: u64,
        kind: LockType,
        process: u32,
        waits: bool,
        reply: ReplyEmpty,
    ) {
        self.lock(
            request,
            node,
            handle,
            lock(LockFamily::Fcntl, owner, (first, last), kind, process),
            waits,
            reply,
        );
    }

    fn flock(
        &self,
        request: &Request,
        node: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        kind: LockType,
        process: u32,
        waits: bool,
        reply: ReplyEmpty,
    ) {
        self.lock(
            request,
            node,
            handle,
            lock(LockFamily::Flock, owner, WHOLE_FILE, kind, process),
            waits,
            reply,
        );
    }

    fn fallocate(
        &self,
        request: &Request,
        node: INodeNo,
        _: FileHandle,
        offset: u64,
        length: u64,
        mode: FallocateFlags,
        reply: ReplyEmpty,
    ) {
        let (inode, clears) = (self.inode(node), clears_set_id(request));
        serve!(
            self,
            Change,
            request,
            reply,
            |fs| fs.allocate(inode, offset, length, mode, clears).await?,
            |()| reply.ok()
        );
    }

    fn lseek(
        &self,
        request: &Request,
        node: INodeNo,
        _: FileHandle,
        offset: u64,
        whence: Whence,
        reply: ReplyLseek,
    ) {
        let (inode, wants_hole) = (self.inode(node), whence == Whence::Hole);
        serve!(
            self,
            Read,
            request,
            reply,
            |fs| query::seek(&fs.session, inode, offset, wants_hole)
                .await?
                .ok_or(Fault(Errno::ENXIO))?,
            |found| reply.offset(found)
        );
    }

    fn copy_file_range(
        &self,
        request: &Request,
        from: INodeNo,
        _: FileHandle,
        start: u64,
        to: INodeNo,
        _: FileHandle,
        offset: u64,
        length: u64,
        _: CopyFileRangeFlags,
        reply: ReplyCopyFileRange,
    ) {
        let (from, to, clears) =
            ((self.inode(from), start), (self.inode(to), offset), clears_set_id(request));
        serve!(
            self,
            Change,
            request,
            reply,
            |fs| fs.copy(from, to, length, clears).await?,
            |count| reply.copied(count)
        );
    }
}
