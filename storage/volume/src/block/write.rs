use std::ops::Range;
use std::sync::Arc;

use coppice_device::{BLOCK_BYTES, Write};
use coppice_log::{Priority, Turn, Written};
use smallvec::SmallVec;

use super::run::RUN_BLOCKS_MAX;
use super::{BlockVolume, Edit};
use crate::VolumeError;
use crate::backlog::Edits;
use crate::head::Head;

const BLOCK: usize = BLOCK_BYTES as usize;
const EDITS_PER_RECORD_MAX: usize = 1024;
static ZEROES: [u8; BLOCK] = [0; BLOCK];

impl BlockVolume {
    pub(super) async fn write_batch(
        &self,
        head: &Arc<Head>,
        writes: &[Write<'_>],
    ) -> Result<(), VolumeError> {
        let Some(offset) = writes.iter().map(|write| write.offset).min() else { return Ok(()) };
        let mut writer = Writer::begin(self, head, offset).await?;
        for &Write { offset, data } in writes {
            let [lead, whole, rest] = split_at_blocks(offset..offset + data.len() as u64);
            let part = |bytes: &Range<u64>| {
                &data[(bytes.start - offset) as usize..(bytes.end - offset) as usize]
            };
            writer.patch(lead.start, part(&lead)).await?;
            for (data, block) in part(&whole).chunks(BLOCK).zip(whole.start / BLOCK_BYTES..) {
                if writer.record.is_full() {
                    writer.submit_record().await?;
                }
                writer.record.write(block, data);
            }
            writer.patch(rest.start, part(&rest)).await?;
        }
        writer.finish().await
    }

    pub(super) async fn clear(
        &self,
        head: &Arc<Head>,
        bytes: Range<u64>,
    ) -> Result<(), VolumeError> {
        let mut writer = Writer::begin(self, head, bytes.start).await?;
        let [lead, whole, rest] = split_at_blocks(bytes);
        let zeroes = |bytes: &Range<u64>| &ZEROES[..(bytes.end - bytes.start) as usize];
        writer.patch(lead.start, zeroes(&lead)).await?;
        if !whole.is_empty() {
            writer.record.clear(whole.start / BLOCK_BYTES, (whole.end - whole.start) / BLOCK_BYTES);
        }
        writer.patch(rest.start, zeroes(&rest)).await?;
        writer.finish().await
    }
}

/// The part before the first whole block, the whole blocks, and the part after them.
fn split_at_blocks(bytes: Range<u64>) -> [Range<u64>; 3] {
    let start = bytes.start.next_multiple_of(BLOCK_BYTES).min(bytes.end);
    let end = (bytes.end - bytes.end % BLOCK_BYTES).max(start);
    [bytes.start..start, start..end, end..bytes.end]
}

/// The edits and payload of one log record.
#[derive(Default)]
struct Record<'a> {
    edits: Vec<Edit>,
    payload: SmallVec<[&'a [u8]; 4]>,
}

impl<'a> Record<'a> {
    fn is_full(&self) -> bool {
        self.payload.len() == RUN_BLOCKS_MAX as usize || self.edits.len() == EDITS_PER_RECORD_MAX
    }

    /// A block of zeroes becomes a hole.
    fn write(&mut self, block: u64, data: &'a [u8]) {
        if data == ZEROES {
            return self.clear(block, 1);
        }
        self.payload.push(data);
        match self.edits.last_mut() {
            Some(Edit::Write { first_block, blocks })
                if *first_block + u64::from(*blocks) == block =>
            {
                *blocks += 1;
            }
            _ => self.edits.push(Edit::Write { first_block: block, blocks: 1 }),
        }
    }

    fn clear(&mut self, block: u64, count: u64) {
        match self.edits.last_mut() {
            Some(Edit::Clear { first_block, blocks }) if *first_block + *blocks == block => {
                *blocks += count;
            }
            _ => self.edits.push(Edit::Clear { first_block: block, blocks: count }),
        }
    }
}

/// Turns one request into records, while it has the log to itself.
struct Writer<'a> {
    volume: &'a BlockVolume,
    head: &'a Arc<Head>,
    turn: Turn<'a>,
    record: Record<'a>,
    submitted: SmallVec<[Written; 2]>,
}

impl<'a> Writer<'a> {
    async fn begin(
        volume: &'a BlockVolume,
        head: &'a Arc<Head>,
        offset: u64,
    ) -> Result<Self, VolumeError> {
        let mut turn = head.admit_writer().await?;
        volume.guard_seal(head, &mut turn, offset).await?;
        Ok(Self { volume, head, turn, record: Record::default(), submitted: SmallVec::new() })
    }

    /// Changes a part of one block.
    async fn patch(&mut self, offset: u64, data: &[u8]) -> Result<(), VolumeError> {
        if data.is_empty() {
            return Ok(());
        }
        let rewrite = async {
            // The block is read as the log has it up to here, and nobody else can append.
            self.submit_record().await?;
            self.turn.drain().await;
            let start = offset - offset % BLOCK_BYTES;
            let mut block = vec![0; BLOCK];
            self.volume.read_bytes(start..start + BLOCK_BYTES, &mut block).await?;
            block[(offset - start) as usize..][..data.len()].copy_from_slice(data);
            let mut record = Record::default();
            record.write(start / BLOCK_BYTES, &block);
            self.submit(record).await
        };
        Box::pin(rewrite).await
    }

    async fn submit_record(&mut self) -> Result<(), VolumeError> {
        let record = std::mem::take(&mut self.record);
        self.submit(record).await
    }

    async fn submit(&mut self, record: Record<'_>) -> Result<(), VolumeError> {
        if !record.edits.is_empty() {
            let (edits, payload) = (Edits::Blocks(record.edits), &record.payload);
            // Trimming is a way out of a full disk.
            let priority = if payload.is_empty() { Priority::Upkeep } else { Priority::Data };
            self.volume.account.note_written((payload.len() * BLOCK) as u64);
            let written = self.head.append(&mut self.turn, edits, payload, priority).await?;
            self.submitted.push(written);
        }
        Ok(())
    }

    async fn finish(mut self) -> Result<(), VolumeError> {
        self.submit_record().await?;
        drop(self.turn);
        for written in self.submitted {
            written.wait().await?;
        }
        Ok(())
    }
}
