//! Modes, owners and times as object metadata, in the form that s3fs uses.

use coppice_posix::{FileKind, Inode, NewInode, Time, UNOWNED};

use crate::store::{Metadata, Object};

const TOKEN: &str = "coppice";
const OWN_NAMES: [&str; 6] = ["mode", "uid", "gid", "mtime", "rdev", TOKEN];
const FILE_PERMISSIONS: u16 = 0o644;
const DIRECTORY_PERMISSIONS: u16 = 0o755;
const NANOS_PER_SECOND: i128 = 1_000_000_000;
const KIND_BITS: [(FileKind, u32); 7] = [
    (FileKind::File, 0o100_000),
    (FileKind::Directory, 0o040_000),
    (FileKind::Symlink, 0o120_000),
    (FileKind::Fifo, 0o010_000),
    (FileKind::Socket, 0o140_000),
    (FileKind::CharacterDevice, 0o020_000),
    (FileKind::BlockDevice, 0o060_000),
];
const TARGET_BYTES: std::ops::RangeInclusive<u64> = 1..=4095;

/// Differs when the inode's object must. A directory's does not depend on its entries.
pub(crate) fn stamp(inode: &Inode) -> u64 {
    let contents = (!inode.is_directory()).then_some((inode.revision, inode.modified));
    let parts = coppice_posix::layout::encode(&(inode.permissions, inode.uid, inode.gid, contents));
    crate::cache::number(&parts) | 1
}

/// Whether a listing without metadata would show it wrongly in a way that matters.
pub(crate) fn is_unusual(file: &Inode) -> bool {
    let has_owner = [file.uid, file.gid].iter().any(|id| ![0, UNOWNED].contains(id));
    let usual = [(FileKind::File, FILE_PERMISSIONS), (FileKind::Directory, DIRECTORY_PERMISSIONS)];
    has_owner || !usual.contains(&(file.kind, file.permissions))
}

fn field<'a>(object: &'a Object, name: &str) -> Option<&'a str> {
    Some(object.metadata.as_ref()?.user.get(name)?.trim())
}

pub(crate) fn has_mode(object: &Object) -> bool {
    field(object, "mode").is_some()
}

pub(crate) fn has_token(object: &Object, token: &str) -> bool {
    field(object, TOKEN) == Some(token)
}

/// What the user has set on an object, unless that is nothing.
pub(crate) fn foreign(object: &Object) -> Option<Metadata> {
    let mut metadata = object.metadata.clone()?;
    metadata.user.retain(|name, _| !is_own(name));
    let is_bare = metadata.content.values().all(|value| value.ends_with("/octet-stream"));
    (!is_bare || !metadata.user.is_empty()).then_some(metadata)
}

pub(crate) fn is_own(name: &str) -> bool {
    OWN_NAMES.contains(&name)
}

pub(crate) fn describe(inode: &Inode, token: &str, mut metadata: Metadata) -> Metadata {
    let bits = KIND_BITS.iter().find(|(kind, _)| *kind == inode.kind).map_or(0, |it| it.1);
    let Time(nanos) = inode.modified.max(Time(0));
    let mut set = |name: &str, value: String| metadata.user.insert(name.into(), value);
    set("mode", (bits | u32::from(inode.permissions)).to_string());
    set("mtime", format!("{}.{:09}", nanos / NANOS_PER_SECOND, nanos % NANOS_PER_SECOND));
    set(TOKEN, token.into());
    let numbers =
        [("uid", inode.uid, UNOWNED), ("gid", inode.gid, UNOWNED), ("rdev", inode.device, 0)];
    for (name, number, _) in numbers.into_iter().filter(|(_, number, unset)| number != unset) {
        set(name, number.to_string());
    }
    metadata
}

/// The inode that an object stands for, without a link's target. What makes no sense is ignored.
pub(crate) fn interpret(object: Option<&Object>, is_directory: bool) -> NewInode {
    let text = |name| field(object?, name);
    let number = |name| text(name)?.parse::<u32>().ok();
    // rclone writes it in octal.
    let octal =
        text("mode").and_then(|mode| mode.strip_prefix('0').or(mode.get(6..).map(|_| mode)));
    let mode = octal.map_or_else(|| number("mode"), |mode| u32::from_str_radix(mode, 8).ok());
    let size_bytes = object.map_or(0, |object| object.size_bytes);
    let named = KIND_BITS.iter().find(|(_, bits)| Some(*bits) == mode.map(|it| it & 0o170_000));
    let kind = match named.map(|it| it.0) {
        _ if is_directory => FileKind::Directory,
        Some(FileKind::Symlink) if TARGET_BYTES.contains(&size_bytes) => FileKind::Symlink,
        None | Some(FileKind::Directory | FileKind::Symlink) => FileKind::File,
        Some(kind) if size_bytes == 0 => kind,
        Some(_) => FileKind::File,
    };
    let usual = if is_directory { DIRECTORY_PERMISSIONS } else { FILE_PERMISSIONS };
    NewInode {
        kind,
        permissions: mode.map_or(usual, |mode| (mode & 0o7777) as u16),
        uid: number("uid").unwrap_or(UNOWNED),
        gid: number("gid").unwrap_or(UNOWNED),
        device: number("rdev").unwrap_or(0),
        target: Default::default(),
    }
}

pub(crate) fn modified(object: &Object) -> Time {
    let parse = |text: &str| {
        let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
        let nanos: u32 = format!("{fraction:0<9}").get(..9)?.parse().ok()?;
        Some(Time(i128::from(seconds.parse::<i64>().ok()?) * NANOS_PER_SECOND + i128::from(nanos)))
    };
    field(object, "mtime").and_then(parse).unwrap_or(object.modified)
}
