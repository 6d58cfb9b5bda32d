use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

pub const ROOT: u64 = 1;
/// As an owner or group: whoever has mounted the volume.
pub const UNOWNED: u32 = u32::MAX;

pub(crate) const SET_USER_ID: u16 = 0o4000;
pub(crate) const SET_GROUP_ID: u16 = 0o2000;
const GROUP_EXECUTE: u16 = 0o010;
const NANOS_PER_SECOND: i128 = 1_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileKind {
    File,
    Directory,
    Symlink,
    Fifo,
    Socket,
    CharacterDevice,
    BlockDevice,
}

/// Nanoseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(pub i128);

impl Time {
    pub fn seconds(self) -> i128 {
        self.0.div_euclid(NANOS_PER_SECOND)
    }
}

impl From<SystemTime> for Time {
    fn from(time: SystemTime) -> Self {
        Self(match time.duration_since(SystemTime::UNIX_EPOCH) {
            Ok(after) => after.as_nanos() as i128,
            Err(before) => -(before.duration().as_nanos() as i128),
        })
    }
}

impl From<Time> for SystemTime {
    fn from(Time(nanos): Time) -> Self {
        let seconds = (nanos / NANOS_PER_SECOND).unsigned_abs().min(i64::MAX as u128);
        let span = Duration::new(seconds as u64, (nanos % NANOS_PER_SECOND).unsigned_abs() as u32);
        if nanos < 0 { Self::UNIX_EPOCH - span } else { Self::UNIX_EPOCH + span }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inode {
    pub kind: FileKind,
    pub permissions: u16,
    pub uid: u32,
    pub gid: u32,
    /// Zero for an orphan.
    pub links: u32,
    /// For a directory, the number of its entries.
    pub size: u64,
    /// Of `size`, what is not a hole.
    pub data_bytes: u64,
    pub device: u32,
    pub xattr_count: u16,
    /// Raised by each change of a file's contents or a directory's entries.
    pub revision: u64,
    /// Tells it from another with the same number, on another branch.
    pub born: Time,
    pub accessed: Time,
    pub modified: Time,
    pub changed: Time,
    pub guard: Option<crate::Guard>,
}

impl Inode {
    pub fn new(kind: FileKind, permissions: u16, now: Time) -> Self {
        Self {
            kind,
            permissions: permissions & 0o7777,
            uid: UNOWNED,
            gid: UNOWNED,
            links: if kind == FileKind::Directory { 2 } else { 1 },
            size: 0,
            data_bytes: 0,
            device: 0,
            xattr_count: 0,
            revision: 0,
            born: now,
            accessed: now,
            modified: now,
            changed: now,
            guard: None,
        }
    }

    pub fn is_directory(&self) -> bool {
        self.kind == FileKind::Directory
    }

    pub(crate) fn modify(&mut self, now: Time) {
        self.revision = self.revision.wrapping_add(1);
        (self.modified, self.changed) = (now, now);
    }

    pub(crate) fn clear_set_id(&mut self) {
        let group = if self.permissions & GROUP_EXECUTE == 0 { 0 } else { SET_GROUP_ID };
        self.permissions &= !(SET_USER_ID | group);
    }
}
