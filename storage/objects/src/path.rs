//! Keys as paths. No symbolic link is followed, and no two keys have the same path.

use bytes::Bytes;
use coppice_posix::layout::{Named, load, name_key};
use coppice_posix::{
    FileKind, NAME_BYTES_MAX, NewInode, Operation, Outcome, ROOT, Site, UNOWNED, apply, query,
};
use coppice_volume::keyed::{Blob, Draft, Source};

use crate::{ObjectError, Result, Time, Tree, record};

pub const KEY_BYTES_MAX: usize = 1024;
/// So many directories can be made or removed in one log record, beside an object.
pub(crate) const LEVELS_PER_RECORD_MAX: usize = 32;

pub(crate) struct Path<'a> {
    pub key: &'a str,
    pub directories: Vec<&'a str>,
    /// `None` if the key is that of the last directory.
    pub name: Option<&'a str>,
}

impl<'a> Path<'a> {
    pub fn parse(key: &'a str) -> Result<Self> {
        let mut directories = Vec::from_iter(key.strip_suffix('/').unwrap_or(key).split('/'));
        for name in &directories {
            let fault = match *name {
                _ if key.len() > KEY_BYTES_MAX || name.len() > NAME_BYTES_MAX => {
                    return Err(ObjectError::KeyTooLong);
                }
                "" => "two slashes in a row, or one at its start",
                "." | ".." => "`.` or `..` as a name",
                _ if name.contains('\0') => "a zero byte",
                _ => continue,
            };
            return Err(ObjectError::NotAPath(fault.to_owned()));
        }
        let name = if key.ends_with('/') { None } else { directories.pop() };
        Ok(Self { key, directories, name })
    }

    /// The root, and as many of the directories as exist.
    async fn descend(&self, tree: &impl Tree) -> Result<Vec<u64>> {
        let mut chain = vec![ROOT];
        for (level, name) in self.directories.iter().enumerate() {
            let key = name_key(chain[level], &Blob::from(*name), true);
            let Some(Named { inode, .. }) = load(tree, key).await? else { break };
            chain.push(inode);
        }
        Ok(chain)
    }

    /// The last directory, if it exists.
    pub async fn directory(&self, tree: &impl Tree) -> Result<Option<u64>> {
        Ok(self.descend(tree).await?.get(self.directories.len()).copied())
    }

    /// Fails if a file is where a directory must be, or the reverse. Says how many are missing.
    pub async fn check_room(&self, tree: &impl Tree) -> Result<usize> {
        let chain = self.descend(tree).await?;
        let level = chain.len() - 1;
        let (name, rival_is_directory) = match (self.directories.get(level), self.name) {
            (Some(name), _) => (*name, false),
            (None, Some(name)) => (name, true),
            (None, None) => return Ok(0),
        };
        if tree.get(name_key(chain[level], &name.into(), rival_is_directory)).await?.is_some() {
            let names = [&self.directories[..level], &[name]].concat().join("/");
            return Err(ObjectError::KeyConflict(
                names + if rival_is_directory { "/" } else { "" },
            ));
        }
        Ok(self.directories.len() - level)
    }

    /// Makes as many of the missing directories as one record can take, and returns the last.
    pub async fn make_directories<S: Tree>(
        &self,
        draft: &mut Draft<'_, S>,
        now: Time,
    ) -> Result<u64> {
        let chain = self.descend(draft).await?;
        let mut parent = chain[chain.len() - 1];
        for name in self.directories[chain.len() - 1..].iter().take(LEVELS_PER_RECORD_MAX) {
            let new = NewInode {
                kind: FileKind::Directory,
                permissions: 0o755,
                uid: UNOWNED,
                gid: UNOWNED,
                device: 0,
                target: Blob::default(),
            };
            let create = Operation::Create { site: Site::new(parent, *name), new };
            if let Outcome::Created(made) = apply(draft, &create, Bytes::new(), now).await? {
                parent = made;
            }
        }
        Ok(parent)
    }

    /// Removes the directories that only this key kept. False if one record could not take all.
    pub async fn prune<S: Tree>(&self, draft: &mut Draft<'_, S>, now: Time) -> Result<bool> {
        let chain = self.descend(draft).await?;
        for level in (1..chain.len()).rev().take(LEVELS_PER_RECORD_MAX) {
            if query::inode(draft, chain[level]).await?.size > 0
                || draft.get(record::key(chain[level])).await?.is_some()
            {
                return Ok(true);
            }
            let site = Site::new(chain[level - 1], self.directories[level - 1]);
            apply(draft, &Operation::Unlink { site, is_directory: true }, Bytes::new(), now)
                .await?;
        }
        Ok(chain.len() - 1 <= LEVELS_PER_RECORD_MAX)
    }
}
