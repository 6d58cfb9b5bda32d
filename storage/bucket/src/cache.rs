//! Objects' bytes for all of a host's volumes: the latest in memory, and more on its disk.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use coppice_log::Segments;
use coppice_runtime::{Budget, CacheReading, Lookups, Reservation};
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};

use crate::BucketError;
use crate::error::Result;
use crate::layout::Base;
use crate::link::Link;

const PAGE_BYTES: u64 = 1 << 20;
/// The most that one request reads.
const SPAN_PAGES: u64 = 8;
pub(crate) const SPAN_BYTES: u64 = SPAN_PAGES * PAGE_BYTES;
const PAGES_AHEAD_MAX: u64 = 48;
/// More than a mount asks for at once.
const PAGES_BEHIND: u64 = 16;
const REQUESTS_AHEAD_MAX: usize = 48;
/// What a page takes in memory beside its bytes.
const PAGE_OVERHEAD_BYTES: usize = 256;

type Name = [u8; 32];
/// A request that is under way: where in the object it starts, and its bytes.
type Flight = (u64, Shared<BoxFuture<'static, Result<Bytes>>>);

pub(crate) fn number(bytes: &[u8]) -> u64 {
    let hash = blake3::hash(bytes);
    u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]))
}

#[derive(Clone)]
pub(crate) struct Cache(Arc<Pages>);

struct Pages {
    segments: Segments,
    memory: Mutex<Memory>,
    bytes_max: usize,
    lookups: Lookups,
    ahead: Budget,
    requests_ahead: Semaphore,
    /// For bytes on their way to the disk. When it is spent, they do not go there.
    spilling: Budget,
}

/// First in, first out: a cleverer policy would drop what was read ahead before it is used.
#[derive(Default)]
struct Memory {
    pages: BTreeMap<Name, Bytes>,
    order: VecDeque<Name>,
    bytes: usize,
    flights: BTreeMap<Name, Flight>,
}

impl Memory {
    /// Its place in the order counts until that is reached.
    fn forget(&mut self, name: &Name) {
        self.bytes -= self.pages.remove(name).map_or(0, |page| page.len());
    }
}

/// One version of one object.
#[derive(Clone)]
pub(crate) struct Cached {
    cache: Cache,
    link: Arc<Link>,
    base: Arc<Base>,
    name: Name,
}

impl Cache {
    pub fn new(segments: Segments, bytes_max: u64) -> Self {
        Self(Arc::new(Pages {
            segments,
            memory: Mutex::default(),
            bytes_max: bytes_max as usize,
            lookups: Lookups::default(),
            ahead: Budget::new(bytes_max / 2),
            requests_ahead: Semaphore::new(REQUESTS_AHEAD_MAX),
            spilling: Budget::new(bytes_max / 4),
        }))
    }

    pub fn reading(&self) -> CacheReading {
        self.0.lookups.reading(self.0.memory.lock().bytes as u64, self.0.bytes_max as u64)
    }

    pub fn object(&self, link: &Arc<Link>, base: &Base) -> Cached {
        let name = blake3::hash(&coppice_posix::layout::encode(&(link.source, base))).into();
        Cached { cache: self.clone(), link: link.clone(), base: Arc::new(base.clone()), name }
    }

    fn remember(&self, name: Name, page: Bytes) {
        let memory = &mut *self.0.memory.lock();
        let weight = page.len() + PAGE_OVERHEAD_BYTES;
        if memory.pages.insert(name, page).is_none() {
            memory.order.push_back(name);
            memory.bytes += weight;
        }
        while let Some(oldest) = memory.order.pop_front_if(|_| memory.bytes > self.0.bytes_max) {
            memory.forget(&oldest);
            memory.bytes -= PAGE_OVERHEAD_BYTES;
        }
    }
}

fn pages_of(bytes: &Range<u64>) -> Range<u64> {
    bytes.start / PAGE_BYTES..bytes.end.div_ceil(PAGE_BYTES)
}

/// The part of `bytes` that lies in `data`, which starts at `offset`.
fn cut(data: &Bytes, offset: u64, bytes: &Range<u64>) -> Bytes {
    let within = |place: u64| (place.saturating_sub(offset) as usize).min(data.len());
    data.slice(within(bytes.start)..within(bytes.end))
}

impl Cached {
    fn page_name(&self, page: u64) -> Name {
        blake3::keyed_hash(&self.name, &page.to_le_bytes()).into()
    }

    fn bytes_of(&self, pages: Range<u64>) -> Range<u64> {
        pages.start * PAGE_BYTES..self.base.size_bytes.min(pages.end * PAGE_BYTES)
    }

    fn has(&self, memory: &Memory, page: u64) -> bool {
        let name = self.page_name(page);
        memory.pages.contains_key(&name)
            || memory.flights.contains_key(&name)
            || self.cache.0.segments.has_foreign(name)
    }

    /// For bytes of the first page.
    pub fn peek(&self, bytes: Range<u64>) -> Option<Bytes> {
        let page = self.cache.0.memory.lock().pages.get(&self.page_name(0)).cloned()?;
        self.cache.0.lookups.hits.add(1);
        (bytes.end <= page.len() as u64).then(|| cut(&page, 0, &bytes))
    }

    /// Takes in bytes that start at a page.
    pub fn remember(&self, offset: u64, data: &Bytes) {
        for page in pages_of(&(offset..offset + data.len() as u64)) {
            let bytes = cut(data, offset, &self.bytes_of(page..page + 1));
            self.cache.remember(self.page_name(page), bytes);
        }
    }

    async fn spill(&self, offset: u64, data: &Bytes) {
        for page in pages_of(&(offset..offset + data.len() as u64)) {
            let bytes = cut(data, offset, &self.bytes_of(page..page + 1));
            self.cache.0.segments.cache_foreign(self.page_name(page), &bytes).await;
        }
    }

    /// Makes one request for `pages`, which goes on if nobody waits for it.
    fn launch(&self, memory: &mut Memory, pages: Range<u64>, ahead: Option<Reservation>) -> Flight {
        let (bytes, (sender, receiver)) = (self.bytes_of(pages.clone()), oneshot::channel());
        let stopped = |_| Err(BucketError::Files(coppice_files::FilesError::NewTenure));
        let landing = receiver.map(move |sent| sent.unwrap_or_else(stopped)).boxed().shared();
        let (flight, this) = ((bytes.start, landing), self.clone());
        memory.flights.extend(pages.clone().map(|page| (self.page_name(page), flight.clone())));
        self.cache.0.segments.runtime().spawn(async move {
            let shared = &this.cache.0;
            let turn =
                if ahead.is_some() { shared.requests_ahead.acquire().await.ok() } else { None };
            let read = this.link.get(&this.base.key, &this.base.tag, bytes.clone()).await;
            read.iter().for_each(|data| this.remember(bytes.start, data));
            pages.for_each(|page| drop(shared.memory.lock().flights.remove(&this.page_name(page))));
            _ = sender.send(read.clone());
            drop((turn, ahead));
            if let Ok(data) = read
                && let Some(_room) = shared.spilling.try_reserve(data.len())
            {
                this.spill(bytes.start, &data).await;
            }
        });
        flight
    }

    /// From `first`, the pages before `end` that one request should bring.
    fn stretch(&self, memory: &Memory, first: u64, end: u64) -> Range<u64> {
        let end = end.min(first + SPAN_PAGES);
        first..(first + 1..end).find(|page| self.has(memory, *page)).unwrap_or(end)
    }

    /// Starts to fetch what is missing of `bytes`, as far as the budget allows.
    pub fn fetch_ahead(&self, bytes: Range<u64>) {
        let mut pages = pages_of(&(bytes.start..bytes.end.min(self.base.size_bytes)));
        let memory = &mut *self.cache.0.memory.lock();
        while let Some(first) = pages.find(|page| !self.has(memory, *page)) {
            let stretch = self.stretch(memory, first, pages.end);
            let wanted = self.bytes_of(stretch.clone());
            let weight = (wanted.end - wanted.start) as usize + 16 * PAGE_OVERHEAD_BYTES;
            let Some(room) = self.cache.0.ahead.try_reserve(weight) else { return };
            drop(self.launch(memory, stretch, Some(room)));
        }
    }

    /// As much again as lies cached right before `bytes`, so a reader that jumps gets none.
    pub fn read_ahead_of(&self, bytes: &Range<u64>) {
        let (pages, most) = (pages_of(bytes), self.cache.0.bytes_max as u64 / 4 / PAGE_BYTES);
        let behind = {
            let memory = self.cache.0.memory.lock();
            let before = (0..pages.start).rev().take(PAGES_AHEAD_MAX as usize / 4);
            before.take_while(|page| self.has(&memory, *page)).count() as u64
        };
        if behind > 0 {
            let end = pages.start + (4 * behind).min(most).max(1);
            // Whole spans, or each read would add a request for one page.
            let end = if behind > 1 && most >= SPAN_PAGES {
                end.next_multiple_of(SPAN_PAGES)
            } else {
                end
            };
            self.fetch_ahead(bytes.start..end * PAGE_BYTES);
        }
    }

    async fn page(&self, page: u64, end: u64) -> Result<Bytes> {
        let (name, bytes) = (self.page_name(page), self.bytes_of(page..page + 1));
        let (shared, length) = (&self.cache.0, (bytes.end - bytes.start) as usize);
        if let Some(data) = shared.memory.lock().pages.get(&name) {
            shared.lookups.hits.add(1);
            return Ok(data.clone());
        }
        shared.lookups.misses.add(1);
        if let Some(data) = shared.segments.cached_foreign(name, length).await.map(Bytes::from) {
            self.cache.remember(name, data.clone());
            return Ok(data);
        }
        let (offset, landing) = {
            let memory = &mut *shared.memory.lock();
            if let Some(data) = memory.pages.get(&name) {
                return Ok(data.clone());
            }
            let flight = memory.flights.get(&name).cloned();
            flight.unwrap_or_else(|| self.launch(memory, self.stretch(memory, page, end), None))
        };
        Ok(cut(&landing.await?, offset, &bytes))
    }

    pub async fn read(&self, bytes: Range<u64>) -> Result<Bytes> {
        if bytes.end > self.base.size_bytes {
            return Err(BucketError::Changed(self.link.url(&self.base.key)));
        }
        let (pages, mut parts) = (pages_of(&bytes), Vec::new());
        for page in pages.clone() {
            parts.push(cut(&self.page(page, pages.end).await?, page * PAGE_BYTES, &bytes));
        }
        self.drop_behind(pages.start);
        Ok(coppice_files::protocol::join(parts))
    }

    /// A reader that runs through a large object then reuses a little memory, which is quicker than
    /// getting more, and pushes no small files out.
    fn drop_behind(&self, page: u64) {
        let Some(passed) = page.checked_sub(PAGES_BEHIND) else { return };
        let name = self.page_name(passed);
        if self.cache.0.segments.has_foreign(name) {
            self.cache.0.memory.lock().forget(&name);
        }
    }

    /// Returns when `bytes`, which start at a page, are on the disk.
    pub async fn warm(&self, bytes: Range<u64>) -> Result<()> {
        let shared = &self.cache.0;
        if !pages_of(&bytes).all(|page| shared.segments.has_foreign(self.page_name(page))) {
            let _room = shared.ahead.reserve((bytes.end - bytes.start) as usize).await;
            let data = self.link.get(&self.base.key, &self.base.tag, bytes.clone()).await?;
            self.remember(bytes.start, &data);
            self.spill(bytes.start, &data).await;
        }
        Ok(())
    }
}
