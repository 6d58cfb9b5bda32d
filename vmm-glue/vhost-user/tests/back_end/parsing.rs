//! The parser alone, on seeded descriptor tables that are nearly valid.

use coppice_vhost_user::request::{Bounds, HEADER_BYTES, Operation, Table, parse};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use virtio_queue::desc::split::Descriptor;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use crate::bad_requests::{INDIRECT, NEXT, WRITE};

#[test]
fn whatever_is_accepted_can_be_carried_out() {
    let regions = [(GuestAddress(0), 4096), (GuestAddress(4096), 4096)];
    let memory = GuestMemoryMmap::from_ranges(&regions).unwrap();
    let bounds = Bounds { size_bytes: 4096, read_only: false };
    let mut random = StdRng::seed_from_u64(1);
    let mut transfers = 0;
    for _ in 0..200_000 {
        for index in 0..4 {
            let address = *[0, 256, 256, 256, 4000, 8000, u64::MAX].choose(&mut random).unwrap();
            let length = *[0, 1, 16, 16, 512, 513, 528, u32::MAX].choose(&mut random).unwrap();
            let flags = *[NEXT, NEXT, WRITE, WRITE | NEXT, INDIRECT].choose(&mut random).unwrap();
            let descriptor = Descriptor::new(address, length, flags, random.random_range(0..5));
            memory.write_obj(descriptor, GuestAddress(16 * index)).unwrap();
        }
        let header = [random.random_range(0..14u64), random.random_range(0..10)];
        memory.write_obj(header, GuestAddress(256)).unwrap();

        let table = Table { address: GuestAddress(0), entries: 4 };
        let Ok(request) = parse(&memory, table, 0, bounds) else { continue };
        memory.write_obj(0u8, request.status_address).unwrap();
        let (transfer, position) = match request.operation {
            Ok(Operation::Read(transfer)) => (transfer, 0),
            Ok(Operation::Write(transfer)) => (transfer, HEADER_BYTES),
            _ => continue,
        };
        assert!(transfer.range.end <= bounds.size_bytes);
        let length = transfer.range.end - transfer.range.start;
        assert_eq!(transfer.buffer.length(), position + length);
        transfer.buffer.read(&memory, position, &mut vec![0; length as usize]).unwrap();
        transfers += 1;
    }
    assert!(transfers > 100, "only {transfers} tables were valid");
}
