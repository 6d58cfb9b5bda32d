//! The rules of a POSIX file system, written once over an ordered view of keys.
//!
//! A volume's owner runs them on its tree. A mount runs the same code ahead of time on its cache, so
//! an operation's effect must follow from the operation and the view alone. Permissions are for the
//! kernel to check: a token that may write may change all of its volume.

/// Ends an operation with a [`Refusal`] unless a condition holds.
macro_rules! ensure {
    ($condition:expr, $refusal:ident) => {
        if !$condition {
            return Err($crate::Stop::Refused($crate::Refusal::$refusal));
        }
    };
}

mod attributes;
mod contents;
mod diff;
mod error;
mod guard;
mod inode;
pub mod layout;
mod locks;
mod names;
mod operation;
pub mod query;

pub use attributes::{AttributeChange, XATTR_BYTES_MAX, XattrMode};
pub use contents::FILE_BYTES_MAX;
pub use diff::{PathChange, PathChanges};
pub use error::{Refusal, Stop};
pub use guard::Guard;
pub use inode::{FileKind, Inode, ROOT, Time, UNOWNED};
pub use locks::{Lock, LockFamily, LockKind, release_locks};
pub use names::{
    NAME_BYTES_MAX, NewInode, RenameMode, Site, drop_orphan, release_dependents, take_number,
};
pub use operation::{Operation, Outcome, apply};
