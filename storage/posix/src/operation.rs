use std::ops::Range;

use bytes::Bytes;
use coppice_volume::keyed::{Blob, Draft, Source};
use serde::{Deserialize, Serialize};

use crate::{AttributeChange, Lock, NewInode, RenameMode, Site, Stop, Time, XattrMode};
use crate::{attributes, contents, locks, names};

/// `clears_set_id` says that the caller may not keep a file's set-user-id and set-group-id bits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Operation {
    Create {
        site: Site,
        new: NewInode,
    },
    /// An orphan, which takes its group from `directory` and may be linked later.
    CreateUnnamed {
        directory: u64,
        new: NewInode,
    },
    Link {
        inode: u64,
        site: Site,
    },
    Unlink {
        site: Site,
        is_directory: bool,
    },
    Rename {
        from: Site,
        to: Site,
        mode: RenameMode,
    },
    SetAttributes {
        inode: u64,
        change: AttributeChange,
    },
    /// No value removes it.
    SetXattr {
        inode: u64,
        name: Blob,
        value: Option<Blob>,
        mode: XattrMode,
    },
    /// No offset appends.
    Write {
        inode: u64,
        offset: Option<u64>,
        length: u32,
        clears_set_id: bool,
    },
    Allocate {
        inode: u64,
        bytes: Range<u64>,
        punches: bool,
        grows: bool,
        clears_set_id: bool,
    },
    /// It may copy less, and how much depends on how the bytes are stored.
    Copy {
        from: u64,
        bytes: Range<u64>,
        to: u64,
        offset: u64,
        clears_set_id: bool,
    },
    Lock {
        inode: u64,
        lock: Lock,
    },
}

impl Operation {
    /// How many bytes come with it.
    pub fn data_bytes(&self) -> usize {
        if let Self::Write { length, .. } = self { *length as usize } else { 0 }
    }

    /// Whether a full disk must allow it: it frees space, or takes none for long.
    pub fn needs_no_space(&self) -> bool {
        matches!(
            self,
            Self::Unlink { .. }
                | Self::SetAttributes { .. }
                | Self::SetXattr { value: None, .. }
                | Self::Allocate { .. }
                | Self::Lock { .. }
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Done,
    Created(u64),
    /// This inode has lost its last name.
    Orphaned(u64),
    WrittenAt(u64),
    CopiedBytes(u64),
}

/// After a failure the draft must be dropped.
pub async fn apply<S: Source>(
    draft: &mut Draft<'_, S>,
    operation: &Operation,
    data: Bytes,
    now: Time,
) -> Result<Outcome, Stop<S::Error>> {
    match operation {
        Operation::Create { site, new } => names::create(draft, site, new, now).await,
        Operation::CreateUnnamed { directory, new } => {
            names::create_unnamed(draft, *directory, new, now).await
        }
        Operation::Link { inode, site } => names::link(draft, *inode, site, now).await,
        Operation::Unlink { site, is_directory } => {
            names::unlink(draft, site, *is_directory, now).await
        }
        Operation::Rename { from, to, mode } => names::rename(draft, from, to, *mode, now).await,
        Operation::SetAttributes { inode, change } => {
            attributes::set(draft, *inode, change, now).await
        }
        Operation::SetXattr { inode, name, value, mode } => {
            attributes::set_xattr(draft, *inode, name, value.clone(), *mode, now).await
        }
        &Operation::Write { inode, offset, clears_set_id, .. } => {
            contents::Open::new(draft, inode, clears_set_id, now).await?.write(offset, data).await
        }
        &Operation::Allocate { inode, ref bytes, punches, grows, clears_set_id } => {
            let file = contents::Open::new(draft, inode, clears_set_id, now).await?;
            file.allocate(bytes.clone(), punches, grows).await
        }
        &Operation::Copy { from, ref bytes, to, offset, clears_set_id } => {
            let file = contents::Open::new(draft, to, clears_set_id, now).await?;
            file.share(from, bytes.clone(), offset).await
        }
        Operation::Lock { inode, lock } => locks::set(draft, *inode, lock).await,
    }
}
