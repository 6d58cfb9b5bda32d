//! A directory's blocks, as a plain list of entries.

use super::Fields;
use crate::pieces::BLOCK_BYTES;

const HEADER_BYTES: usize = 8;
const BLOCK: usize = BLOCK_BYTES as usize;

pub struct Entry<'a> {
    pub name: &'a [u8],
    pub inode: u64,
    pub file_type: u8,
}

pub fn encode<'a>(entries: impl Iterator<Item = Entry<'a>>) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut last = 0;
    for Entry { name, inode, file_type } in entries {
        let length = (HEADER_BYTES + name.len()).next_multiple_of(4);
        if bytes.len() % BLOCK + length > BLOCK {
            fill_block(&mut bytes, last);
        }
        last = bytes.len();
        bytes.resize(last + length, 0);
        let entry = &mut bytes[last..];
        entry.set_u32(0, inode);
        entry.set_u16(4, length as u64);
        entry.set_bytes(6, &[name.len() as u8, file_type]);
        entry.set_bytes(HEADER_BYTES, name);
    }
    fill_block(&mut bytes, last);
    bytes
}

/// A block's last entry reaches to its end.
fn fill_block(bytes: &mut Vec<u8>, last: usize) {
    let end = bytes.len().next_multiple_of(BLOCK);
    bytes.resize(end, 0);
    bytes.set_u16(last + 4, (end - last) as u64);
}
