//! What can be asked of a file system without changing it.

use std::ops::Range;

use bytes::Bytes;
use coppice_volume::keyed::{Blob, Item, Key, Lookup, Source, zeroes};

use crate::layout::{Listed, Named, decode, inode as facet, load, name_key};
use crate::{FileKind, Inode, NAME_BYTES_MAX, ROOT, Refusal, Site, Stop, Time};

const RUNS_PER_STEP: usize = 256;

pub async fn try_inode<S: Source>(source: &S, number: u64) -> Result<Option<Inode>, S::Error> {
    if !(ROOT..u64::MAX).contains(&number) {
        return Ok(None);
    }
    let stored = load(source, Key::new(number, facet::INODE, 0)).await?;
    // A new volume stores nothing.
    let blank_root = || Inode::new(FileKind::Directory, 0o755, Time::default());
    Ok(stored.or_else(|| (number == ROOT).then(blank_root)))
}

pub async fn inode<S: Source>(source: &S, number: u64) -> Result<Inode, Stop<S::Error>> {
    try_inode(source, number).await?.ok_or(Stop::Refused(Refusal::Stale))
}

pub async fn find<S: Source>(source: &S, site: &Site) -> Result<Option<Named>, Stop<S::Error>> {
    ensure!(site.name.len() <= NAME_BYTES_MAX, NameTooLong);
    ensure!(!matches!(&*site.name, b"" | b"." | b".."), Invalid);
    ensure!(!site.name.iter().any(|byte| matches!(byte, b'/' | 0)), Invalid);
    match load(source, name_key(site.directory, &site.name, false)).await? {
        None => Ok(load(source, name_key(site.directory, &site.name, true)).await?),
        found => Ok(found),
    }
}

/// Follows `/`-separated names from a directory. It follows no symbolic link.
pub async fn walk<S: Source>(
    source: &S,
    from: u64,
    path: &[u8],
) -> Result<Option<(u64, FileKind)>, Stop<S::Error>> {
    let mut reached = (from, FileKind::Directory);
    for name in path.split(|byte| *byte == b'/').filter(|name| !matches!(*name, b"" | b".")) {
        let Some(named) = find(source, &Site::new(reached.0, name)).await? else { return Ok(None) };
        reached = (named.inode, named.kind);
    }
    Ok(Some(reached))
}

/// The first `count` entries that lead to an inode.
pub async fn sites<S: Source>(
    source: &S,
    number: u64,
    count: usize,
) -> Result<Vec<Site>, S::Error> {
    let links = source.take(&mut Key::of_facet(number, facet::LINKS), count).await?.into_iter();
    Ok(links.map(|Item { key, .. }| Site { directory: key.number, name: key.name }).collect())
}

/// `None` for the root, and for a directory that was removed.
pub async fn site_of<S: Source>(source: &S, directory: u64) -> Result<Option<Site>, S::Error> {
    Ok(sites(source, directory, 1).await?.pop())
}

/// From the root, with no slash at either end.
pub async fn path<S: Source>(source: &S, site: &Site) -> Result<Vec<u8>, S::Error> {
    let (mut names, mut directory) = (vec![site.name.clone()], site.directory);
    while let Some(above) = site_of(source, directory).await? {
        names.push(above.name);
        directory = above.directory;
    }
    Ok(Vec::from_iter(names.iter().rev().map(|name| &**name)).join(&b'/'))
}

/// Up to `count` entries whose cookies are `from` or more, with their cookies.
pub async fn entries<S: Source>(
    source: &S,
    directory: u64,
    from: u64,
    count: usize,
) -> Result<Vec<(u64, Listed)>, S::Error> {
    let mut keys = Key::of_facet(directory, facet::LISTING);
    keys.start.number = from;
    let items = source.take(&mut keys, count).await?.into_iter();
    items.map(|item| Ok((item.key.number, decode(directory, item.value())?))).collect()
}

pub async fn target<S: Source>(source: &S, number: u64) -> Result<Blob, Stop<S::Error>> {
    source.get(Key::new(number, facet::TARGET, 0)).await?.ok_or(Stop::Refused(Refusal::Stale))
}

pub async fn xattr<S: Source>(source: &S, number: u64, name: Blob) -> Result<Blob, Stop<S::Error>> {
    crate::attributes::check_xattr_name(&name)?;
    ensure!(inode(source, number).await?.xattr_count > 0, NoAttribute);
    let value = source.get(Key::new(number, facet::XATTRS, 0).named(name)).await?;
    value.ok_or(Stop::Refused(Refusal::NoAttribute))
}

pub async fn xattr_names<S: Source>(source: &S, number: u64) -> Result<Vec<Blob>, Stop<S::Error>> {
    let count = inode(source, number).await?.xattr_count.into();
    let items = source.take(&mut Key::of_facet(number, facet::XATTRS), count).await?;
    Ok(items.into_iter().map(|item| item.key.name).collect())
}

/// The runs within a range that is short enough to read, and the part of it that the file has.
pub async fn runs<S: Source>(
    source: &S,
    number: u64,
    bytes: Range<u64>,
) -> Result<(Vec<Item>, Range<u64>), Stop<S::Error>> {
    let file = inode(source, number).await?;
    ensure!(!file.is_directory(), IsDirectory);
    let bytes = bytes.start..bytes.end.min(file.size).max(bytes.start);
    let found = source.resolve(Lookup::new(Key::of_bytes(number, bytes.clone()))).await?;
    Ok((found.entries.into_vec(), bytes))
}

/// The contents of `bytes`, given each run in it by its offset. The rest is zeroes.
pub fn fill_holes(runs: impl Iterator<Item = (u64, Bytes)>, bytes: Range<u64>) -> Vec<Bytes> {
    let (mut parts, mut reached) = (Vec::new(), bytes.start);
    for (offset, run) in runs {
        parts.extend(zeroes(offset - reached));
        reached = offset + run.len() as u64;
        parts.push(run);
    }
    parts.extend(zeroes(bytes.end - reached));
    parts
}

/// The first offset from `offset` on that is in a hole, or in data. `None` if there is none before the end.
pub async fn seek<S: Source>(
    source: &S,
    number: u64,
    mut offset: u64,
    wants_hole: bool,
) -> Result<Option<u64>, Stop<S::Error>> {
    let file = inode(source, number).await?;
    if offset >= file.size {
        return Ok(None);
    }
    if file.data_bytes == file.size {
        return Ok(Some(if wants_hole { file.size } else { offset }));
    }
    let mut keys = Key::of_bytes(number, offset..file.size);
    if !wants_hole {
        return Ok(source.take(&mut keys, 1).await?.pop().map(|run| run.key.number));
    }
    while !keys.is_empty() {
        for run in source.take(&mut keys, RUNS_PER_STEP).await? {
            if run.key.number > offset {
                return Ok(Some(offset));
            }
            offset = run.bytes().end;
        }
    }
    Ok(Some(offset))
}

/// How many of `bytes` are not in a hole.
pub(crate) async fn data_bytes<S: Source>(
    source: &S,
    number: u64,
    file: &Inode,
    bytes: Range<u64>,
) -> Result<u64, S::Error> {
    let bytes = bytes.start.min(file.size)..bytes.end.min(file.size);
    if file.data_bytes == file.size {
        return Ok(bytes.end - bytes.start);
    }
    if file.data_bytes == 0 || bytes == (0..file.size) {
        return Ok(file.data_bytes);
    }
    let (mut keys, mut total) = (Key::of_bytes(number, bytes), 0);
    while !keys.is_empty() {
        let runs = source.take(&mut keys, RUNS_PER_STEP).await?;
        total += runs.iter().map(|run| run.bytes().end - run.key.number).sum::<u64>();
    }
    Ok(total)
}
