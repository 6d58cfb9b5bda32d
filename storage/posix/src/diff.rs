//! What changed between two states, by path. Its cost follows the inodes that changed.

use std::collections::VecDeque;

use coppice_volume::keyed::{DATA, ItemChanges, Key, KeyedVolume, Source, View};
use coppice_volume::{Pinned, VolumeError};

use crate::layout::{VOLUME, inode as facet};
use crate::names::HARD_LINKS_MAX;
use crate::query::{path, sites, try_inode, walk};
use crate::{FileKind, Inode, ROOT, Site, Stop};

/// Paths start with a slash, and those of directories end in one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PathChange {
    Added(Vec<u8>),
    Removed(Vec<u8>),
    /// For a directory, only its mode, owner and extended attributes count.
    Modified(Vec<u8>),
    /// What lies under a directory moves with it, and is not listed.
    Renamed {
        from: Vec<u8>,
        to: Vec<u8>,
    },
}

pub struct PathChanges {
    _pins: [Pinned; 2],
    sides: [KeyedVolume; 2],
    items: ItemChanges,
    /// The object whose keys are coming, and whether its contents are among them.
    current: Option<(u64, bool)>,
    ready: VecDeque<PathChange>,
}

impl PathChanges {
    pub async fn new(from: Pinned, to: Pinned) -> Result<Self, VolumeError> {
        let (items, sides) = (from.item_changes_to(&to).await?, [from.keyed(), to.keyed()]);
        Ok(Self { _pins: [from, to], sides, items, current: None, ready: VecDeque::new() })
    }

    /// In the order of inode numbers.
    pub async fn next(&mut self) -> Result<Option<PathChange>, VolumeError> {
        while self.ready.is_empty() {
            let key = self.items.next().await?.map(|keys| keys.start);
            let next = key.map(|key| (key.object, [facet::XATTRS, DATA].contains(&key.facet)));
            match (&mut self.current, next) {
                (None, None) => break,
                (Some((object, contents)), Some(next)) if *object == next.0 => *contents |= next.1,
                (current, next) => {
                    if let Some((object, contents)) =
                        std::mem::replace(current, next).filter(|(object, _)| *object != VOLUME)
                    {
                        let views = [self.sides[0].view().await, self.sides[1].view().await];
                        self.ready = describe(&views, object, contents).await?.into();
                    }
                }
            }
        }
        Ok(self.ready.pop_front())
    }
}

fn is_same(old: &Option<Inode>, new: &Option<Inode>) -> bool {
    old.as_ref().zip(new.as_ref()).is_some_and(|(old, new)| old.born == new.born)
}

fn differs(old: &Inode, new: &Inode) -> bool {
    (old.permissions, old.uid, old.gid) != (new.permissions, new.uid, new.gid)
        || !new.is_directory() && (old.size, old.modified) != (new.size, new.modified)
}

/// For one that has taken another's place. Extended attributes count as a change, as contents do.
fn is_same_directory(old: &Inode, new: &Inode) -> bool {
    new.is_directory() && !differs(old, new) && (old.xattr_count, new.xattr_count) == (0, 0)
}

async fn spell(view: &View<'_>, site: &Site, inode: &Inode) -> Result<Vec<u8>, VolumeError> {
    let end = if inode.is_directory() { &b"/"[..] } else { b"" };
    Ok([b"/", &path(view, site).await?[..], end].concat())
}

/// What is at `path`, if it is a directory just when the path says so.
async fn occupant(view: &View<'_>, path: &[u8]) -> Result<Option<Inode>, VolumeError> {
    match walk(view, ROOT, path).await {
        Ok(Some((inode, kind))) if (kind == FileKind::Directory) == path.ends_with(b"/") => {
            try_inode(view, inode).await
        }
        Ok(_) | Err(Stop::Refused(_)) => Ok(None),
        Err(Stop::Source(error)) => Err(error),
    }
}

async fn describe(
    [from, to]: &[View<'_>; 2],
    number: u64,
    has_new_contents: bool,
) -> Result<Vec<PathChange>, VolumeError> {
    let (old, new) = (try_inode(from, number).await?, try_inode(to, number).await?);
    let is_one_inode = is_same(&old, &new);
    // Bytes move between the log and a bucket while the file stays as it is.
    let in_bucket = to.get(Key::new(number, facet::BUCKET_BASE, 0)).await?.is_some();
    let times = |inode: &Option<Inode>| inode.as_ref().map(|it| (it.revision, it.changed));
    let has_new_contents = has_new_contents && !(in_bucket && times(&old) == times(&new));
    let is_modified = is_one_inode
        && (has_new_contents || old.iter().zip(&new).any(|(old, new)| differs(old, new)));
    let mut changes = Vec::from_iter(
        (is_modified && number == ROOT).then(|| PathChange::Modified(b"/".to_vec())),
    );
    let (mut left, mut arrived) =
        (VecDeque::from(sites(from, number, HARD_LINKS_MAX as usize).await?), Vec::new());
    if let Some(new) = &new {
        for site in sites(to, number, HARD_LINKS_MAX as usize).await? {
            let order = |site: &Site| (site.directory, site.name.clone());
            let index =
                left.binary_search_by_key(&order(&site), order).ok().filter(|_| is_one_inode);
            match index {
                Some(index)
                    if is_same(
                        &try_inode(from, site.directory).await?,
                        &try_inode(to, site.directory).await?,
                    ) =>
                {
                    left.remove(index);
                    if is_modified {
                        changes.push(PathChange::Modified(spell(to, &site, new).await?));
                    }
                }
                _ => arrived.push(spell(to, &site, new).await?),
            }
        }
    }
    let mut arrived = arrived.into_iter();
    if let Some(old) = &old {
        for site in &left {
            let path = spell(from, site, old).await?;
            match is_one_inode.then(|| arrived.next()).flatten() {
                Some(to) => {
                    changes.extend(
                        (path != to).then(|| PathChange::Renamed { from: path, to: to.clone() }),
                    );
                    changes.extend(is_modified.then_some(PathChange::Modified(to)));
                }
                // Whatever has taken its place reports that.
                None if occupant(to, &path).await?.is_some() => {}
                None => changes.push(PathChange::Removed(path)),
            }
        }
    }
    for path in arrived {
        match occupant(from, &path).await?.zip(new.as_ref()) {
            None => changes.push(PathChange::Added(path)),
            Some((before, new)) if is_same_directory(&before, new) => {}
            Some(_) => changes.push(PathChange::Modified(path)),
        }
    }
    Ok(changes)
}
