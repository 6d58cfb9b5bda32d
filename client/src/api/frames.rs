//! A sparse image as a stream of frames, for import and export.
//!
//! A frame is a little-endian header (kind: u32, length: u32, offset: u64) and `length` bytes.
//! What no frame covers is a hole. Only a stream that reaches its end frame is whole.

use std::io;
use std::ops::Range;

use bytes::{BufMut, Bytes};
use tokio::io::{AsyncRead, AsyncReadExt};

use super::Failure;

pub const CONTENT_TYPE: &str = "application/vnd.coppice.image";
pub const HEADER_BYTES: usize = 16;
pub const PAYLOAD_BYTES_MAX: usize = 1 << 20;
/// A batch ends once it reaches either of these.
const BATCH_BYTES: usize = 1 << 20;
const BATCH_FRAMES: usize = 2048;

const DATA: u32 = 1;
const END: u32 = 2;
const ERROR: u32 = 3;

#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    #[error("the image was cut off before its end ({0}): send it again")]
    Cut(#[from] io::Error),
    #[error(
        "not an image stream: a frame has kind {kind} and length {length}; \
         `coppice import` makes one from a file"
    )]
    Malformed { kind: u32, length: usize },
    #[error(transparent)]
    Sender(Failure),
}

fn header(kind: u32, offset: u64, length: usize) -> Vec<u8> {
    let mut header = Vec::with_capacity(HEADER_BYTES);
    header.put_u32_le(kind);
    header.put_u32_le(length as u32);
    header.put_u64_le(offset);
    header
}

/// What precedes `length` bytes of data, at most [`PAYLOAD_BYTES_MAX`].
pub fn data_header(offset: u64, length: usize) -> Vec<u8> {
    header(DATA, offset, length)
}

pub fn end() -> Bytes {
    header(END, 0, 0).into()
}

/// Ends a stream whose status line has already gone out.
pub fn error(error: &Failure) -> Bytes {
    let payload = serde_json::to_vec(error).unwrap_or_default();
    [header(ERROR, 0, payload.len()), payload].concat().into()
}

/// Some consecutive data frames.
pub struct Batch {
    payloads: Vec<u8>,
    frames: Vec<(u64, Range<usize>)>,
}

impl Batch {
    /// Each one's offset in the volume, and its data.
    pub fn frames(&self) -> impl Iterator<Item = (u64, &[u8])> {
        self.frames.iter().map(|(offset, range)| (*offset, &self.payloads[range.clone()]))
    }
}

pub struct Reader<R> {
    source: R,
    ended: bool,
}

impl<R: AsyncRead + Unpin> Reader<R> {
    pub fn new(source: R) -> Self {
        Self { source, ended: false }
    }

    /// `None` after the end frame.
    pub async fn next_batch(&mut self) -> Result<Option<Batch>, FrameError> {
        let mut batch = Batch { payloads: Vec::with_capacity(BATCH_BYTES), frames: Vec::new() };
        while !self.ended && batch.payloads.len() < BATCH_BYTES && batch.frames.len() < BATCH_FRAMES
        {
            let kind = self.source.read_u32_le().await?;
            let length = self.source.read_u32_le().await? as usize;
            let offset = self.source.read_u64_le().await?;
            let malformed = FrameError::Malformed { kind, length };
            match (kind, length) {
                (END, 0) => self.ended = true,
                (DATA, 1..=PAYLOAD_BYTES_MAX) => {
                    batch.frames.push((offset, self.append(&mut batch.payloads, length).await?));
                }
                (ERROR, 1..=PAYLOAD_BYTES_MAX) => {
                    let json = self.append(&mut batch.payloads, length).await?;
                    let sent = serde_json::from_slice(&batch.payloads[json]);
                    return Err(sent.map_or(malformed, FrameError::Sender));
                }
                _ => return Err(malformed),
            }
        }
        Ok((!batch.frames.is_empty()).then_some(batch))
    }

    /// Reads into spare capacity, which unlike a slice need not be zeroed first.
    async fn append(&mut self, buffer: &mut Vec<u8>, length: usize) -> io::Result<Range<usize>> {
        let range = buffer.len()..buffer.len() + length;
        buffer.reserve_exact(length);
        let mut rest = buffer.limit(length);
        while rest.has_remaining_mut() {
            if self.source.read_buf(&mut rest).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(range)
    }
}
