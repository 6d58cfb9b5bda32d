use std::ops::Range;
use std::sync::Arc;

use coppice_disk::{FileBuffer, Reader, Source};

use crate::crypto::Salt;
use crate::record::{RECORD_HEADER_BYTES, RecordHeader, SegmentHeader};
use crate::{LogError, LogPosition, SegmentId};

const WINDOW_BYTES: usize = 256 << 10;
/// After passing over this much, the next record is likely large too, and only its front is read.
const LONG_SKIP_BYTES: u64 = 32 << 10;

/// Reads the records of one segment, front to back, in few requests.
pub(crate) struct Scanner {
    reader: Arc<dyn Reader>,
    source: Source,
    segment: SegmentId,
    salt: Salt,
    window: FileBuffer,
    asked_end: u64,
}

pub(crate) fn is_bad_sector(error: &std::io::Error) -> bool {
    const EIO: i32 = 5;
    error.raw_os_error() == Some(EIO)
}

impl Scanner {
    pub fn new(reader: Arc<dyn Reader>, source: Source, segment: SegmentId, salt: Salt) -> Self {
        Self { reader, source, segment, salt, window: FileBuffer::new(0, 0), asked_end: 0 }
    }

    /// Shorter than asked only at the end of the file.
    pub async fn bytes(&mut self, range: Range<u32>) -> Result<&[u8], LogError> {
        let (start, length) = (u64::from(range.start), range.len());
        let window_end = self.window.offset() + self.window.len() as u64;
        if start < self.window.offset() || u64::from(range.end) > window_end {
            let skipped = start.saturating_sub(self.asked_end);
            let ahead = if skipped >= LONG_SKIP_BYTES { 1024 } else { WINDOW_BYTES };
            let read = |length| self.reader.clone().read(start, length, self.source);
            self.window = match read(length.max(ahead)).await {
                // The bad sector may lie in bytes that nobody will ask for.
                Err(error) if ahead > length && is_bad_sector(&error) => read(length).await,
                window => window,
            }?;
        }
        self.asked_end = range.end.into();
        let rest = &self.window[(start - self.window.offset()) as usize..];
        Ok(&rest[..length.min(rest.len())])
    }

    /// Where the log ended when the segment began, if its header is intact.
    pub async fn predecessor_end(&mut self) -> Result<Option<LogPosition>, LogError> {
        let header = self.reader.clone().read(0, size_of::<SegmentHeader>(), self.source).await?;
        SegmentHeader::parse(&header, self.segment, &self.salt)
    }

    /// The record at `offset`, if its header and description are intact.
    pub async fn record(&mut self, offset: u32) -> Result<Option<RecordHeader>, LogError> {
        let salt = self.salt;
        let bytes = self.bytes(offset..offset + RECORD_HEADER_BYTES as u32).await?;
        let Some(header) = RecordHeader::parse(bytes, offset) else { return Ok(None) };
        let front = self.bytes(offset..offset + header.front_bytes() as u32).await?;
        Ok(header.checks(front, &salt).then_some(header))
    }

    pub async fn payload_is_intact(&mut self, header: &RecordHeader) -> Result<bool, LogError> {
        let salt = self.salt;
        Ok(header.payload_checks(self.bytes(header.payload(self.segment).stored()).await?, &salt))
    }

    /// The first intact record that starts at or after `offset`, whatever lies before it.
    pub async fn find_record(&mut self, mut offset: u32) -> Result<Option<RecordHeader>, LogError> {
        loop {
            if let Some(header) = self.record(offset).await? {
                return Ok(Some(header));
            }
            offset += 1;
            let bytes = self.bytes(offset..offset + WINDOW_BYTES as u32).await?;
            let mut places = bytes.windows(RECORD_HEADER_BYTES).zip(offset..);
            match places.find(|&(bytes, at)| RecordHeader::parse(bytes, at).is_some()) {
                Some((_, candidate)) => offset = candidate,
                None if bytes.len() < WINDOW_BYTES => return Ok(None),
                None => offset += (WINDOW_BYTES - RECORD_HEADER_BYTES) as u32,
            }
        }
    }
}
