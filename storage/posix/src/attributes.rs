//! Modes, owners, times and extended attributes.

use coppice_volume::keyed::{Blob, Draft, Key, Source};
use serde::{Deserialize, Serialize};

use crate::contents::Open;
use crate::layout::{inode as facet, store_inode};
use crate::query::inode;
use crate::{Inode, NAME_BYTES_MAX, Outcome, Stop, Time};

pub const XATTR_BYTES_MAX: usize = 60 << 10;
/// Their names together then fit the 64 KiB in which Linux lists them.
const XATTRS_MAX: u16 = 256;
const NAMESPACES: [&[u8]; 3] = [b"user.", b"trusted.", b"security."];
const CAPABILITIES: &str = "security.capability";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttributeChange {
    pub permissions: Option<u16>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub accessed: Option<Time>,
    pub modified: Option<Time>,
    pub clears_set_id: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum XattrMode {
    Any,
    Create,
    Replace,
}

pub(crate) async fn set<S: Source>(
    draft: &mut Draft<'_, S>,
    number: u64,
    change: &AttributeChange,
    now: Time,
) -> Result<Outcome, Stop<S::Error>> {
    if let Some(size) = change.size {
        Open::new(draft, number, false, now).await?.truncate(size).await?;
    }
    let mut new = inode(draft, number).await?;
    if change.uid.or(change.gid).is_some() && !new.is_directory() {
        drop_capabilities(draft, number, &mut new).await?;
    }
    if change.clears_set_id {
        new.clear_set_id();
    }
    new.permissions = change.permissions.unwrap_or(new.permissions) & 0o7777;
    new.uid = change.uid.unwrap_or(new.uid);
    new.gid = change.gid.unwrap_or(new.gid);
    new.accessed = change.accessed.unwrap_or(new.accessed);
    new.modified = change.modified.unwrap_or(new.modified);
    new.changed = now;
    store_inode(draft, number, &new);
    Ok(Outcome::Done)
}

fn xattr_key(number: u64, name: impl Into<Blob>) -> Key {
    Key::new(number, facet::XATTRS, 0).named(name)
}

/// Access control lists are in `system.`: storing one that nothing enforces would mislead.
pub(crate) fn check_xattr_name<E>(name: &[u8]) -> Result<(), Stop<E>> {
    ensure!(name.len() <= NAME_BYTES_MAX, NameTooLong);
    ensure!(!name.contains(&0) && !NAMESPACES.contains(&name), Invalid);
    ensure!(NAMESPACES.iter().any(|namespace| name.starts_with(namespace)), Unsupported);
    Ok(())
}

pub(crate) async fn set_xattr<S: Source>(
    draft: &mut Draft<'_, S>,
    number: u64,
    name: &Blob,
    value: Option<Blob>,
    mode: XattrMode,
    now: Time,
) -> Result<Outcome, Stop<S::Error>> {
    check_xattr_name(name)?;
    let (mut new, key) = (inode(draft, number).await?, xattr_key(number, name.clone()));
    let exists = draft.get(key.clone()).await?.is_some();
    ensure!(!exists || mode != XattrMode::Create, Exists);
    ensure!(exists || mode != XattrMode::Replace && value.is_some(), NoAttribute);
    new.xattr_count = new.xattr_count - u16::from(exists) + u16::from(value.is_some());
    let fits = value.as_ref().is_none_or(|value| value.len() <= XATTR_BYTES_MAX);
    ensure!(fits && new.xattr_count <= XATTRS_MAX, NoRoomForAttribute);
    match value {
        Some(value) => draft.put(key, value),
        None => draft.remove(key),
    }
    store_inode(draft, number, &Inode { changed: now, ..new });
    Ok(Outcome::Done)
}

/// A program loses its privileges when its contents or its owner change.
pub(crate) async fn drop_capabilities<S: Source>(
    draft: &mut Draft<'_, S>,
    number: u64,
    file: &mut Inode,
) -> Result<(), S::Error> {
    if file.xattr_count > 0 && draft.get(xattr_key(number, CAPABILITIES)).await?.is_some() {
        draft.remove(xattr_key(number, CAPABILITIES));
        file.xattr_count -= 1;
    }
    Ok(())
}
