//! What a guest puts in its memory.

use coppice_vhost_user::request::{Bounds, HEADER_BYTES, Operation, Table, parse};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use crate::{SIZE_BYTES, assert_on_disk};

const REGION_BYTES: usize = 4096;
const TABLE: Table = Table { address: GuestAddress(0), entries: 16 };

/// A byte of settings, then the start of guest memory, where the descriptor table is.
#[expect(clippy::expect_used, reason = "a target fails by panicking")]
pub fn virtio_request(input: &[u8]) -> bool {
    let Some((settings, contents)) = input.split_first() else { return false };
    // Two regions that touch, and one past a gap.
    let regions = [0, 1, 3].map(|index| (GuestAddress(index * REGION_BYTES as u64), REGION_BYTES));
    let memory = GuestMemoryMmap::from_ranges(&regions).expect("memory can be mapped");
    let contents = &contents[..contents.len().min(2 * REGION_BYTES)];
    memory.write_slice(contents, GuestAddress(0)).expect("the contents fit");

    let bounds = Bounds { size_bytes: SIZE_BYTES, read_only: settings & 1 != 0 };
    let Ok(request) = parse(&memory, TABLE, (settings >> 1).into(), bounds) else { return false };
    memory.write_obj(0_u8, request.status_address).expect("the status is in guest memory");
    let Ok(operation) = request.operation else { return false };
    let (range, buffer, lead_bytes) = match operation {
        Operation::Flush => return true,
        Operation::Zero(ranges) => {
            assert!(!bounds.read_only);
            ranges.iter().for_each(|range| assert_on_disk(range.start, range.end - range.start));
            return true;
        }
        Operation::GetId(buffer) => (None, buffer, 0),
        Operation::Read(read) => (Some(read.range), read.buffer, 0),
        Operation::Write(write) => {
            assert!(!bounds.read_only);
            (Some(write.range), write.buffer, HEADER_BYTES)
        }
    };
    let mut data = vec![0; (buffer.length() - lead_bytes) as usize];
    buffer.read(&memory, lead_bytes, &mut data).expect("the buffer is in guest memory");
    buffer.write(&memory, lead_bytes, &data).expect("the buffer is in guest memory");
    if let Some(range) = range {
        assert_eq!(range.end - range.start, data.len() as u64);
        assert_on_disk(range.start, data.len() as u64);
    }
    true
}
