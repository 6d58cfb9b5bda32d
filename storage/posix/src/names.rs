//! Directories: making, linking, removing and renaming.

use coppice_volume::keyed::{Blob, Draft, Key, Source};
use serde::{Deserialize, Serialize};

use crate::guard::require_unguarded;
use crate::inode::SET_GROUP_ID;
use crate::layout::{
    Listed, Named, VOLUME, inode as facet, load, name_key, orphan_key, store, store_inode, volume,
};
use crate::query::{find, inode, site_of};
use crate::{FileKind, Inode, Outcome, ROOT, Refusal, Stop, Time};

pub const NAME_BYTES_MAX: usize = 255;
const TARGET_BYTES_MAX: usize = 4095;
const DEPENDENTS_PER_RECORD_MAX: usize = 400;
pub(crate) const HARD_LINKS_MAX: u32 = 65_000;

/// A name in a directory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Site {
    pub directory: u64,
    pub name: Blob,
}

impl Site {
    pub fn new(directory: u64, name: impl Into<Blob>) -> Self {
        Self { directory, name: name.into() }
    }

    fn link_key(&self, inode: u64) -> Key {
        Key::new(inode, facet::LINKS, self.directory).named(self.name.clone())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NewInode {
    pub kind: FileKind,
    pub permissions: u16,
    pub uid: u32,
    pub gid: u32,
    pub device: u32,
    /// Of a symbolic link.
    pub target: Blob,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RenameMode {
    Replace,
    NoReplace,
    Exchange,
    /// Leaves a character device 0:0 behind, as overlayfs does.
    Whiteout {
        may_replace: bool,
    },
}

type Result<T, S> = std::result::Result<T, Stop<<S as Source>::Error>>;

/// A number that nothing in the volume has had.
pub async fn take_number<S: Source>(
    draft: &mut Draft<'_, S>,
) -> std::result::Result<u64, S::Error> {
    let counter = Key::new(VOLUME, volume::COUNTER, 0);
    let number: u64 = load(draft, counter.clone()).await?.unwrap_or(ROOT + 1);
    store(draft, counter, &(number + 1));
    Ok(number)
}

async fn live_directory<S: Source>(draft: &Draft<'_, S>, number: u64) -> Result<Inode, S> {
    let directory = inode(draft, number).await?;
    ensure!(directory.is_directory(), NotDirectory);
    ensure!(directory.links > 0, NotFound);
    Ok(directory)
}

async fn existing<S: Source>(draft: &Draft<'_, S>, site: &Site) -> Result<Named, S> {
    find(draft, site).await?.ok_or(Stop::Refused(Refusal::NotFound))
}

/// Without a cookie the entry goes to the end of the listing.
async fn add_entry<S: Source>(
    draft: &mut Draft<'_, S>,
    site: &Site,
    (inode, kind): (u64, FileKind),
    cookie: Option<u64>,
    now: Time,
) -> Result<(), S> {
    let mut directory = live_directory(draft, site.directory).await?;
    let is_directory = kind == FileKind::Directory;
    directory.links = directory
        .links
        .checked_add(is_directory.into())
        .ok_or(Stop::Refused(Refusal::TooManyLinks))?;
    directory.size += 1;
    let cookie = cookie.unwrap_or(directory.revision);
    directory.modify(now);
    store_inode(draft, site.directory, &directory);
    store(
        draft,
        name_key(site.directory, &site.name, is_directory),
        &Named { inode, kind, cookie },
    );
    let listed = Listed { inode, kind, name: site.name.clone() };
    store(draft, Key::new(site.directory, facet::LISTING, cookie), &listed);
    draft.put(site.link_key(inode), Blob::default());
    Ok(())
}

async fn remove_entry<S: Source>(
    draft: &mut Draft<'_, S>,
    site: &Site,
    named: Named,
    now: Time,
) -> Result<(), S> {
    let mut directory = live_directory(draft, site.directory).await?;
    let is_directory = named.kind == FileKind::Directory;
    directory.links -= u32::from(is_directory);
    directory.size -= 1;
    directory.modify(now);
    store_inode(draft, site.directory, &directory);
    draft.remove(name_key(site.directory, &site.name, is_directory));
    draft.remove(Key::new(site.directory, facet::LISTING, named.cookie));
    draft.remove(site.link_key(named.inode));
    Ok(())
}

async fn new_inode<S: Source>(
    draft: &mut Draft<'_, S>,
    directory: u64,
    new: &NewInode,
    now: Time,
) -> Result<(u64, Inode), S> {
    let parent = live_directory(draft, directory).await?;
    let mut inode = Inode {
        uid: new.uid,
        gid: new.gid,
        device: new.device,
        ..Inode::new(new.kind, new.permissions, now)
    };
    if parent.permissions & SET_GROUP_ID != 0 {
        inode.gid = parent.gid;
        inode.permissions |= if inode.is_directory() { SET_GROUP_ID } else { 0 };
    }
    let number = take_number(draft).await?;
    // Nothing is there. Saying so spares a mount the question.
    draft.clear(Key::of_object(number));
    if new.kind == FileKind::Symlink {
        ensure!(!new.target.is_empty(), NotFound);
        ensure!(new.target.len() <= TARGET_BYTES_MAX, NameTooLong);
        inode.size = new.target.len() as u64;
        draft.put(Key::new(number, facet::TARGET, 0), new.target.clone());
    }
    Ok((number, inode))
}

pub(crate) async fn create<S: Source>(
    draft: &mut Draft<'_, S>,
    site: &Site,
    new: &NewInode,
    now: Time,
) -> Result<Outcome, S> {
    let (number, inode) = new_inode(draft, site.directory, new, now).await?;
    ensure!(find(draft, site).await?.is_none(), Exists);
    store_inode(draft, number, &inode);
    add_entry(draft, site, (number, new.kind), None, now).await?;
    Ok(Outcome::Created(number))
}

pub(crate) async fn create_unnamed<S: Source>(
    draft: &mut Draft<'_, S>,
    directory: u64,
    new: &NewInode,
    now: Time,
) -> Result<Outcome, S> {
    ensure!(new.kind == FileKind::File, Invalid);
    let (number, inode) = new_inode(draft, directory, new, now).await?;
    store_inode(draft, number, &Inode { links: 0, ..inode });
    draft.put(orphan_key(number), Blob::default());
    Ok(Outcome::Created(number))
}

pub(crate) async fn link<S: Source>(
    draft: &mut Draft<'_, S>,
    number: u64,
    site: &Site,
    now: Time,
) -> Result<Outcome, S> {
    let mut file = inode(draft, number).await?;
    ensure!(!file.is_directory(), NotPermitted);
    ensure!(find(draft, site).await?.is_none(), Exists);
    require_unguarded(draft, &file, now).await?;
    ensure!(file.links < HARD_LINKS_MAX, TooManyLinks);
    if file.links == 0 {
        draft.remove(orphan_key(number));
    }
    (file.links, file.changed) = (file.links + 1, now);
    store_inode(draft, number, &file);
    add_entry(draft, site, (number, file.kind), None, now).await?;
    Ok(Outcome::Done)
}

pub(crate) async fn unlink<S: Source>(
    draft: &mut Draft<'_, S>,
    site: &Site,
    is_directory: bool,
    now: Time,
) -> Result<Outcome, S> {
    let named = existing(draft, site).await?;
    let mut victim = inode(draft, named.inode).await?;
    ensure!(is_directory || !victim.is_directory(), IsDirectory);
    ensure!(victim.is_directory() || !is_directory, NotDirectory);
    ensure!(!is_directory || victim.size == 0, NotEmpty);
    require_unguarded(draft, &victim, now).await?;
    remove_entry(draft, site, named, now).await?;
    (victim.links, victim.changed) = (if is_directory { 0 } else { victim.links - 1 }, now);
    store_inode(draft, named.inode, &victim);
    if victim.links > 0 {
        return Ok(Outcome::Done);
    }
    draft.put(orphan_key(named.inode), Blob::default());
    Ok(Outcome::Orphaned(named.inode))
}

/// Makes orphans of some of those that depend on `number`. False if none was left.
pub async fn release_dependents<S: Source>(
    draft: &mut Draft<'_, S>,
    number: u64,
) -> std::result::Result<bool, S::Error> {
    let all = Key::of_facet(number, facet::DEPENDENTS);
    let mut rest = all.clone();
    let released = draft.take(&mut rest, DEPENDENTS_PER_RECORD_MAX).await?;
    if !released.is_empty() {
        draft.clear(all.start..rest.start);
    }
    released.iter().for_each(|item| draft.put(orphan_key(item.key.number), Blob::default()));
    Ok(!released.is_empty())
}

/// Removes all that is stored of an inode, if it is still an orphan and nothing depends on it.
pub async fn drop_orphan<S: Source>(
    draft: &mut Draft<'_, S>,
    number: u64,
) -> std::result::Result<(), S::Error> {
    if draft.get(orphan_key(number)).await?.is_some() && !release_dependents(draft, number).await? {
        draft.clear(Key::of_object(number));
        draft.remove(orphan_key(number));
        if draft.get(crate::locks::key(number)).await?.is_some() {
            draft.remove(crate::locks::key(number));
        }
    }
    Ok(())
}

pub(crate) async fn rename<S: Source>(
    draft: &mut Draft<'_, S>,
    from: &Site,
    to: &Site,
    mode: RenameMode,
    now: Time,
) -> Result<Outcome, S> {
    let (moved, displaced) = (existing(draft, from).await?, find(draft, to).await?);
    let may_replace =
        !matches!(mode, RenameMode::NoReplace | RenameMode::Whiteout { may_replace: false });
    ensure!(may_replace || displaced.is_none(), Exists);
    ensure!(mode != RenameMode::Exchange || displaced.is_some(), NotFound);
    if displaced.is_some_and(|displaced| displaced.inode == moved.inode) {
        return Ok(Outcome::Done);
    }
    ensure!(!would_enclose_itself(draft, moved, from, to).await?, Invalid);
    // Its last entry is about to go, and it would then pass for empty.
    let replaces_parent = displaced.is_some_and(|other| other.inode == from.directory);
    ensure!(!replaces_parent || mode == RenameMode::Exchange, NotEmpty);
    let mut outcome = Outcome::Done;
    remove_entry(draft, from, moved, now).await?;
    match displaced {
        Some(other) if mode == RenameMode::Exchange => {
            ensure!(!would_enclose_itself(draft, other, to, from).await?, Invalid);
            remove_entry(draft, to, other, now).await?;
            settle(draft, from, other, Some(moved.cookie), now).await?;
        }
        Some(_) => outcome = unlink(draft, to, moved.kind == FileKind::Directory, now).await?,
        None => {}
    }
    // A listing that is under way must not meet a renamed or replaced entry again.
    let own_cookie = (from.directory == to.directory).then_some(moved.cookie);
    settle(draft, to, moved, displaced.map(|other| other.cookie).or(own_cookie), now).await?;
    if let RenameMode::Whiteout { .. } = mode {
        let Inode { uid, gid, .. } = inode(draft, moved.inode).await?;
        let (kind, target) = (FileKind::CharacterDevice, Blob::default());
        create(draft, from, &NewInode { kind, permissions: 0, uid, gid, device: 0, target }, now)
            .await?;
    }
    Ok(outcome)
}

async fn settle<S: Source>(
    draft: &mut Draft<'_, S>,
    site: &Site,
    named: Named,
    cookie: Option<u64>,
    now: Time,
) -> Result<(), S> {
    let moved = Inode { changed: now, ..inode(draft, named.inode).await? };
    require_unguarded(draft, &moved, now).await?;
    store_inode(draft, named.inode, &moved);
    add_entry(draft, site, (named.inode, named.kind), cookie, now).await
}

/// Another mount may have moved directories since the kernel checked this.
async fn would_enclose_itself<S: Source>(
    draft: &Draft<'_, S>,
    moved: Named,
    from: &Site,
    to: &Site,
) -> Result<bool, S> {
    let is_at_risk = moved.kind == FileKind::Directory && from.directory != to.directory;
    let mut above = is_at_risk.then_some(to.directory);
    while let Some(directory) = above.filter(|directory| *directory != moved.inode) {
        above = site_of(draft, directory).await?.map(|site| site.directory);
    }
    Ok(above.is_some())
}
