//! A guest's memory on a device, stored so that saving it again writes only what has changed.
//!
//! Memory is cut into *stripes* of 256 pages, each stored after a block of its pages' digests. A
//! digest is either zero or true of the stored page, wherever a save was cut short.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use coppice_device::{BLOCK_BYTES, BlockDevice, Write};
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::Error;
use crate::error::failed_to;

pub(crate) const PAGE: usize = BLOCK_BYTES as usize;
const DIGEST: usize = 16;
/// The memory in one stripe.
pub(crate) const STRIPE: usize = PAGE / DIGEST * PAGE;
const STORED_STRIPE_BYTES: u64 = (PAGE + STRIPE) as u64;
pub(crate) const KEY_BYTES: usize = 32;
/// Enough to keep a few cores busy while others wait for the network. Each holds one stripe.
const WORKERS: usize = 8;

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
        let queue = Queue::over(memory)?;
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

    /// Fills `memory`, which is new. A page of zeroes stays a hole, and so costs no memory.
    pub async fn load(&self, memory: &Arc<File>) -> Result<(), Error> {
        let work = |queue: Arc<Queue>| {
            let (stripes, memory) = (self.clone(), memory.clone());
            async move {
                let mut pages = vec![0; STRIPE];
                while let Some(index) = queue.take().await {
                    stripes.load_one(index, &mut pages, &memory).await?;
                }
                Ok(0)
            }
        };
        Queue::over(memory)?.share_out(work).await.map(drop)
    }

    async fn load_one(&self, index: u64, pages: &mut [u8], memory: &File) -> Result<(), Error> {
        let (start, mut done, mut is_read) = (self.offset(index) + BLOCK_BYTES, 0, false);
        while done < STRIPE as u64 {
            let rest = STRIPE as u64 - done;
            for stretch in self.device.allocation(start + done, rest, STRIPE / PAGE).await? {
                if stretch.is_data {
                    if !std::mem::replace(&mut is_read, true) {
                        self.read(index, pages).await?;
                    }
                    let data = &pages[done as usize..][..stretch.length as usize];
                    let filled = memory.write_all_at(data, index * STRIPE as u64 + done);
                    filled.map_err(failed_to("fill the guest's memory"))?;
                }
                done += stretch.length;
            }
        }
        Ok(())
    }
}

/// The first stripe from `index` on that the guest has ever touched.
fn next_used(memory: &File, index: u64) -> Result<Option<u64>, Error> {
    match seek(memory, SeekFrom::Data(index * STRIPE as u64)) {
        Err(Errno::NXIO) => Ok(None),
        found => Ok(Some(found.map_err(failed_to("scan the guest's memory"))? / STRIPE as u64)),
    }
}

/// The numbers of a memory's stripes, for several workers to take.
struct Queue {
    next: AtomicU64,
    count: u64,
}

impl Queue {
    fn over(memory: &File) -> Result<Self, Error> {
        let bytes = memory.metadata().map_err(failed_to("measure the guest's memory"))?.len();
        Ok(Self { next: 0.into(), count: bytes / STRIPE as u64 })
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
