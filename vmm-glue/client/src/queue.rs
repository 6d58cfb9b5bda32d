//! Block requests on one ring.

use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ring::{VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
use virtio_queue::desc::split::Descriptor;
use vm_memory::{Bytes, GuestAddress};

use crate::{Error, Result, Ring};

/// A header, the data and a status.
pub(crate) const DESCRIPTORS_PER_SLOT: usize = 3;
/// Each slot starts with a page for its header, its range to zero and its status.
const CONTROL_BYTES: u64 = 4096;
const RANGE_OFFSET: u64 = 16;
const STATUS_OFFSET: u64 = 32;
const NEXT: u16 = VRING_DESC_F_NEXT as u16;
const WRITE: u16 = VRING_DESC_F_WRITE as u16;

/// Offsets and lengths are in bytes. Data is at the start of the slot's buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    Read { offset: u64, length: usize },
    Write { offset: u64, length: usize },
    Flush,
    Discard { offset: u64, length: usize },
    WriteZeroes { offset: u64, length: usize },
    GetId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Ok,
    IoError,
    Unsupported,
    /// The back end left the status unwritten, or wrote an unknown one.
    Invalid(u8),
}

impl Status {
    pub fn check(self) -> Result<()> {
        if self == Self::Ok { Ok(()) } else { Err(Error::Failed(self)) }
    }
}

impl From<u8> for Status {
    fn from(byte: u8) -> Self {
        match u32::from(byte) {
            VIRTIO_BLK_S_OK => Self::Ok,
            VIRTIO_BLK_S_IOERR => Self::IoError,
            VIRTIO_BLK_S_UNSUPP => Self::Unsupported,
            _ => Self::Invalid(byte),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    pub slot: usize,
    pub status: Status,
}

/// A queue of `depth` slots. Each has a shared buffer and holds one request at a time.
pub struct Queue {
    pub ring: Ring,
    slots_address: u64,
    buffer_bytes: usize,
    busy: Vec<bool>,
}

impl Queue {
    pub(crate) fn slot_bytes(buffer_bytes: usize) -> u64 {
        CONTROL_BYTES + (buffer_bytes as u64).next_multiple_of(4096)
    }

    pub(crate) fn new(ring: Ring, slots_address: u64, depth: usize, buffer_bytes: usize) -> Self {
        Self { ring, slots_address, buffer_bytes, busy: vec![false; depth] }
    }

    pub fn outstanding(&self) -> usize {
        self.busy.iter().filter(|&&busy| busy).count()
    }

    /// The guest address of an idle slot's buffer, which must have room for `length` bytes.
    pub fn buffer_address(&self, slot: usize, length: usize) -> Result<GuestAddress> {
        if self.busy.get(slot) != Some(&false) {
            return Err(Error::SlotUnavailable(slot));
        }
        if length > self.buffer_bytes {
            return Err(Error::TooLong(length));
        }
        Ok(GuestAddress(self.slot_address(slot) + CONTROL_BYTES))
    }

    /// Copies `data` into a slot's buffer, where it stays until a read replaces it.
    pub fn fill_buffer(&mut self, slot: usize, data: &[u8]) -> Result<()> {
        Ok(self.ring.memory().write_slice(data, self.buffer_address(slot, data.len())?)?)
    }

    /// The first `length` bytes of a slot's buffer.
    pub fn buffer(&self, slot: usize, length: usize) -> Result<Vec<u8>> {
        let address = self.buffer_address(slot, length)?;
        let mut data = vec![0; length];
        self.ring.memory().read_slice(&mut data, address)?;
        Ok(data)
    }

    /// Queues a request. The back end sees it at the next [`Self::wait`] or [`Ring::kick`].
    pub fn submit(&mut self, slot: usize, request: Request) -> Result<()> {
        let buffer = |length, flags| -> Result<_> {
            Ok(Some((self.buffer_address(slot, length)?.0, length as u32, flags)))
        };
        self.buffer_address(slot, 0)?;
        let control = self.slot_address(slot);
        let memory = self.ring.memory();
        let range = |offset, length: usize| -> Result<_> {
            let count = u32::try_from(sectors(length as u64)?).or(Err(Error::TooLong(length)))?;
            let words = [sectors(offset)?, count.into()].map(u64::to_le);
            memory.write_obj(words, GuestAddress(control + RANGE_OFFSET))?;
            Ok(Some((control + RANGE_OFFSET, 16, 0)))
        };
        let (kind, offset, data) = match request {
            Request::Read { offset, length } => (VIRTIO_BLK_T_IN, offset, buffer(length, WRITE)?),
            Request::Write { offset, length } => (VIRTIO_BLK_T_OUT, offset, buffer(length, 0)?),
            Request::Flush => (VIRTIO_BLK_T_FLUSH, 0, None),
            Request::Discard { offset, length } => {
                (VIRTIO_BLK_T_DISCARD, 0, range(offset, length)?)
            }
            Request::WriteZeroes { offset, length } => {
                (VIRTIO_BLK_T_WRITE_ZEROES, 0, range(offset, length)?)
            }
            Request::GetId => {
                (VIRTIO_BLK_T_GET_ID, 0, buffer(VIRTIO_BLK_ID_BYTES as usize, WRITE)?)
            }
        };
        memory.write_obj([kind.into(), sectors(offset)?].map(u64::to_le), GuestAddress(control))?;
        memory.write_obj(u8::MAX, GuestAddress(control + STATUS_OFFSET))?;

        let head = (slot * DESCRIPTORS_PER_SLOT) as u16;
        let after_header = if data.is_some() { head + 1 } else { head + 2 };
        self.ring.set_descriptor(head, Descriptor::new(control, 16, NEXT, after_header))?;
        if let Some((address, length, flags)) = data {
            let descriptor = Descriptor::new(address, length, flags | NEXT, head + 2);
            self.ring.set_descriptor(head + 1, descriptor)?;
        }
        let status = Descriptor::new(control + STATUS_OFFSET, 1, WRITE, 0);
        self.ring.set_descriptor(head + 2, status)?;
        self.busy[slot] = true;
        self.ring.offer(head)
    }

    /// Sends what was submitted, and returns all completions as soon as there is one.
    pub fn wait(&mut self) -> Result<Vec<Completion>> {
        self.ring.wait()?;
        let mut completions = Vec::new();
        while let Some((head, _)) = self.ring.take_used()? {
            let slot = head as usize / DESCRIPTORS_PER_SLOT;
            if slot * DESCRIPTORS_PER_SLOT != head as usize || self.busy.get(slot) != Some(&true) {
                return Err(Error::UnknownCompletion(head));
            }
            self.busy[slot] = false;
            let address = GuestAddress(self.slot_address(slot) + STATUS_OFFSET);
            let status = self.ring.memory().read_obj::<u8>(address)?.into();
            completions.push(Completion { slot, status });
        }
        Ok(completions)
    }

    /// Runs one request in slot 0 of an idle queue. Any status but success is an error.
    pub fn run(&mut self, request: Request) -> Result<()> {
        self.submit(0, request)?;
        self.wait()?.iter().try_for_each(|completion| completion.status.check())
    }

    /// Reads through slot 0 of an idle queue.
    pub fn read(&mut self, offset: u64, length: usize) -> Result<Vec<u8>> {
        self.run(Request::Read { offset, length })?;
        self.buffer(0, length)
    }

    /// Writes through slot 0 of an idle queue.
    pub fn write(&mut self, offset: u64, data: &[u8]) -> Result<()> {
        self.fill_buffer(0, data)?;
        self.run(Request::Write { offset, length: data.len() })
    }

    fn slot_address(&self, slot: usize) -> u64 {
        self.slots_address + slot as u64 * Self::slot_bytes(self.buffer_bytes)
    }
}

fn sectors(bytes: u64) -> Result<u64> {
    if bytes.is_multiple_of(512) { Ok(bytes / 512) } else { Err(Error::Unaligned) }
}
