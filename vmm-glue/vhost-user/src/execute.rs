//! Carries out checked requests on the device.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use coppice_device::{BLOCK_BYTES, BlockDevice, DeviceError, Write};
use coppice_runtime::Budget;
use smallvec::{SmallVec, smallvec};
use virtio_bindings::virtio_blk::VIRTIO_BLK_ID_BYTES;
use vm_memory::GuestAddress;

use crate::buffers::Buffers;
use crate::memory::Memory;
use crate::request::{Failure, HEADER_BYTES, Operation, Scatter, Transfer};

/// Longer requests are served in pieces, so their length costs no memory.
const PIECE_BYTES_MAX: u64 = 1 << 20;

/// What an attachment serves.
pub(crate) struct Disk<D> {
    pub name: String,
    pub device: Arc<D>,
    pub budget: Budget,
}

/// Where a request's answer goes.
#[derive(Clone, Copy)]
pub(crate) struct Ticket {
    pub head: u16,
    pub status_address: GuestAddress,
}

/// Writes that go to the device in one call. One that is too long for that stays alone.
#[derive(Default)]
pub(crate) struct Batch {
    tickets: SmallVec<[Ticket; 1]>,
    writes: SmallVec<[Transfer; 1]>,
    bytes: u64,
}

impl Batch {
    /// Leaves the batch empty, and returns the job for what it held.
    pub fn close(&mut self) -> Option<Job> {
        (!self.writes.is_empty()).then(|| Job::Batch(std::mem::take(self)))
    }

    pub fn has_room_for(&self, write: &Transfer) -> bool {
        self.bytes + length(&write.range) <= PIECE_BYTES_MAX
    }

    pub fn push(&mut self, ticket: Ticket, write: Transfer) {
        self.bytes += length(&write.range);
        self.tickets.push(ticket);
        self.writes.push(write);
    }
}

pub(crate) enum Job {
    Batch(Batch),
    Single(Ticket, Result<Operation, Failure>),
}

/// The same answer for each of `tickets`: how many bytes of data the guest got, or a failure.
pub(crate) struct Outcome {
    pub tickets: SmallVec<[Ticket; 1]>,
    pub result: Result<u32, Failure>,
}

pub(crate) struct Executor<'a, D> {
    disk: &'a Disk<D>,
    memory: &'a Memory,
    pub buffers: Buffers,
    writes_through: bool,
    has_reported: Cell<bool>,
}

impl<'a, D: BlockDevice> Executor<'a, D> {
    pub fn new(disk: &'a Disk<D>, memory: &'a Memory, writes_through: bool) -> Self {
        let buffers = Buffers::new(disk.budget.clone());
        Self { disk, memory, buffers, writes_through, has_reported: Cell::new(false) }
    }

    pub async fn run(&self, job: Job) -> Outcome {
        let (ticket, result) = match job {
            Job::Batch(Batch { tickets, writes, .. }) => {
                return Outcome { tickets, result: self.write(&writes).await.map(|()| 0) };
            }
            Job::Single(ticket, Ok(operation)) => (ticket, self.perform(operation).await),
            Job::Single(ticket, Err(failure)) => (ticket, Err(failure)),
        };
        Outcome { tickets: smallvec![ticket], result }
    }

    async fn perform(&self, operation: Operation) -> Result<u32, Failure> {
        match operation {
            Operation::Read(transfer) => {
                return self.filled(&transfer.buffer, self.read(&transfer).await);
            }
            Operation::GetId(buffer) => return self.filled(&buffer, self.identify(&buffer)),
            Operation::Write(transfer) => self.write(&[transfer]).await?,
            Operation::Flush => self.check(self.disk.device.flush().await)?,
            Operation::Zero(ranges) => {
                for range in ranges.iter().filter(|range| !range.is_empty()) {
                    self.check(self.disk.device.write_zeroes(range.start, length(range)).await)?;
                }
                self.settle().await?;
            }
        }
        Ok(0)
    }

    /// Even a request that failed may have filled a part of its buffer.
    fn filled<T>(&self, buffer: &Scatter, outcome: T) -> T {
        self.memory.note_written(buffer.segments());
        outcome
    }

    async fn read(&self, transfer: &Transfer) -> Result<u32, Failure> {
        for piece in pieces(transfer.range.clone()) {
            let mut data = self.buffers.get(length(&piece) as usize).await;
            self.check(self.disk.device.read(piece.start, &mut data).await)?;
            transfer.buffer.write(&self.memory.guest, piece.start - transfer.range.start, &data)?;
        }
        Ok(length(&transfer.range) as u32)
    }

    async fn write(&self, transfers: &[Transfer]) -> Result<(), Failure> {
        if let [transfer] = transfers {
            for piece in pieces(transfer.range.clone()) {
                self.write_pieces(std::iter::once((transfer, piece))).await?;
            }
        } else {
            self.write_pieces(transfers.iter().map(|whole| (whole, whole.range.clone()))).await?;
        }
        self.settle().await
    }

    async fn write_pieces(
        &self,
        pieces: impl Iterator<Item = (&Transfer, Range<u64>)> + Clone,
    ) -> Result<(), Failure> {
        let total_bytes: u64 = pieces.clone().map(|(_, piece)| length(&piece)).sum();
        let mut buffer = self.buffers.get(total_bytes as usize).await;
        let mut unused = &mut buffer[..];
        let mut writes = SmallVec::<[Write<'_>; 4]>::new();
        for (transfer, piece) in pieces.filter(|(_, piece)| !piece.is_empty()) {
            let data;
            (data, unused) = unused.split_at_mut(length(&piece) as usize);
            let position = HEADER_BYTES + piece.start - transfer.range.start;
            transfer.buffer.read(&self.memory.guest, position, data)?;
            writes.push(Write { offset: piece.start, data });
        }
        self.memory.check_intact().or(Err(Failure::Io))?;
        self.check(self.disk.device.write(&writes).await)
    }

    /// Makes a change as durable as the driver expects it to be on completion.
    async fn settle(&self) -> Result<(), Failure> {
        if self.writes_through { self.check(self.disk.device.flush().await) } else { Ok(()) }
    }

    fn identify(&self, buffer: &Scatter) -> Result<u32, Failure> {
        let length = buffer.length().min(VIRTIO_BLK_ID_BYTES.into()) as usize;
        let id: Vec<u8> = self.disk.name.bytes().chain(std::iter::repeat(0)).take(length).collect();
        buffer.write(&self.memory.guest, 0, &id)?;
        Ok(length as u32)
    }

    /// Virtio has one code for all errors, so the log gets the cause. It gets only a queue's first,
    /// or a guest that retries could fill it.
    fn check(&self, result: Result<(), DeviceError>) -> Result<(), Failure> {
        result.map_err(|error| {
            if !self.has_reported.replace(true) {
                tracing::warn!(disk = self.disk.name, "a guest's request failed: {error}");
            }
            Failure::Io
        })
    }
}

fn length(range: &Range<u64>) -> u64 {
    range.end - range.start
}

/// Cuts only between blocks, so that a crash between two pieces tears none.
fn pieces(mut range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    std::iter::from_fn(move || {
        let end = if length(&range) <= PIECE_BYTES_MAX {
            range.end
        } else {
            (range.start + PIECE_BYTES_MAX) / BLOCK_BYTES * BLOCK_BYTES
        };
        let piece = std::mem::replace(&mut range.start, end)..end;
        (!piece.is_empty()).then_some(piece)
    })
}
