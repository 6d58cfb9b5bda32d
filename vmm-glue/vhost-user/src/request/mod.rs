//! Turns a descriptor chain into a checked block request. It needs no socket, ring or device, so a
//! fuzzer can call [`parse`] on any bytes of guest memory.

mod chain;

use std::ops::Range;

pub use chain::{BrokenChain, Scatter, Table};
use coppice_device::{SECTOR_BYTES, check_range};
use virtio_bindings::virtio_blk::*;
use vm_memory::{GuestAddress, GuestMemoryMmap};

use self::chain::Chain;
use crate::config::ZERO_RANGES_MAX;

/// A write's data starts here in its readable bytes.
pub const HEADER_BYTES: u64 = 16;
const ZERO_RANGE_BYTES: u64 = 16;

/// What requests are checked against.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    pub size_bytes: u64,
    pub read_only: bool,
}

#[derive(Debug)]
pub struct Request {
    pub status_address: GuestAddress,
    pub operation: Result<Operation, Failure>,
}

/// Every range is whole sectors inside the disk, and every buffer is inside guest memory.
#[derive(Debug)]
pub enum Operation {
    Read(Transfer),
    Write(Transfer),
    Flush,
    /// A discard or write-zeroes.
    Zero(Vec<Range<u64>>),
    GetId(Scatter),
}

#[derive(Debug)]
pub struct Transfer {
    pub range: Range<u64>,
    pub buffer: Scatter,
}

/// The status of a request that did not succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Failure {
    Io = VIRTIO_BLK_S_IOERR as u8,
    Unsupported = VIRTIO_BLK_S_UNSUPP as u8,
}

impl From<vm_memory::GuestMemoryError> for Failure {
    fn from(_: vm_memory::GuestMemoryError) -> Self {
        Self::Io
    }
}

/// Reads the request that starts at descriptor `head` of `table`.
pub fn parse(
    memory: &GuestMemoryMmap,
    table: Table,
    head: u16,
    bounds: Bounds,
) -> Result<Request, BrokenChain> {
    let chain = Chain::walk(memory, table, head)?;
    Ok(Request { status_address: chain.status_address, operation: decode(memory, chain, bounds) })
}

fn decode(memory: &GuestMemoryMmap, chain: Chain, bounds: Bounds) -> Result<Operation, Failure> {
    let Chain { readable, writable, is_sound, .. } = chain;
    let bytes_in = writable.length();
    let bytes_out = readable.length().checked_sub(HEADER_BYTES).ok_or(Failure::Io)?;
    // The used ring counts written bytes in 32 bits.
    if !is_sound || bytes_in + bytes_out >= u32::MAX.into() {
        return Err(Failure::Io);
    }
    let [kind_and_priority, sector] = words(memory, &readable, 0)?;
    let kind = kind_and_priority as u32;
    let may_change = !bounds.read_only && bytes_in == 0;
    match kind {
        VIRTIO_BLK_T_IN if bytes_out == 0 => {
            let range = bounds.range(sector, bytes_in)?;
            Ok(Operation::Read(Transfer { range, buffer: writable }))
        }
        VIRTIO_BLK_T_OUT if may_change => {
            let range = bounds.range(sector, bytes_out)?;
            Ok(Operation::Write(Transfer { range, buffer: readable }))
        }
        VIRTIO_BLK_T_DISCARD if may_change => zero_ranges(memory, &readable, bounds, 0),
        VIRTIO_BLK_T_WRITE_ZEROES if may_change => {
            zero_ranges(memory, &readable, bounds, VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP)
        }
        VIRTIO_BLK_T_FLUSH => Ok(Operation::Flush),
        VIRTIO_BLK_T_GET_ID => Ok(Operation::GetId(writable)),
        VIRTIO_BLK_T_IN | VIRTIO_BLK_T_OUT | VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES => {
            Err(Failure::Io)
        }
        _ => Err(Failure::Unsupported),
    }
}

fn zero_ranges(
    memory: &GuestMemoryMmap,
    readable: &Scatter,
    bounds: Bounds,
    known_flags: u32,
) -> Result<Operation, Failure> {
    let list_bytes = readable.length() - HEADER_BYTES;
    let count = list_bytes / ZERO_RANGE_BYTES;
    if !list_bytes.is_multiple_of(ZERO_RANGE_BYTES) || count == 0 || count > ZERO_RANGES_MAX.into()
    {
        return Err(Failure::Io);
    }
    let range = |index| {
        let [sector, rest] = words(memory, readable, HEADER_BYTES + index * ZERO_RANGE_BYTES)?;
        let (sectors, flags) = (rest as u32, (rest >> 32) as u32);
        if flags & !known_flags != 0 {
            return Err(Failure::Unsupported);
        }
        bounds.range(sector, u64::from(sectors) * SECTOR_BYTES)
    };
    (0..count).map(range).collect::<Result<_, _>>().map(Operation::Zero)
}

/// A header or a range to zero, as two little-endian words.
fn words(memory: &GuestMemoryMmap, from: &Scatter, position: u64) -> Result<[u64; 2], Failure> {
    let mut bytes = [[0; 8]; 2];
    from.read(memory, position, bytes.as_flattened_mut())?;
    Ok(bytes.map(u64::from_le_bytes))
}

impl Bounds {
    fn range(self, sector: u64, length: u64) -> Result<Range<u64>, Failure> {
        let offset = sector.checked_mul(SECTOR_BYTES).ok_or(Failure::Io)?;
        check_range(self.size_bytes, offset, length).or(Err(Failure::Io))
    }
}
