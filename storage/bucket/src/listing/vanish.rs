//! Taking out of the tree what someone else has deleted.

use bytes::Bytes;
use coppice_posix::query::{entries, find, inode};
use coppice_posix::{FileKind, Operation, Site, apply};
use coppice_volume::keyed::Draft;

use super::run::Listing;
use crate::cache::number;
use crate::error::Result;
use crate::layout::{self, Tree, UNLISTED, by_number, text};
use crate::mirror::commit;

const ENTRIES_PER_STEP: usize = 1024;

impl Listing<'_> {
    fn has_seen(&self, name: &str) -> bool {
        self.seen.contains(&number(name.as_bytes()))
    }

    /// Returns whether a directory has gone.
    pub async fn remove_vanished(&self) -> Result<bool> {
        let (mut from, mut has_removed_directory) = (Some(0), false);
        while let Some(cookie) = from {
            let view = self.mirror.volume.view().await;
            let page = entries(&view, self.directory, cookie, ENTRIES_PER_STEP).await?;
            drop(view);
            from = page.last().map(|(cookie, _)| cookie + 1);
            for (_, listed) in page {
                let is_directory = listed.kind == FileKind::Directory;
                let name = text(&listed.name) + if is_directory { "/" } else { "" };
                let is_pending =
                    layout::dirty(&self.mirror.volume.view().await, listed.inode).await?;
                if self.has_seen(&name) || is_pending.is_some() {
                    continue;
                }
                if is_directory {
                    let _turn = self.mirror.directories.lock(listed.inode).await;
                    if !self.mirror.list(listed.inode, false).await? {
                        continue;
                    }
                }
                has_removed_directory |= self.remove(&name).await? && is_directory;
            }
        }
        if !self.has_seen("")
            && layout::known(&self.mirror.volume.view().await, &self.prefix).await?.is_some()
        {
            self.remove("").await?;
        }
        Ok(has_removed_directory)
    }

    async fn remove(&self, name: &str) -> Result<bool> {
        let writer = self.mirror.writer().await?;
        let (mut draft, mut touched) = (Draft::new(&writer), vec![self.directory]);
        let is_removed = match name.strip_suffix('/') {
            _ if !self.applies(&draft).await? => false,
            Some(bare) => self.remove_directory(&mut draft, bare, &mut touched).await?,
            None if !name.is_empty() => self.remove_file(&mut draft, name, &mut touched).await?,
            None if self.is_in_flux(&draft, &self.prefix).await? => false,
            None => layout::forget(&mut draft, &self.prefix).await.map(|()| true)?,
        };
        if is_removed {
            let changes = draft.into_changes();
            let committed = commit(writer, changes).await;
            self.mirror.outdate(&touched);
            committed?;
        }
        Ok(is_removed)
    }

    /// Only if the bucket had all of it. Whoever has it open goes on with the old version.
    pub async fn remove_file(
        &self,
        draft: &mut Draft<'_, impl Tree>,
        name: &str,
        touched: &mut Vec<u64>,
    ) -> Result<bool> {
        let (key, site) = (self.key(name), Site::new(self.directory, name));
        let (named, known) = (find(draft, &site).await?, layout::known(draft, &key).await?);
        let Some((named, known)) = named.zip(known) else { return Ok(false) };
        if named.inode != known.inode || self.is_in_flux(draft, &key).await? {
            return Ok(false);
        }
        layout::forget(draft, &key).await?;
        self.unlink(draft, site, false).await?;
        if inode(draft, named.inode).await?.links == 0 {
            draft.put(layout::ousted_key(named.inode), Default::default());
        }
        touched.push(named.inode);
        Ok(true)
    }

    async fn remove_directory(
        &self,
        draft: &mut Draft<'_, impl Tree>,
        name: &str,
        touched: &mut Vec<u64>,
    ) -> Result<bool> {
        let (prefix, site) = (self.key(name) + "/", Site::new(self.directory, name));
        let named = find(draft, &site).await?.filter(|named| named.kind == FileKind::Directory);
        let Some(named) = named else { return Ok(false) };
        let is_needed = inode(draft, named.inode).await?.size > 0
            || layout::dirty(draft, named.inode).await?.is_some()
            || layout::has(draft, by_number(UNLISTED, named.inode)).await?
            || layout::has_under(draft, &prefix).await?
            || self.watch.saw_under(&prefix);
        if !is_needed {
            self.unlink(draft, site, true).await?;
            touched.push(named.inode);
        }
        Ok(!is_needed)
    }

    async fn unlink(
        &self,
        draft: &mut Draft<'_, impl Tree>,
        site: Site,
        is_directory: bool,
    ) -> Result<()> {
        let (operation, now) =
            (Operation::Unlink { site, is_directory }, self.mirror.runtime().now());
        Ok(apply(draft, &operation, Bytes::new(), now.into()).await.map(drop)?)
    }
}
