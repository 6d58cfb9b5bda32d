//! The bytes of regular files.

use std::ops::Range;

use bytes::Bytes;
use coppice_volume::keyed::{Draft, Key, Source};

use crate::attributes::drop_capabilities;
use crate::layout::store_inode;
use crate::query::{data_bytes, inode};
use crate::{FileKind, Inode, Outcome, Stop, Time};

pub const FILE_BYTES_MAX: u64 = i64::MAX as u64;
/// So many fit one log record, with the holes between them.
const RUNS_PER_COPY_MAX: usize = 500;

/// A file whose contents are about to change.
pub(crate) struct Open<'a, 'b, S> {
    draft: &'a mut Draft<'b, S>,
    number: u64,
    file: Inode,
}

type Result<T, S> = std::result::Result<T, Stop<<S as Source>::Error>>;

async fn regular_file<S: Source>(draft: &Draft<'_, S>, number: u64) -> Result<Inode, S> {
    let file = inode(draft, number).await?;
    ensure!(!file.is_directory(), IsDirectory);
    ensure!(file.kind == FileKind::File, Invalid);
    Ok(file)
}

impl<'a, 'b, S: Source> Open<'a, 'b, S> {
    pub async fn new(
        draft: &'a mut Draft<'b, S>,
        number: u64,
        clears_set_id: bool,
        now: Time,
    ) -> Result<Self, S> {
        let mut file = regular_file(draft, number).await?;
        crate::guard::require_unguarded(draft, &file, now).await?;
        drop_capabilities(draft, number, &mut file).await?;
        if clears_set_id {
            file.clear_set_id();
        }
        file.modify(now);
        Ok(Self { draft, number, file })
    }

    fn close(self, outcome: Outcome) -> Result<Outcome, S> {
        store_inode(self.draft, self.number, &self.file);
        Ok(outcome)
    }

    async fn punch(&mut self, bytes: Range<u64>) -> Result<(), S> {
        ensure!(bytes.start <= bytes.end, Invalid);
        ensure!(bytes.end <= FILE_BYTES_MAX, FileTooLarge);
        self.file.data_bytes -=
            data_bytes(self.draft, self.number, &self.file, bytes.clone()).await?;
        self.draft.clear(Key::of_bytes(self.number, bytes));
        Ok(())
    }

    pub async fn write(mut self, offset: Option<u64>, data: Bytes) -> Result<Outcome, S> {
        let (offset, length) = (offset.unwrap_or(self.file.size), data.len() as u64);
        if length > 0 {
            self.punch(offset..offset.saturating_add(length)).await?;
            self.draft.write(self.number, offset, data);
            self.file.data_bytes += length;
            self.file.size = self.file.size.max(offset + length);
        }
        self.close(Outcome::WrittenAt(offset))
    }

    pub async fn truncate(mut self, size: u64) -> Result<Outcome, S> {
        self.punch(size..self.file.size.max(size)).await?;
        self.file.size = size;
        self.close(Outcome::Done)
    }

    /// Nothing is ever written in place, so there is no space to set aside.
    pub async fn allocate(
        mut self,
        bytes: Range<u64>,
        punches: bool,
        grows: bool,
    ) -> Result<Outcome, S> {
        self.punch(if punches { bytes.clone() } else { bytes.end..bytes.end }).await?;
        if grows {
            self.file.size = self.file.size.max(bytes.end);
        }
        self.close(Outcome::Done)
    }

    pub async fn share(mut self, from: u64, bytes: Range<u64>, offset: u64) -> Result<Outcome, S> {
        let end = bytes.end.min(regular_file(self.draft, from).await?.size);
        if end <= bytes.start {
            return self.close(Outcome::CopiedBytes(0));
        }
        let mut rest = Key::of_bytes(from, bytes.start..end);
        let runs = self.draft.take(&mut rest, RUNS_PER_COPY_MAX).await?;
        // They mean something only in their own file. The kernel then copies the bytes.
        ensure!(!runs.iter().any(|run| run.is_in_bucket()), Unsupported);
        let length = rest.start.number - bytes.start;
        self.punch(offset..offset.saturating_add(length)).await?;
        for mut run in runs {
            self.file.data_bytes += run.bytes().end - run.key.number;
            (run.key.object, run.key.number) = (self.number, run.key.number - bytes.start + offset);
            self.draft.put_item(run);
        }
        self.file.size = self.file.size.max(offset + length);
        self.close(Outcome::CopiedBytes(length))
    }
}
