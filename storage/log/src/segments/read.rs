use std::cell::RefCell;
use std::sync::Arc;

use coppice_disk::{Reader, Source};
use futures::future::try_join_all;

use super::Segments;
use super::open::{BULK_BYTES_MIN, OpenSegment};
use crate::extent::sealed_bytes;
use crate::record::SEGMENT_HEADER_BYTES;
use crate::scan::Scanner;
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
        // Even a read that does not wait starts to fill the page cache.
        if open.bypasses_caches(&extent.stored()) {
            return false;
        }
        let mut steps = plain.chunks_mut(STEP_CHUNKS as usize * CHUNK_BYTES).zip(0..);
        CIPHERTEXT.with_borrow_mut(|sealed| {
            steps.all(|(plain, step)| {
                let stored = extent.chunks(step * STEP_CHUNKS..(step + 1) * STEP_CHUNKS).stored();
                sealed.resize(sealed.len().max(sealed_bytes(plain.len())), 0);
                let sealed = &mut sealed[..sealed_bytes(plain.len())];
                open.locate(&stored).is_ok_and(|offset| open.readers.any.read_now(offset, sealed))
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
        }
    }

    /// For extents that [`Self::read_now`] could not read. The device works on all of them at once.
    pub async fn read_missed(&self, missed: Vec<(Extent, &mut [u8])>) -> Result<(), LogError> {
        let (large, missed): (Vec<_>, Vec<_>) =
            missed.into_iter().partition(|(extent, _)| extent.stored().len() >= BULK_BYTES_MIN);
        for (extent, _) in missed.iter().skip(1) {
            self.prefetch(*extent).await?;
        }
        try_join_all(large.into_iter().map(|(extent, plain)| self.read(extent, plain))).await?;
        for (index, (extent, plain)) in missed.into_iter().enumerate() {
            if index == 0 || !self.read_now(extent, plain) {
                self.read(extent, plain).await?;
            }
        }
        Ok(())
    }

    /// Starts to bring `extent` into the cache.
    pub async fn prefetch(&self, extent: Extent) -> Result<(), LogError> {
        let (open, stored) = (self.open(extent.segment).await?, extent.stored());
        open.readers.any.prefetch(open.locate(&stored)?, stored.len() as u64);
        Ok(())
    }

    /// Like [`Self::prefetch`], but it waits its turn where that gives up.
    pub async fn fetch(&self, extent: Extent) -> Result<(), LogError> {
        self.open(extent.segment).await?.fetch(&extent.stored()).await
    }

    /// Gives `apply` the description and the name of the payload of each record in `span`.
    pub async fn replay<E: From<LogError>>(
        &self,
        span: &Span,
        mut apply: impl FnMut(&[u8], Extent) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut open = self.open(span.segment).await?;
        let mut scanner = scanner(&open, &open.readers.any);
        let mut offset = span.bytes.start.max(SEGMENT_HEADER_BYTES);
        let mut description = Vec::new();
        while offset < span.bytes.end {
            let mut outcome = describe(&open, &mut scanner, offset, &mut description).await;
            if let Err(failure) = outcome {
                outcome = describe_elsewhere(&open, offset, &mut description, failure).await;
            }
            match outcome {
                Ok(payload) => {
                    apply(&description, payload)?;
                    offset = payload.stored().end;
                }
                Err(_) if self.has_moved(span.segment, &open.record).await? => {
                    open = self.open(span.segment).await?;
                    scanner = self::scanner(&open, &open.readers.any);
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}

async fn read_copy(open: &OpenSegment, extent: Extent, plain: &mut [u8]) -> Result<(), LogError> {
    let stored = extent.stored();
    if open.bypasses_caches(&stored) && open.read_in_bulk(&stored, plain).await {
        return Ok(());
    }
    let offset = open.locate(&stored)?;
    let mut read_from = async |reader: Arc<dyn Reader>| {
        open.key.open(stored.start, &reader.read(offset, stored.len(), Source::Cache).await?, plain)
    };
    let mut failure = match read_from(open.readers.any.clone()).await {
        Err(damaged @ LogError::Damaged { .. }) => damaged,
        outcome => return outcome,
    };
    for copy in open.second_opinions(offset..offset + stored.len() as u64) {
        match read_from(copy).await {
            Ok(()) => return Ok(()),
            Err(error) => failure = failure.or_hopeful(error),
        }
    }
    Err(failure)
}

fn scanner(open: &OpenSegment, reader: &Arc<dyn Reader>) -> Scanner {
    Scanner::new(reader.clone(), Source::Cache, open.key.segment, open.key.salt)
}

/// Reads the description of the record at `offset`, and returns the name of its payload.
async fn describe(
    open: &OpenSegment,
    scanner: &mut Scanner,
    offset: u32,
    description: &mut Vec<u8>,
) -> Result<Extent, LogError> {
    let segment = open.key.segment;
    let header = scanner.record(offset).await?.ok_or(LogError::Damaged { segment, offset })?;
    let sealed = header.description(segment);
    description.resize(sealed.length as usize, 0);
    open.key.open(sealed.offset, scanner.bytes(sealed.stored()).await?, description)?;
    Ok(header.payload(segment))
}

async fn describe_elsewhere(
    open: &OpenSegment,
    offset: u32,
    description: &mut Vec<u8>,
    mut failure: LogError,
) -> Result<Extent, LogError> {
    for copy in open.second_opinions(offset.into()..u64::from(offset) + 1) {
        match describe(open, &mut scanner(open, &copy), offset, description).await {
            Ok(payload) => return Ok(payload),
            Err(error) => failure = failure.or_hopeful(error),
        }
    }
    Err(failure)
}
