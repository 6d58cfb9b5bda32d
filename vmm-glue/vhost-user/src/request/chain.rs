//! Descriptor chains, read once into host memory.
//!
//! `virtio_queue`'s walker cannot start from a head that we recorded before a crash, and ends a
//! broken chain as if it were complete.

use std::ops::Range;

use smallvec::SmallVec;
use virtio_queue::desc::split::Descriptor;
use vm_memory::{
    Address, Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryError, GuestMemoryMmap,
};

use crate::config::QUEUE_SIZE_MAX;

const DESCRIPTOR_BYTES: u32 = size_of::<Descriptor>() as u32;
/// No chain may be longer than its queue. The one more is the pointer to an indirect table.
const DESCRIPTORS_MAX: u16 = QUEUE_SIZE_MAX + 1;

/// A request that cannot even be refused, since there is no telling where its status belongs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BrokenChain {
    #[error("a request loops, or has more than {QUEUE_SIZE_MAX} descriptors")]
    TooLong,
    #[error("a request names a descriptor outside its table or outside guest memory")]
    BadDescriptor,
    #[error("a request's indirect table is nested or has a broken length")]
    BadIndirectTable,
    #[error("a request does not end with a writable status byte in guest memory")]
    NoStatus,
}

/// A table of descriptors in guest memory.
#[derive(Clone, Copy, Debug)]
pub struct Table {
    pub address: GuestAddress,
    pub entries: u32,
}

impl Table {
    fn get(self, memory: &GuestMemoryMmap, index: u16) -> Option<Descriptor> {
        let address = self.address.checked_add(u64::from(index) * u64::from(DESCRIPTOR_BYTES))?;
        (u32::from(index) < self.entries).then(|| memory.read_obj(address).ok())?
    }
}

/// Scattered pieces of guest memory, seen as one run of bytes.
#[derive(Debug, Default)]
pub struct Scatter {
    segments: SmallVec<[(GuestAddress, u32); 2]>,
}

impl Scatter {
    pub fn length(&self) -> u64 {
        self.segments.iter().map(|&(_, length)| u64::from(length)).sum()
    }

    pub fn segments(&self) -> impl Iterator<Item = (GuestAddress, u32)> {
        self.segments.iter().copied()
    }

    /// Fills `data` with the bytes from `position` on, which must all exist.
    pub fn read(
        &self,
        memory: &GuestMemoryMmap,
        position: u64,
        data: &mut [u8],
    ) -> Result<(), GuestMemoryError> {
        self.spans(position, data.len())
            .try_for_each(|(address, span)| memory.read_slice(&mut data[span], address))
    }

    /// Puts `data` at `position`, where there must be room for it.
    pub fn write(
        &self,
        memory: &GuestMemoryMmap,
        position: u64,
        data: &[u8],
    ) -> Result<(), GuestMemoryError> {
        self.spans(position, data.len())
            .try_for_each(|(address, span)| memory.write_slice(&data[span], address))
    }

    /// Where each stretch of a host buffer of `length` bytes lies in the guest.
    fn spans(
        &self,
        mut position: u64,
        length: usize,
    ) -> impl Iterator<Item = (GuestAddress, Range<usize>)> {
        let mut done = 0;
        self.segments.iter().filter_map(move |&(address, segment_bytes)| {
            let skipped = position.min(segment_bytes.into());
            position -= skipped;
            let span = done..length.min(done + segment_bytes as usize - skipped as usize);
            done = span.end;
            (!span.is_empty()).then(|| (GuestAddress(address.0.saturating_add(skipped)), span))
        })
    }

    fn is_in(&self, memory: &GuestMemoryMmap) -> bool {
        self.segments.iter().all(|&(address, length)| memory.check_range(address, length as usize))
    }

    /// Takes off the last byte and returns its address.
    fn pop_byte(&mut self) -> Option<GuestAddress> {
        let (address, length) = self.segments.last_mut()?;
        *length = length.checked_sub(1)?;
        address.checked_add((*length).into())
    }
}

/// A request's bytes. Where one descriptor ends and the next begins carries no meaning.
pub(super) struct Chain {
    pub readable: Scatter,
    /// Without the status.
    pub writable: Scatter,
    pub status_address: GuestAddress,
    /// All readable parts come first, and everything is in guest memory.
    pub is_sound: bool,
}

impl Chain {
    pub fn walk(
        memory: &GuestMemoryMmap,
        mut table: Table,
        head: u16,
    ) -> Result<Self, BrokenChain> {
        let (mut readable, mut writable) = (Scatter::default(), Scatter::default());
        let (mut is_ordered, mut ends_writable, mut is_indirect) = (true, false, false);
        let mut index = head;
        for _ in 0..DESCRIPTORS_MAX {
            let descriptor = table.get(memory, index).ok_or(BrokenChain::BadDescriptor)?;
            let (address, length) = (descriptor.addr(), descriptor.len());
            if descriptor.refers_to_indirect_table() {
                if is_indirect || descriptor.has_next() || length % DESCRIPTOR_BYTES != 0 {
                    return Err(BrokenChain::BadIndirectTable);
                }
                table = Table { address, entries: length / DESCRIPTOR_BYTES };
                (is_indirect, index) = (true, 0);
                continue;
            }
            if length > 0 {
                is_ordered &= descriptor.is_write_only() || !ends_writable;
                ends_writable = descriptor.is_write_only();
                let part = if ends_writable { &mut writable } else { &mut readable };
                part.segments.push((address, length));
            }
            if !descriptor.has_next() {
                let usable = |address: &_| ends_writable && memory.address_in_range(*address);
                let status_address =
                    writable.pop_byte().filter(usable).ok_or(BrokenChain::NoStatus)?;
                let is_sound = is_ordered && readable.is_in(memory) && writable.is_in(memory);
                return Ok(Self { readable, writable, status_address, is_sound });
            }
            index = descriptor.next();
        }
        Err(BrokenChain::TooLong)
    }
}
