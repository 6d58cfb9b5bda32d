//! Between the volume's terms and the kernel's. Errors become numbers here and nowhere else.

use coppice_mount::MountError;
use coppice_posix::{FileKind, Inode, Refusal, UNOWNED};
use fuser::{Errno, FileAttr, FileType, INodeNo};

/// Programs size their buffers by it, and each request has a fixed cost.
const PREFERRED_IO_BYTES: u32 = 128 << 10;
const DIRECTORY_BYTES: u64 = 4096;

const KINDS: [(FileKind, FileType); 7] = [
    (FileKind::File, FileType::RegularFile),
    (FileKind::Directory, FileType::Directory),
    (FileKind::Symlink, FileType::Symlink),
    (FileKind::Fifo, FileType::NamedPipe),
    (FileKind::Socket, FileType::Socket),
    (FileKind::CharacterDevice, FileType::CharDevice),
    (FileKind::BlockDevice, FileType::BlockDevice),
];

pub fn file_type(kind: FileKind) -> FileType {
    KINDS.iter().find(|pair| pair.0 == kind).map_or(FileType::RegularFile, |pair| pair.1)
}

pub fn file_kind(file_type: FileType) -> FileKind {
    KINDS.iter().find(|pair| pair.1 == file_type).map_or(FileKind::File, |pair| pair.0)
}

/// The kernel calls a mount's root 1, so a subtree's root and the volume's trade numbers.
#[derive(Clone, Copy)]
pub struct Numbering {
    pub root: u64,
    /// Who owns what is [`UNOWNED`].
    user: (u32, u32),
}

impl Numbering {
    pub fn new(root: u64, is_in_guest: bool) -> Self {
        let user = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        Self { root, user: if is_in_guest { (0, 0) } else { user } }
    }

    pub fn inode(self, INodeNo(node): INodeNo) -> u64 {
        match node {
            1 => self.root,
            _ if node == self.root => 1,
            _ => node,
        }
    }

    pub fn node(self, inode: u64) -> INodeNo {
        INodeNo(self.inode(INodeNo(inode)))
    }

    pub fn attributes(self, number: u64, inode: &Inode) -> FileAttr {
        let (size, data_bytes) = if inode.is_directory() {
            (DIRECTORY_BYTES, DIRECTORY_BYTES)
        } else {
            (inode.size, inode.data_bytes)
        };
        let or_own = |id, own| if id == UNOWNED { own } else { id };
        FileAttr {
            ino: self.node(number),
            size,
            blocks: data_bytes.div_ceil(4096) * 8,
            atime: inode.accessed.into(),
            mtime: inode.modified.into(),
            ctime: inode.changed.into(),
            crtime: inode.born.into(),
            kind: file_type(inode.kind),
            perm: inode.permissions,
            nlink: inode.links,
            uid: or_own(inode.uid, self.user.0),
            gid: or_own(inode.gid, self.user.1),
            rdev: inode.device,
            blksize: PREFERRED_IO_BYTES,
            flags: 0,
        }
    }
}

/// An error as the kernel wants it.
pub struct Fault(pub Errno);

impl<E: Into<MountError>> From<E> for Fault {
    fn from(error: E) -> Self {
        let MountError::Refused(refusal) = error.into() else { return Self(Errno::EIO) };
        Self(Errno::from_i32(match refusal {
            Refusal::NotFound => libc::ENOENT,
            Refusal::Exists => libc::EEXIST,
            Refusal::NotDirectory => libc::ENOTDIR,
            Refusal::IsDirectory => libc::EISDIR,
            Refusal::NotEmpty => libc::ENOTEMPTY,
            Refusal::NameTooLong => libc::ENAMETOOLONG,
            Refusal::Invalid => libc::EINVAL,
            Refusal::NotPermitted => libc::EPERM,
            Refusal::Stale | Refusal::ObjectChanged => libc::ESTALE,
            Refusal::FileTooLarge => libc::EFBIG,
            Refusal::TooManyLinks => libc::EMLINK,
            Refusal::NoAttribute => libc::ENODATA,
            Refusal::NoRoomForAttribute | Refusal::NoSpace | Refusal::BucketBehind => libc::ENOSPC,
            Refusal::Unsupported => libc::EOPNOTSUPP,
            Refusal::Locked => libc::EAGAIN,
            Refusal::TooManyLocks => libc::ENOLCK,
            Refusal::Damaged | Refusal::BucketFailed => libc::EIO,
            Refusal::ReadOnlyBucket => libc::EROFS,
        }))
    }
}

pub type Answer<T> = Result<T, Fault>;
