//! Extended attributes: in the inode's spare bytes while they fit, and then in one block.

use std::collections::BTreeMap;

use super::inode::SPARE_BYTES;
use super::{Block, Fields};
use crate::error::EntryError;
use crate::pieces::BLOCK_BYTES;
use crate::root::Name;

const MAGIC: u32 = 0xea02_0000;
const MAGIC_BYTES: usize = 4;
const BLOCK_HEADER_BYTES: usize = 32;
const ENTRY_HEADER_BYTES: usize = 16;
const TERMINATOR_BYTES: usize = 4;

const ACL_ACCESS: u8 = 2;
const ACL_DEFAULT: u8 = 3;
/// What ext4 stores as a number. No other name, such as those that macOS adds, exists on ext4.
const PREFIXES: [(&[u8], u8); 5] = [
    (b"user.", 1),
    (b"system.posix_acl_access", ACL_ACCESS),
    (b"system.posix_acl_default", ACL_DEFAULT),
    (b"trusted.", 4),
    (b"security.", 6),
];

pub struct Encoded {
    pub in_inode: [u8; SPARE_BYTES],
    pub block: Option<Box<Block>>,
}

struct Attribute<'a> {
    prefix: u8,
    name: &'a [u8],
    /// Padded with zeroes to whole words.
    value: Vec<u8>,
    value_bytes: usize,
}

pub fn encode(extended: &BTreeMap<Name, Vec<u8>>) -> Result<Encoded, EntryError> {
    let mut attributes = Vec::new();
    for (name, value) in extended {
        attributes.extend(Attribute::new(name, value)?);
    }
    // The kernel's search of a block relies on this order.
    attributes.sort_by_key(|attribute| (attribute.prefix, attribute.name.len(), attribute.name));
    let mut room = SPARE_BYTES - MAGIC_BYTES - TERMINATOR_BYTES;
    let (near, far): (Vec<_>, Vec<_>) = attributes.into_iter().partition(|attribute| {
        room.checked_sub(attribute.stored_bytes()).inspect(|&left| room = left).is_some()
    });

    let mut encoded = Encoded { in_inode: [0; _], block: None };
    if !near.is_empty() {
        encoded.in_inode.set_u32(0, MAGIC);
        lay_out(&near, &mut encoded.in_inode[MAGIC_BYTES..], 0);
    }
    if !far.is_empty() {
        let stored_bytes: usize = far.iter().map(Attribute::stored_bytes).sum();
        if BLOCK_HEADER_BYTES + stored_bytes + TERMINATOR_BYTES > BLOCK_BYTES as usize {
            return Err(EntryError::AttributesTooLarge);
        }
        let block = encoded.block.insert(Box::new([0; _]));
        block.set_u32(0x0, MAGIC);
        block.set_u32(0x4, 1_u32); // references
        block.set_u32(0x8, 1_u32); // blocks
        block.set_u32(0xc, far.iter().fold(0_u32, |hash, each| hash.rotate_left(16) ^ each.hash()));
        lay_out(&far, block.as_mut_slice(), BLOCK_HEADER_BYTES);
    }
    Ok(encoded)
}

/// Entries go up from `entry_offset`, and values down from the end.
fn lay_out(attributes: &[Attribute<'_>], area: &mut [u8], mut entry_offset: usize) {
    let mut value_offset = area.len();
    for attribute in attributes {
        value_offset -= attribute.value.len();
        area.set_bytes(value_offset, &attribute.value);
        let entry = &mut area[entry_offset..];
        entry.set_bytes(0x0, &[attribute.name.len() as u8, attribute.prefix]);
        entry.set_u16(0x2, if attribute.value.is_empty() { 0 } else { value_offset as u64 });
        entry.set_u32(0x8, attribute.value_bytes as u64);
        entry.set_u32(0xc, attribute.hash());
        entry.set_bytes(ENTRY_HEADER_BYTES, attribute.name);
        entry_offset += attribute.entry_bytes();
    }
}

impl<'a> Attribute<'a> {
    fn new(name: &'a [u8], value: &[u8]) -> Result<Option<Self>, EntryError> {
        if name.len() > u8::MAX.into() || name.contains(&0) {
            return Err(EntryError::Name);
        }
        let split = |&(text, prefix): &(&[u8], u8)| Some((prefix, name.strip_prefix(text)?));
        let Some((prefix, name)) = PREFIXES.iter().find_map(split) else { return Ok(None) };
        let mut value = match prefix {
            ACL_ACCESS | ACL_DEFAULT => compact_acl(value).ok_or(EntryError::Acl)?,
            _ => value.to_owned(),
        };
        let value_bytes = value.len();
        value.resize(value_bytes.next_multiple_of(4), 0);
        Ok(Some(Self { prefix, name, value, value_bytes }))
    }

    fn entry_bytes(&self) -> usize {
        (ENTRY_HEADER_BYTES + self.name.len()).next_multiple_of(4)
    }

    fn stored_bytes(&self) -> usize {
        self.entry_bytes() + self.value.len()
    }

    fn hash(&self) -> u32 {
        let of_name = self.name.iter().fold(0_u32, |hash, &byte| hash.rotate_left(5) ^ byte as u32);
        let words = self.value.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word));
        words.fold(of_name, |hash, word| hash.rotate_left(16) ^ word)
    }
}

/// On disk an ACL has another version number, and an id only for named users and groups.
fn compact_acl(value: &[u8]) -> Option<Vec<u8>> {
    let (entries, []) = value.strip_prefix(&2_u32.to_le_bytes())?.as_chunks::<8>() else {
        return None;
    };
    let mut compact = Vec::from(1_u32.to_le_bytes());
    for entry in entries {
        compact.extend(match entry {
            [0x02 | 0x08, 0, ..] => &entry[..],
            [0x01 | 0x04 | 0x10 | 0x20, 0, ..] => &entry[..4],
            _ => return None,
        });
    }
    Some(compact)
}
