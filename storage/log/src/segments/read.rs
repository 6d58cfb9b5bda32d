use std::cell::RefCell;

use coppice_disk::Source;

use super::Segments;
use super::open::OpenSegment;
use crate::extent::sealed_bytes;
use crate::record::SEGMENT_HEADER_BYTES;
use crate::{CHUNK_BYTES, Extent, LogError, Span};

/// Ciphertext passes through a buffer small enough to stay in the processor's cache.
const STEP_CHUNKS: u32 = 32;

thread_local! {
    static CIPHERTEXT: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

impl Segments {
    /// Fills `plain`, which is as long as `extent`, if that takes no waiting and nothing is wrong.
    pub fn read_now(&self, extent: Extent, plain: &mut [u8]) -> bool {
        let Some(open) = self.0.open.get(&extent.segment) else { return false };
        let mut steps = plain.chunks_mut(STEP_CHUNKS as usize * CHUNK_BYTES).zip(0..);
        CIPHERTEXT.with_borrow_mut(|sealed| {
            steps.all(|(plain, step)| {
                let stored = extent.chunks(step * STEP_CHUNKS..(step + 1) * STEP_CHUNKS).stored();
                sealed.resize(sealed.len().max(sealed_bytes(plain.len())), 0);
                let sealed = &mut sealed[..sealed_bytes(plain.len())];
                open.locate(&stored).is_ok_and(|offset| open.reader.read_now(offset, sealed))
                    && open.key.open(stored.start, sealed, plain).is_ok()
            })
        })
    }

    /// Fills `plain`, which is as long as `extent`, following the bytes if they have moved.
    pub async fn read(&self, extent: Extent, plain: &mut [u8]) -> Result<(), LogError> {
        loop {
            let open = self.open(extent.segment).await?;
            let outcome = read_copy(&open, extent, plain).await;
            if outcome.is_ok() || !self.has_moved(extent.segment, &open.record).await? {
                return outcome;
            }
            self.0.open.remove(&extent.segment);
        }
    }

    /// Starts to bring `extent` into the cache.
    pub async fn prefetch(&self, extent: Extent) -> Result<(), LogError> {
        let (open, stored) = (self.open(extent.segment).await?, extent.stored());
        open.reader.prefetch(open.locate(&stored)?, stored.len() as u64);
        Ok(())
    }

    /// Gives `apply` the description and the name of the payload of each record in `span`.
    pub async fn replay<E: From<LogError>>(
        &self,
        span: &Span,
        mut apply: impl FnMut(&[u8], Extent) -> Result<(), E>,
    ) -> Result<(), E> {
        let segment = span.segment;
        let open = self.open(segment).await?;
        let mut scanner = open.scanner(Source::Cache);
        let mut offset = span.bytes.start.max(SEGMENT_HEADER_BYTES);
        let mut description = Vec::new();
        while offset < span.bytes.end {
            let header = scanner.record(offset).await?;
            let header = header.ok_or(LogError::Damaged { segment, offset })?;
            let sealed = header.description(segment);
            description.resize(sealed.length as usize, 0);
            open.key.open(
                sealed.offset,
                scanner.bytes(sealed.stored()).await?,
                &mut description,
            )?;
            apply(&description, header.payload(segment))?;
            offset = header.payload(segment).stored().end;
        }
        Ok(())
    }
}

async fn read_copy(open: &OpenSegment, extent: Extent, plain: &mut [u8]) -> Result<(), LogError> {
    let stored = extent.stored();
    let sealed = open.reader.clone().read(open.locate(&stored)?, stored.len(), Source::Cache);
    open.key.open(stored.start, &sealed.await?, plain)
}
