//! The byte layout of a segment: a header, then records.
//!
//! A record is a header, a sealed description and a sealed payload. The description has a checksum
//! apart from the payload's, so that replay can pass over a damaged block.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::crypto::{Salt, SegmentKey};
use crate::extent::sealed_bytes;
use crate::{Extent, KeyId, LogError, LogPosition, PAYLOAD_BYTES_MAX, SegmentId};

pub(crate) const FORMAT_VERSION: u32 = 1;
const SEGMENT_MAGIC: [u8; 8] = *b"CPC-SEGM";
pub(crate) const SEGMENT_HEADER_BYTES: u32 = size_of::<SegmentHeader>() as u32;
pub(crate) const RECORD_HEADER_BYTES: usize = size_of::<RecordHeader>();
pub const DESCRIPTION_BYTES_MAX: usize = 64 << 10;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct StoredPosition {
    ordinal: U32,
    offset: U32,
}

impl From<LogPosition> for StoredPosition {
    fn from(position: LogPosition) -> Self {
        Self { ordinal: position.ordinal.into(), offset: position.offset.into() }
    }
}

impl From<StoredPosition> for LogPosition {
    fn from(stored: StoredPosition) -> Self {
        Self { ordinal: stored.ordinal.get(), offset: stored.offset.get() }
    }
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct SegmentHeader {
    checksum: U32,
    magic: [u8; 8],
    version: U32,
    segment: U64,
    master_key: KeyId,
    salt: Salt,
    predecessor_end: StoredPosition,
}

impl SegmentHeader {
    pub(crate) fn new(key: &SegmentKey, master_key: KeyId, predecessor_end: LogPosition) -> Self {
        let mut header = Self {
            checksum: 0.into(),
            magic: SEGMENT_MAGIC,
            version: FORMAT_VERSION.into(),
            segment: key.segment.0.into(),
            master_key,
            salt: key.salt,
            predecessor_end: predecessor_end.into(),
        };
        header.checksum = checksum(&key.salt, &header.as_bytes()[4..]).into();
        header
    }

    /// Where the log ended when this segment began, if `bytes` start with its header.
    pub fn parse(
        bytes: &[u8],
        segment: SegmentId,
        salt: &Salt,
    ) -> Result<Option<LogPosition>, LogError> {
        let Ok((header, _)) = Self::ref_from_prefix(bytes) else { return Ok(None) };
        if header.checksum.get() != checksum(salt, &header.as_bytes()[4..]) {
            return Ok(None);
        }
        match header.version.get() {
            FORMAT_VERSION => Ok(Some(header.predecessor_end.into())),
            version => Err(LogError::NewerFormat { segment, version }),
        }
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct RecordHeader {
    /// Of the rest of the header and the sealed description.
    checksum: U32,
    offset: U32,
    description_bytes: U32,
    payload_bytes: U32,
    payload_checksum: U32,
    durable: StoredPosition,
}

impl RecordHeader {
    /// Reads a header that claims to belong at `offset` and is within the limits. Nothing in it
    /// can be trusted before [`Self::checks`] agrees.
    pub fn parse(bytes: &[u8], offset: u32) -> Option<Self> {
        let (header, _) = Self::read_from_prefix(bytes).ok()?;
        let plausible = header.offset.get() == offset
            && header.description_bytes.get() as usize <= DESCRIPTION_BYTES_MAX
            && header.payload_bytes.get() as usize <= PAYLOAD_BYTES_MAX
            && offset < u32::MAX / 2;
        plausible.then_some(header)
    }

    /// The length of the header and the sealed description.
    pub fn front_bytes(&self) -> usize {
        RECORD_HEADER_BYTES + sealed_bytes(self.description_bytes.get() as usize)
    }

    /// Whether `bytes`, read from where the record starts, hold an intact header and description.
    pub fn checks(&self, bytes: &[u8], salt: &Salt) -> bool {
        let covered = bytes.get(4..self.front_bytes());
        covered.is_some_and(|covered| checksum(salt, covered) == self.checksum.get())
    }

    pub fn payload_checks(&self, sealed_payload: &[u8], salt: &Salt) -> bool {
        sealed_payload.len() == sealed_bytes(self.payload_bytes.get() as usize)
            && checksum(salt, sealed_payload) == self.payload_checksum.get()
    }

    pub fn description(&self, segment: SegmentId) -> Extent {
        let offset = self.offset.get() + RECORD_HEADER_BYTES as u32;
        Extent { segment, offset, length: self.description_bytes.get() }
    }

    /// The record ends where its payload does.
    pub fn payload(&self, segment: SegmentId) -> Extent {
        let offset = self.offset.get() + self.front_bytes() as u32;
        Extent { segment, offset, length: self.payload_bytes.get() }
    }

    /// The bytes of the segment that the record takes.
    pub fn stored(&self) -> std::ops::Range<u32> {
        let payload_bytes = sealed_bytes(self.payload_bytes.get() as usize);
        self.offset.get()..self.offset.get() + (self.front_bytes() + payload_bytes) as u32
    }

    /// How much of the log was known to be durable when the record was written.
    pub fn durable(&self) -> LogPosition {
        self.durable.into()
    }
}

/// A record that is ready to be given a place.
pub(crate) struct Draft<'a> {
    description: &'a [u8],
    payload: &'a [&'a [u8]],
    payload_bytes: usize,
}

impl<'a> Draft<'a> {
    pub fn new(description: &'a [u8], payload: &'a [&'a [u8]]) -> Self {
        let payload_bytes = payload.iter().map(|piece| piece.len()).sum();
        assert!(description.len() <= DESCRIPTION_BYTES_MAX && payload_bytes <= PAYLOAD_BYTES_MAX);
        Self { description, payload, payload_bytes }
    }

    pub fn stored_bytes(&self) -> usize {
        RECORD_HEADER_BYTES
            + sealed_bytes(self.description.len())
            + sealed_bytes(self.payload_bytes)
    }

    /// Fills `out`, which will be stored at `offset`, and returns the name of the payload.
    pub fn encode(
        &self,
        key: &SegmentKey,
        offset: u32,
        durable: LogPosition,
        out: &mut [u8],
    ) -> Extent {
        let mut header = RecordHeader {
            checksum: 0.into(),
            offset: offset.into(),
            description_bytes: (self.description.len() as u32).into(),
            payload_bytes: (self.payload_bytes as u32).into(),
            payload_checksum: 0.into(),
            durable: durable.into(),
        };
        let (description, payload) = (header.description(key.segment), header.payload(key.segment));
        let (front, sealed_payload) = out.split_at_mut(header.front_bytes());
        key.seal(payload.offset, self.payload, sealed_payload);
        key.seal(description.offset, &[self.description], &mut front[RECORD_HEADER_BYTES..]);
        header.payload_checksum = checksum(&key.salt, sealed_payload).into();
        front[..RECORD_HEADER_BYTES].copy_from_slice(header.as_bytes());
        let front_checksum = checksum(&key.salt, &front[4..]);
        front[..4].copy_from_slice(&front_checksum.to_le_bytes());
        payload
    }
}

/// Covers the salt, so that bytes which belong to another segment never pass.
pub(crate) fn checksum(salt: &Salt, bytes: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(salt);
    hasher.update(bytes);
    hasher.finalize()
}
