//! A bucket in memory that is slow, fails before or after a request's effect, and pages oddly.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use coppice_bucket::Settings;
use coppice_bucket::store::{
    Abilities, Connector, Destination, Metadata, Object, Page, Part, PartContent, Store, StoreError,
};
use coppice_sim::Dice;
use parking_lot::{Mutex, MutexGuard};

type Result<T> = std::result::Result<T, StoreError>;

#[derive(Clone)]
pub struct MemoryBucket(Arc<Mutex<Contents>>, Dice);

#[derive(Default)]
pub struct Contents {
    pub objects: BTreeMap<String, (Bytes, Metadata)>,
    pub uploads: BTreeMap<String, BTreeMap<usize, Bytes>>,
    /// One request in so many fails. Zero for none.
    pub failure_odds: u32,
    pub read_bytes: u64,
}

/// As in S3, equal bytes have equal tags.
fn tag(bytes: &[u8]) -> String {
    format!("{:08x}-{}", crc32fast::hash(bytes), bytes.len())
}

impl Contents {
    fn object(&self, key: &str, is_whole: bool) -> Option<Object> {
        let (bytes, metadata) = self.objects.get(key)?;
        let (tag, size_bytes, metadata) =
            (tag(bytes), bytes.len() as u64, is_whole.then(|| metadata.clone()));
        Some(Object {
            tag,
            size_bytes,
            modified: Default::default(),
            metadata,
            is_versioned: false,
        })
    }

    fn require(&self, key: &str, wanted: Option<&str>) -> Result<()> {
        let found = self.objects.get(key).map(|(bytes, _)| tag(bytes));
        if found.as_deref() == wanted { Ok(()) } else { Err(StoreError::Changed) }
    }

    fn range(&self, key: &str, tag: &str, bytes: &Range<u64>) -> Result<Bytes> {
        self.require(key, Some(tag))?;
        Ok(self.objects[key].0.slice(bytes.start as usize..bytes.end as usize))
    }

    fn put(&mut self, to: &Destination, body: Bytes) -> Result<String> {
        self.require(&to.key, to.replaces.as_deref())?;
        assert_eq!(body.len() as u64, to.size_bytes);
        self.objects.insert(to.key.clone(), (body.clone(), to.metadata.clone()));
        Ok(tag(&body))
    }

    fn add_part(&mut self, upload: &str, part: &Part) -> Result<String> {
        let bytes = match &part.content {
            PartContent::Bytes(bytes) => bytes.clone(),
            PartContent::Copy { key, tag } => self.range(key, tag, &part.bytes)?,
        };
        self.uploads.get_mut(upload).ok_or(StoreError::Changed)?.insert(part.index, bytes);
        Ok(String::new())
    }
}

impl MemoryBucket {
    pub fn new(dice: Dice) -> Self {
        Self(Arc::default(), dice)
    }

    pub fn dice(&self) -> Dice {
        self.1.clone()
    }

    pub fn contents(&self) -> MutexGuard<'_, Contents> {
        self.0.lock()
    }

    async fn travel(&self) -> Result<()> {
        let millis = if self.1.one_in(12) { self.1.within(0..1500) } else { self.1.within(0..30) };
        tokio::time::sleep(Duration::from_millis(millis)).await;
        let is_lost = self.1.one_in(self.contents().failure_odds);
        if is_lost { Err(StoreError::Unavailable("lost".into())) } else { Ok(()) }
    }

    async fn request<T>(&self, act: impl FnOnce(&mut Contents) -> Result<T>) -> Result<T> {
        self.travel().await?;
        let outcome = act(&mut self.contents());
        self.travel().await.and(outcome)
    }
}

impl Connector for MemoryBucket {
    fn connect(&self, _: &Settings) -> Result<Arc<dyn Store>> {
        Ok(Arc::new(self.clone()))
    }
}

#[async_trait]
impl Store for MemoryBucket {
    fn abilities(&self) -> Abilities {
        Abilities {
            copies_parts: true,
            needs_equal_parts: false,
            needs_parts_in_order: false,
            lists_in_order: true,
        }
    }

    async fn list(
        &self,
        prefix: &str,
        is_shallow: bool,
        _: usize,
        next: Option<&str>,
    ) -> Result<Page> {
        let (count, serial) = (self.1.one_of([0, 1, 3, 1000, 1000]), self.1.seed());
        let mut after = next.map_or("", |next| next.split_once(':').unwrap().1).to_owned();
        self.request(|contents| {
            let (mut page, mut taken) = (Page::default(), 0);
            for key in contents.objects.keys().filter(|key| key.starts_with(prefix)) {
                let slash = key[prefix.len()..].find('/').filter(|_| is_shallow);
                let name = slash.map_or(&**key, |slash| &key[..prefix.len() + slash + 1]);
                if *name <= *after {
                    continue;
                }
                if taken == count {
                    page.next = Some(format!("{serial}:{after}"));
                    break;
                }
                (taken, after) = (taken + 1, name.into());
                match slash {
                    Some(_) => page.prefixes.push(name.into()),
                    None => page.objects.push((key.clone(), contents.object(key, false).unwrap())),
                }
            }
            Ok(page)
        })
        .await
    }

    async fn head(&self, key: &str) -> Result<Option<Object>> {
        self.request(|contents| Ok(contents.object(key, true))).await
    }

    async fn get(&self, key: &str, tag: &str, bytes: Range<u64>) -> Result<Bytes> {
        self.contents().read_bytes += bytes.end - bytes.start;
        self.request(|contents| contents.range(key, tag, &bytes)).await
    }

    async fn put(&self, to: &Destination, body: Bytes) -> Result<String> {
        self.request(|contents| contents.put(to, body)).await
    }

    async fn begin_upload(&self, _: &Destination) -> Result<String> {
        let id = self.1.seed().to_string();
        self.request(|contents| Ok(contents.uploads.insert(id.clone(), BTreeMap::new()))).await?;
        Ok(id)
    }

    async fn add_part(&self, _: &Destination, upload: &str, part: &Part) -> Result<String> {
        self.request(|contents| contents.add_part(upload, part)).await
    }

    async fn finish_upload(
        &self,
        to: &Destination,
        upload: &str,
        _: &[String],
        last: &Part,
    ) -> Result<String> {
        self.request(|contents| {
            contents.add_part(upload, last)?;
            let body = Vec::from_iter(contents.uploads[upload].values().cloned()).concat();
            contents.put(to, body.into()).inspect(|_| drop(contents.uploads.remove(upload)))
        })
        .await
    }

    async fn abort_upload(&self, _: &str, upload: &str) -> Result<()> {
        self.request(|contents| Ok(contents.uploads.remove(upload))).await.map(drop)
    }

    async fn delete(&self, key: &str, tag: &str) -> Result<()> {
        self.request(|contents| {
            contents.require(key, Some(tag)).map(|()| drop(contents.objects.remove(key)))
        })
        .await
    }
}
