//! The meaning of each FUSE request.

use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use coppice_device::{BLOCK_BYTES, BlockDevice, SECTOR_BYTES};
use fuser::{
    Errno, FallocateFlags, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, INodeNo,
    KernelConfig, LockOwner, OpenFlags, ReplyAttr, ReplyData, ReplyEmpty, ReplyLseek, ReplyOpen,
    ReplyWrite, Request, SetAttr, Whence, WriteFlags,
};
use parking_lot::Mutex;

use crate::bytes;
use crate::requests::{Company, Requests};

const WRITE_BYTES_MAX: u32 = 1 << 20;
/// Of asynchronous requests, such as a VMM's or those of a loop device with direct I/O.
const IN_FLIGHT_MAX: u16 = 64;

pub struct DiskFile<D> {
    requests: Requests<D>,
    /// All but the size, which is the device's.
    attributes: Arc<Mutex<FileAttr>>,
}

impl<D: BlockDevice> DiskFile<D> {
    pub fn new(requests: Requests<D>) -> Self {
        let now = SystemTime::now();
        let attributes = FileAttr {
            ino: INodeNo::ROOT,
            size: 0,
            blocks: 0,
            atime: now,
            mtime: now,
            ctime: now,
            crtime: now,
            kind: FileType::RegularFile,
            perm: 0o600,
            nlink: 1,
            uid: rustix::process::geteuid().as_raw(),
            gid: rustix::process::getegid().as_raw(),
            rdev: 0,
            blksize: BLOCK_BYTES as u32,
            flags: 0,
        };
        Self { requests, attributes: Arc::new(attributes.into()) }
    }

    /// The kernel has checked that the caller may make these changes.
    fn describe(&self, changes: SetAttr, reply: ReplyAttr) {
        let attributes = self.attributes.clone();
        let measure = |device: Arc<D>| async move { Ok(device.size_bytes()) };
        self.requests.run(Company::Any, measure, move |size| match size {
            // A program that truncates takes the rest to be zeroes, and leaves old data standing.
            Ok(size) if changes.size.is_some_and(|new| new != size) => reply.error(Errno::EPERM),
            Ok(size) => {
                let mut file = attributes.lock();
                file.perm = changes.mode.map_or(file.perm, |mode| mode.bits() & 0o666);
                file.uid = changes.uid.unwrap_or(file.uid);
                file.gid = changes.gid.unwrap_or(file.gid);
                // Not kept, because the volume may grow.
                reply.attr(
                    &Duration::ZERO,
                    &FileAttr { size, blocks: size / SECTOR_BYTES, ..*file },
                );
            }
            Err(errno) => reply.error(errno),
        });
    }
}

fn company_of_change(offset: u64, length: u64) -> Company {
    if bytes::is_whole_sectors(offset, length) { Company::Any } else { Company::Alone }
}

fn conclude(reply: ReplyEmpty) -> impl FnOnce(Result<(), Errno>) {
    move |outcome| match outcome {
        Ok(()) => reply.ok(),
        Err(errno) => reply.error(errno),
    }
}

impl<D: BlockDevice> Filesystem for DiskFile<D> {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        config.set_max_write(WRITE_BYTES_MAX).or(Err(io::ErrorKind::InvalidInput))?;
        config.set_max_background(IN_FLIGHT_MAX).or(Err(io::ErrorKind::InvalidInput))?;
        Ok(())
    }

    fn getattr(&self, _: &Request, _: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.describe(SetAttr::default(), reply);
    }

    fn setattr(
        &self,
        _: &Request,
        _: INodeNo,
        changes: SetAttr,
        _: Option<FileHandle>,
        _: bool,
        reply: ReplyAttr,
    ) {
        self.describe(changes, reply);
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        let flags = FopenFlags::FOPEN_DIRECT_IO
            | FopenFlags::FOPEN_PARALLEL_DIRECT_WRITES
            | FopenFlags::FOPEN_NOFLUSH;
        reply.opened(FileHandle(0), flags);
    }

    fn read(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        length: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let reservation = self.requests.reserve(length as usize);
        let read =
            move |device: Arc<D>| async move { bytes::read(&*device, offset, length.into()).await };
        self.requests.run(Company::Any, read, move |outcome| {
            match outcome {
                Ok(data) => reply.data(&data),
                Err(errno) => reply.error(errno),
            }
            drop(reservation);
        });
    }

    fn write(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let (reservation, data) = (self.requests.reserve(data.len()), data.to_vec());
        let company = company_of_change(offset, data.len() as u64);
        let write = move |device: Arc<D>| async move {
            let written = bytes::write(&*device, offset, &data).await?;
            drop((data, reservation));
            // The kernel sends no fsync after an uncached write. O_SYNC and RWF_DSYNC set this too.
            if flags.0 & libc::O_DSYNC != 0 {
                device.flush().await?;
            }
            Ok(written as u32)
        };
        self.requests.run(company, write, move |outcome| match outcome {
            Ok(written) => reply.written(written),
            Err(errno) => reply.error(errno),
        });
    }

    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        let flush = |device: Arc<D>| async move { device.flush().await };
        self.requests.run(Company::Any, flush, conclude(reply));
    }

    fn fallocate(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        length: u64,
        mode: FallocateFlags,
        reply: ReplyEmpty,
    ) {
        // A thin volume cannot set space aside.
        if !mode
            .intersects(FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_ZERO_RANGE)
        {
            return reply.error(Errno::EOPNOTSUPP);
        }
        let keeps_size = mode.contains(FallocateFlags::FALLOC_FL_KEEP_SIZE);
        let zero = move |device: Arc<D>| async move {
            if !keeps_size && offset.saturating_add(length) > device.size_bytes() {
                return Err(coppice_device::DeviceError::OutOfRange);
            }
            bytes::zero(&*device, offset, length).await
        };
        self.requests.run(company_of_change(offset, length), zero, conclude(reply));
    }

    fn lseek(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        whence: Whence,
        reply: ReplyLseek,
    ) {
        let to_data = whence == Whence::Data;
        let seek =
            move |device: Arc<D>| async move { bytes::seek(&*device, offset, to_data).await };
        self.requests.run(Company::Any, seek, move |outcome| match outcome {
            Ok(Some(found)) => reply.offset(found),
            Ok(None) => reply.error(Errno::ENXIO),
            Err(errno) => reply.error(errno),
        });
    }
}
