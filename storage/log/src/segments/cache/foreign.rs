//! Cached bytes that belong to no segment, such as the objects of a user's bucket.

use coppice_disk::Source;

use super::{Layout, PAGE_BYTES};
use crate::{KeyId, SegmentId, Segments};

/// No segment's id has this bit. Two names that share a layout only fail each other's check.
fn layout(name: &[u8; 32], master_key: KeyId) -> Layout {
    let id = u64::from_le_bytes(std::array::from_fn(|index| name[index]));
    Layout { segment: SegmentId(id | 1 << 63), kept_bytes: None, master_key }
}

impl Segments {
    /// Keeps `plain`, encrypted, for a while. A name must always stand for the same bytes.
    pub async fn cache_foreign(&self, name: [u8; 32], plain: &[u8]) {
        let Some(cache) = &self.0.cache else { return };
        let key = self.keys().current();
        let sealed = key.seal(&name, self.runtime().random_bytes(), plain);
        // A last page that is full would not show that it is the last.
        if !(sealed.len() as u64).is_multiple_of(PAGE_BYTES) {
            cache.keep((layout(&name, key.id()), 0), &sealed, u64::MAX).await;
        }
    }

    pub fn has_foreign(&self, name: [u8; 32]) -> bool {
        let first = (layout(&name, self.keys().current().id()), 0);
        self.0.cache.as_ref().is_some_and(|cache| cache.pages.read().contains_key(&first))
    }

    pub async fn cached_foreign(&self, name: [u8; 32], length: usize) -> Option<Vec<u8>> {
        let (cache, mut sealed) = (self.0.cache.as_ref()?, Vec::new());
        let key = self.keys().current();
        let layout = layout(&name, key.id());
        for index in 0.. {
            let page = cache.pages.read().get(&(layout, index)).cloned()?;
            let (start, length) = (sealed.len(), page.length as usize);
            sealed.resize(start + length, 0);
            if !page.file.read_now(page.offset, &mut sealed[start..]) {
                let read = page.file.read(page.offset, length, Source::Cache).await.ok()?;
                sealed[start..].copy_from_slice(read.get(..length)?);
            }
            if u64::from(page.length) < PAGE_BYTES {
                break;
            }
        }
        key.open(&name, &sealed).filter(|plain| plain.len() == length)
    }
}
