//! A sparse image as a stream of frames, for import and export.
//!
//! A frame is a little-endian header (kind: u32, length: u32, offset: u64) and `length` bytes.
//! What no frame covers is a hole. Only a stream that reaches its end frame is whole.

use std::io;

use bytes::{BufMut, Bytes};
use coppice_device::Write;
use tokio::io::{AsyncRead, AsyncReadExt};

use super::ApiError;

pub const CONTENT_TYPE: &str = "application/vnd.coppice.image";
pub const HEADER_BYTES: usize = 16;
pub const PAYLOAD_BYTES_MAX: usize = 1 << 20;
/// A batch ends once it holds this much, so that it is still in the CPU's cache when it is used.
const BATCH_BYTES: usize = 256 << 10;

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
    Sender(ApiError),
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
pub fn error(error: &ApiError) -> Bytes {
    let payload = serde_json::to_vec(error).unwrap_or_default();
    [header(ERROR, 0, payload.len()), payload].concat().into()
}

pub struct Reader<R> {
    source: R,
    buffer: Vec<u8>,
    ended: bool,
}

impl<R: AsyncRead + Unpin> Reader<R> {
    pub fn new(source: R) -> Self {
        Self { source, buffer: vec![0; BATCH_BYTES + PAYLOAD_BYTES_MAX], ended: false }
    }

    /// The next few data frames, or `None` after the end frame.
    pub async fn next_batch(&mut self) -> Result<Option<Vec<Write<'_>>>, FrameError> {
        let mut frames = Vec::new();
        let mut filled = 0;
        while !self.ended && filled < BATCH_BYTES {
            let kind = self.source.read_u32_le().await?;
            let length = self.source.read_u32_le().await? as usize;
            let offset = self.source.read_u64_le().await?;
            let malformed = FrameError::Malformed { kind, length };
            match (kind, length) {
                (END, 0) => self.ended = true,
                (DATA | ERROR, 1..=PAYLOAD_BYTES_MAX) => {
                    let payload = &mut self.buffer[filled..filled + length];
                    self.source.read_exact(payload).await?;
                    if kind == ERROR {
                        let sent = serde_json::from_slice(payload);
                        return Err(sent.map_or(malformed, FrameError::Sender));
                    }
                    frames.push((offset, filled..filled + length));
                    filled += length;
                }
                _ => return Err(malformed),
            }
        }
        let write = |(offset, range)| Write { offset, data: &self.buffer[range] };
        Ok((filled > 0).then(|| frames.into_iter().map(write).collect()))
    }
}
