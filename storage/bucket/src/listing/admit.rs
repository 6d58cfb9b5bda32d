//! Putting what a listing shows into the tree. What has changed here and is not written back stays.

use bytes::Bytes;
use coppice_posix::layout::{store, store_inode};
use coppice_posix::query::{find, inode};
use coppice_posix::{FileKind, Inode, NAME_BYTES_MAX, NewInode, Operation, Outcome, Site, apply};
use coppice_volume::keyed::{Draft, Priority};

use super::is_name;
use super::run::{Entry, Listing};
use crate::HiddenReason;
use crate::attributes::{has_mode, interpret, modified, stamp};
use crate::error::Result;
use crate::layout::{
    self, HIDDEN, Known, OBJECT_BYTES_MAX, Tree, UNLISTED, by_number, under_number,
};
use crate::status::REPORTS_MAX;
use crate::store::Object;

impl Listing<'_> {
    /// False if the listing no longer applies.
    pub async fn admit(&mut self, entries: Vec<Entry>, is_first_page: bool) -> Result<bool> {
        let mirror = self.mirror;
        let _gate = mirror.gate.read().await;
        let mut writer = mirror.volume.writer(Priority::Data).await?;
        if !self.applies(&writer).await? {
            return Ok(false);
        }
        let hidden = under_number(HIDDEN, self.directory);
        if is_first_page && layout::has_any(&writer, hidden.clone()).await? {
            let mut draft = Draft::new(&writer);
            draft.clear(hidden);
            writer.stage(draft.into_changes()).await?;
        }
        let (before, mut touched) = (inode(&writer, self.directory).await?, Vec::new());
        let admitted = async {
            for entry in entries {
                let mut draft = Draft::new(&writer);
                self.admit_entry(&mut draft, entry, &mut touched).await?;
                writer.stage(draft.into_changes()).await?;
            }
            let after = inode(&writer, self.directory).await?;
            if after != before {
                // Entries that were there all along are no change to the directory.
                let now = mirror.runtime().now().into();
                let (modified, changed) =
                    if self.is_first { (before.modified, before.changed) } else { (now, now) };
                let mut draft = Draft::new(&writer);
                store_inode(
                    &mut draft,
                    self.directory,
                    &Inode { modified, changed, ..after.clone() },
                );
                writer.stage(draft.into_changes()).await?;
                // No mount has seen the entries of a directory that was never listed.
                if !self.is_first || stamp(&after) != stamp(&before) {
                    touched.push(self.directory);
                }
            }
            Ok(writer.commit().await?)
        };
        let admitted: Result<()> = admitted.await;
        touched.extend(admitted.is_err().then_some(self.directory));
        mirror.outdate(&touched);
        admitted.map(|()| true)
    }

    fn hide(&mut self, draft: &mut Draft<'_, impl Tree>, key: &str, reason: HiddenReason) {
        if self.hidden_count < REPORTS_MAX && key.len() <= coppice_volume::keyed::NAME_BYTES_MAX {
            store(draft, by_number(HIDDEN, self.directory).named(key), &reason);
        }
        self.hidden_count += 1;
    }

    async fn admit_entry(
        &mut self,
        draft: &mut Draft<'_, impl Tree>,
        entry: Entry,
        touched: &mut Vec<u64>,
    ) -> Result<()> {
        let (key, bare) =
            (self.key(&entry.name), entry.name.strip_suffix('/').unwrap_or(&entry.name));
        let size_bytes = entry.object.as_ref().map_or(0, |object| object.size_bytes);
        let flaw = match () {
            () if entry.name.is_empty() => {
                (size_bytes > 0).then_some(HiddenReason::DirectoryWithContents)
            }
            () if bare.len() > NAME_BYTES_MAX || !self.mirror.link.can_name(key.len()) => {
                Some(HiddenReason::NameTooLong)
            }
            () if !is_name(bare) => Some(HiddenReason::InvalidName),
            () => (size_bytes > OBJECT_BYTES_MAX).then_some(HiddenReason::TooLarge),
        };
        if let Some(reason) = flaw {
            self.hide(draft, &key, reason);
            return Ok(());
        }
        let site = Site::new(self.directory, bare);
        match &entry.object {
            _ if bare != entry.name => self.admit_directory(draft, &site, &entry, touched).await,
            _ if self.is_in_flux(draft, &key).await? => Ok(()),
            Some(marker) if bare.is_empty() => self.admit_marker(draft, marker).await,
            Some(object) => {
                if let Some(known) = layout::known(draft, &key).await?
                    && (known.tag == object.tag || !self.remove_file(draft, bare, touched).await?)
                {
                    return Ok(());
                }
                match find(draft, &site).await? {
                    None => self.create_file(draft, &site, &entry, object).await?,
                    Some(named) if named.kind == FileKind::Directory => {
                        self.hide(draft, &key, HiddenReason::DirectoryOfSameName);
                    }
                    // Write-back will find the conflict.
                    Some(_) => {}
                }
                Ok(())
            }
            None => Ok(()),
        }
    }

    /// Whether write-back knows better than this listing.
    pub async fn is_in_flux(&self, tree: &impl Tree, key: &str) -> Result<bool> {
        if self.watch.saw(key) || layout::intent(tree, key).await?.is_some() {
            return Ok(true);
        }
        let Some(known) = layout::known(tree, key).await? else { return Ok(false) };
        Ok(layout::dirty(tree, known.inode).await?.is_some())
    }

    async fn admit_marker(&self, draft: &mut Draft<'_, impl Tree>, marker: &Object) -> Result<()> {
        let old = layout::known(draft, &self.prefix).await?;
        let mut directory = inode(draft, self.directory).await?;
        let is_described = has_mode(marker);
        let is_settled = layout::dirty(draft, self.directory).await?.is_none();
        if is_described && (is_settled || self.is_first) {
            let NewInode { permissions, uid, gid, .. } = interpret(Some(marker), true);
            directory = Inode { permissions, uid, gid, ..directory };
        }
        let stamp =
            if is_described && (is_settled || self.is_first) { stamp(&directory) } else { 0 };
        let (inode, tag) = (self.directory, marker.tag.clone());
        let known = Known { inode, tag, size_bytes: 0, era: 0, stamp };
        if old.as_ref() != Some(&known) {
            store_inode(draft, self.directory, &directory);
            layout::record(draft, &self.prefix, Some(&known), None).await?;
        }
        Ok(())
    }

    async fn admit_directory(
        &mut self,
        draft: &mut Draft<'_, impl Tree>,
        site: &Site,
        entry: &Entry,
        touched: &mut Vec<u64>,
    ) -> Result<()> {
        let (prefix, bare) = (self.key(&entry.name), layout::text(&site.name));
        // Then it was removed or renamed here, and the bucket has yet to hear of it.
        if self.watch.saw_under(&prefix) || layout::has_under(draft, &prefix).await? {
            return Ok(());
        }
        if let Some(named) = find(draft, site).await? {
            if named.kind == FileKind::Directory || !self.remove_file(draft, &bare, touched).await?
            {
                return Ok(());
            }
            if self.seen.contains(&crate::cache::number(bare.as_bytes())) {
                self.hide(draft, &self.key(&bare), HiddenReason::DirectoryOfSameName);
            }
        }
        let new = interpret(entry.object.as_ref(), true);
        let time =
            entry.object.as_ref().map_or_else(|| self.mirror.runtime().now().into(), modified);
        let (number, _) = create(draft, site, new, time).await?;
        store(draft, by_number(UNLISTED, number), &prefix);
        Ok(())
    }

    async fn create_file(
        &self,
        draft: &mut Draft<'_, impl Tree>,
        site: &Site,
        entry: &Entry,
        object: &Object,
    ) -> Result<()> {
        let new = NewInode { target: entry.target.clone(), ..interpret(Some(object), false) };
        let (number, mut file) = create(draft, site, new, modified(object)).await?;
        let size_bytes = object.size_bytes;
        if has_mode(object) {
            draft.put(layout::mode_known_key(number), Default::default());
        }
        if file.kind == FileKind::File {
            (file.size, file.data_bytes) = (size_bytes, size_bytes);
            store_inode(draft, number, &file);
            layout::put_bucket_runs(draft, number, size_bytes);
        }
        let (era, tag) = (layout::ledger(draft).await?.era, object.tag.clone());
        let known = Known { inode: number, tag, size_bytes, era, stamp: stamp(&file) };
        Ok(layout::record_object(draft, &self.key(&entry.name), &known).await?)
    }
}

async fn create(
    draft: &mut Draft<'_, impl Tree>,
    site: &Site,
    new: NewInode,
    time: coppice_posix::Time,
) -> Result<(u64, Inode)> {
    let operation = Operation::Create { site: site.clone(), new };
    let Outcome::Created(number) = apply(draft, &operation, Bytes::new(), time).await? else {
        unreachable!("that is what a creation gives");
    };
    Ok((number, inode(draft, number).await?))
}
