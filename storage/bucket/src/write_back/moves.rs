//! A directory is renamed in one record, and what lies under it is queued afterwards.

use coppice_posix::FileKind;
use coppice_posix::layout::{load, store};
use coppice_posix::query::entries;
use coppice_volume::keyed::{Draft, Source};
use futures::future::join_all;

use crate::BucketMirror;
use crate::error::Result;
use crate::layout::{MOVED, all, by_number, value};

const DIRECTORIES_AT_ONCE: usize = 16;
const ENTRIES_PER_STEP: usize = 256;

impl BucketMirror {
    /// Until this is done no key may be written: it might be one that has yet to be listed.
    pub(super) async fn expand_moves(&self) -> Result<()> {
        let _turn = self.expanding.lock().await;
        loop {
            let moved = self.volume.view().await.take(&mut all(MOVED), DIRECTORIES_AT_ONCE).await?;
            if moved.is_empty() {
                return Ok(());
            }
            let listings = moved.iter().map(|item| self.list_once(item.key.number, false));
            join_all(Vec::from_iter(listings)).await.into_iter().collect::<Result<()>>()?;
            for item in moved {
                self.expand(item.key.number, value(&item)?).await?;
            }
        }
    }

    async fn expand(&self, directory: u64, serial: u64) -> Result<()> {
        let mut from = Some(0);
        while let Some(cookie) = from {
            let mut writer = self.writer().await?;
            let page = entries(&writer, directory, cookie, ENTRIES_PER_STEP).await?;
            from = page.get(ENTRIES_PER_STEP - 1).map(|(cookie, _)| cookie + 1);
            for (_, listed) in page {
                let mut draft = Draft::new(&writer);
                if listed.kind == FileKind::Directory {
                    store(&mut draft, by_number(MOVED, listed.inode), &self.next_serial());
                }
                self.mark_dirty(&mut draft, listed.inode, 0, false).await?;
                writer.stage(draft.into_changes()).await?;
            }
            if from.is_none() && load(&writer, by_number(MOVED, directory)).await? == Some(serial) {
                let mut draft = Draft::new(&writer);
                draft.remove(by_number(MOVED, directory));
                writer.stage(draft.into_changes()).await?;
            }
            writer.commit().await?;
        }
        Ok(())
    }
}
