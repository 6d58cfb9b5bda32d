//! A guest's memory on a device, stored so that saving it again writes only what has changed.
//!
//! Memory is cut into *stripes* of 256 pages, each stored after a block of its pages' digests. A
//! digest is either zero or true of the stored page, wherever a save was cut short.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use coppice_device::{BLOCK_BYTES, BlockDevice, Write};
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::Error;
use crate::error::failed_to;
use crate::memory::{HUGE_PAGE, Mapping};

pub(crate) const PAGE: usize = BLOCK_BYTES as usize;
const DIGEST: usize = 16;
/// The memory in one stripe.
pub(crate) const STRIPE: usize = PAGE / DIGEST * PAGE;
const STORED_STRIPE_BYTES: u64 = (PAGE + STRIPE) as u64;
const STRIPES_PER_HUGE_PAGE: u64 = (HUGE_PAGE / STRIPE) as u64;
/// With this much data in it, a huge page is worth the memory that its holes then take.
const HUGE_PAGE_DATA_MIN: usize = HUGE_PAGE / 4 * 3;
pub(crate) const KEY_BYTES: usize = 32;
/// Enough to keep a few cores busy while others wait for the network. Each holds one stripe.
const WORKERS: usize = 8;
const FILL: &str = "fill the guest's memory";

/// GMAC, which is several times faster than a hash. One nonce is enough, because no guest sees
/// the key or a digest: without those, it cannot make two pages collide.
pub(crate) struct Digester(LessSafeKey);

impl Digester {
    pub fn new(key: &[u8; KEY_BYTES]) -> Result<Self, Error> {
        Ok(Self(LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key).map_err(Error::Cipher)?)))
    }

    fn digests(&self, pages: &[u8]) -> Result<Vec<u8>, Error> {
        let mut digests = Vec::with_capacity(PAGE);
        for page in pages.chunks(PAGE) {
            let nonce = Nonce::assume_unique_for_key([0; 12]);
            let tag = self.0.seal_in_place_separate_tag(nonce, Aad::from(page), &mut []);
            digests.extend_from_slice(tag.map_err(Error::Cipher)?.as_ref());
        }
        digests.resize(PAGE, 0);
        Ok(digests)
    }
}

/// The stripes that follow one another from `start`.
#[derive(Clone)]
pub(crate) struct Stripes<D> {
    pub device: D,
    pub start: u64,
}

impl<D: BlockDevice + Clone> Stripes<D> {
    /// Where a stripe's digests are. Its pages follow.
    pub fn offset(&self, index: u64) -> u64 {
        self.start + index * STORED_STRIPE_BYTES
    }

    /// Stores up to a stripe of whole pages, and returns how many bytes of them had changed.
    pub async fn write(&self, index: u64, pages: &[u8], digester: &Digester) -> Result<u64, Error> {
        let (start, new) = (self.offset(index), digester.digests(pages)?);
        let mut old = vec![0; PAGE];
        self.device.read(start, &mut old).await?;
        let offsets = (start + BLOCK_BYTES..).step_by(PAGE);
        let writes = offsets.zip(pages.chunks(PAGE)).map(|(offset, data)| Write { offset, data });
        let has_changed = old.chunks(DIGEST).zip(new.chunks(DIGEST)).map(|(old, new)| old != new);
        let changed = writes.zip(has_changed).filter_map(|(write, is_new)| is_new.then_some(write));
        let changed = Vec::from_iter(changed);
        if changed.is_empty() {
            return Ok(0);
        }
        // Each step completes before the next starts, so whatever survives of them is a prefix.
        if old.iter().any(|byte| *byte != 0) {
            self.device.write_zeroes(start, BLOCK_BYTES).await?;
        }
        self.device.write(&changed).await?;
        self.device.write(&[Write { offset: start, data: &new }]).await?;
        let is_stored = |write: &&Write<'_>| write.data != [0; PAGE];
        Ok(changed.iter().filter(is_stored).count() as u64 * BLOCK_BYTES)
    }

    pub async fn read(&self, index: u64, pages: &mut [u8]) -> Result<(), Error> {
        Ok(self.device.read(self.offset(index) + BLOCK_BYTES, pages).await?)
    }

    /// Stores `memory`, which must not change meanwhile. Returns the bytes that had changed.
    pub async fn save(&self, memory: &Arc<File>, digester: &Arc<Digester>) -> Result<u64, Error> {
        let queue = Queue::up_to(count_stripes(memory)?);
        let mut next = 0;
        while next < queue.count {
            let used = next_used(memory, next)?.unwrap_or(queue.count);
            if used > next {
                let (start, end) = (self.offset(next), self.offset(used));
                self.device.write_zeroes(start, end - start).await?;
            }
            next = used + 1;
        }
        let work = |queue: Arc<Queue>| {
            let (stripes, memory, digester) = (self.clone(), memory.clone(), digester.clone());
            async move {
                let (mut pages, mut changed_bytes) = (vec![0; STRIPE], 0);
                while let Some(index) = queue.take().await {
                    if next_used(&memory, index)? == Some(index) {
                        let read = memory.read_exact_at(&mut pages, index * STRIPE as u64);
                        read.map_err(failed_to("read the guest's memory"))?;
                        changed_bytes += stripes.write(index, &pages, &digester).await?;
                    }
                }
                Ok(changed_bytes)
            }
        };
        queue.share_out(work).await
    }

    /// Fills `memory`, which is new and which nobody else touches meanwhile.
    pub async fn load(&self, memory: &Arc<File>) -> Result<(), Error> {
        let count = count_stripes(memory)?;
        let mapping = Arc::new(Mapping::new(memory.clone()).map_err(failed_to(FILL))?);
        let work = |queue: Arc<Queue>| {
            let (stripes, memory, mapping) = (self.clone(), memory.clone(), mapping.clone());
            async move {
                while let Some(page) = queue.take().await {
                    let first = page * STRIPES_PER_HUGE_PAGE;
                    let indexes = first..count.min(first + STRIPES_PER_HUGE_PAGE);
                    stripes.load_huge_page(indexes, &memory, &mapping).await?;
                }
                Ok(0)
            }
        };
        Queue::up_to(count.div_ceil(STRIPES_PER_HUGE_PAGE)).share_out(work).await.map(drop)
    }

    /// Where there is little data, pages of zeroes stay holes, which cost no memory.
    async fn load_huge_page(
        &self,
        indexes: Range<u64>,
        memory: &File,
        mapping: &Mapping,
    ) -> Result<(), Error> {
        let mut stored = Vec::new();
        for index in indexes.clone() {
            stored.push(self.data_of(index).await?);
        }
        if stored.iter().flatten().map(Range::len).sum::<usize>() >= HUGE_PAGE_DATA_MIN {
            // SAFETY: so much data takes all of its stripes, and only one worker gets each number.
            let page = unsafe { mapping.huge_page(indexes.start / STRIPES_PER_HUGE_PAGE) };
            for (index, pages) in indexes.zip(page.map_err(failed_to(FILL))?.chunks_mut(STRIPE)) {
                self.read(index, pages).await?;
            }
            return Ok(());
        }
        for (index, stretches) in indexes.zip(stored).filter(|(_, data)| !data.is_empty()) {
            let mut pages = vec![0; STRIPE];
            self.read(index, &mut pages).await?;
            for data in stretches {
                let offset = index * STRIPE as u64 + data.start as u64;
                memory.write_all_at(&pages[data], offset).map_err(failed_to(FILL))?;
            }
        }
        Ok(())
    }

    /// The parts of a stripe's pages that are not holes.
    async fn data_of(&self, index: u64) -> Result<Vec<Range<usize>>, Error> {
        let (start, mut done, mut data) = (self.offset(index) + BLOCK_BYTES, 0, Vec::new());
        while done < STRIPE {
            let (offset, rest) = (start + done as u64, (STRIPE - done) as u64);
            for stretch in self.device.allocation(offset, rest, STRIPE / PAGE).await? {
                let bytes = done..done + stretch.length as usize;
                done = bytes.end;
                data.extend(stretch.is_data.then_some(bytes));
            }
        }
        Ok(data)
    }
}

fn count_stripes(memory: &File) -> Result<u64, Error> {
    Ok(memory.metadata().map_err(failed_to("measure the guest's memory"))?.len() / STRIPE as u64)
}

/// The first stripe from `index` on that the guest has ever touched.
fn next_used(memory: &File, index: u64) -> Result<Option<u64>, Error> {
    match seek(memory, SeekFrom::Data(index * STRIPE as u64)) {
        Err(Errno::NXIO) => Ok(None),
        found => Ok(Some(found.map_err(failed_to("scan the guest's memory"))? / STRIPE as u64)),
    }
}

/// Numbers, for several workers to take.
struct Queue {
    next: AtomicU64,
    count: u64,
}

impl Queue {
    fn up_to(count: u64) -> Self {
        Self { next: 0.into(), count }
    }

    async fn take(&self) -> Option<u64> {
        tokio::task::yield_now().await;
        Some(self.next.fetch_add(1, Ordering::Relaxed)).filter(|index| *index < self.count)
    }

    /// Adds up the workers' results. Even after a failure it returns only when all have ended.
    async fn share_out<F>(self, work: impl Fn(Arc<Self>) -> F) -> Result<u64, Error>
    where
        F: Future<Output = Result<u64, Error>> + Send + 'static,
    {
        let (queue, mut workers) = (Arc::new(self), tokio::task::JoinSet::new());
        for _ in 0..WORKERS {
            let (work, queue) = (work(queue.clone()), queue.clone());
            let give_up = move |_: &Error| queue.next.store(queue.count, Ordering::Relaxed);
            workers.spawn(async move { work.await.inspect_err(give_up) });
        }
        workers.join_all().await.into_iter().sum()
    }
}

#[cfg(test)]
mod tests;
