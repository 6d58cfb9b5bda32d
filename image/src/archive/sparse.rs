//! Where in its file a member's payload belongs, in each of GNU tar's four sparse formats.

use std::io::{self, Read};
use std::ops::Range;

use super::member::{BLOCK_BYTES, Member};
use super::pax::SPARSE_MAP;
use super::{decimal, malformed};

pub const RANGES_MAX: usize = 16 << 20;
const DIGITS_MAX: usize = 20;

/// The file's size, and the ranges that the rest of `payload` fills.
pub fn layout(
    member: &Member,
    payload: &mut io::Take<impl Read>,
) -> io::Result<(u64, Vec<Range<u64>>)> {
    let records = &member.records;
    let gnu_header = member.header.as_gnu().filter(|_| member.type_flag() == b'S');
    let (size_bytes, map) = if let Some(header) = gnu_header {
        (header.real_size()?, member.gnu_map.clone())
    } else if let Some(size_bytes) = records.number("GNU.sparse.realsize")? {
        (size_bytes, read_map(payload)?)
    } else if let Some(size_bytes) = records.number("GNU.sparse.size")? {
        let numbers = records.get(SPARSE_MAP).unwrap_or_default().split(|&byte| byte == b',');
        let numbers = numbers.filter(|number| !number.is_empty()).map(decimal);
        (size_bytes, numbers.collect::<io::Result<_>>()?)
    } else {
        (payload.limit(), vec![0, payload.limit()])
    };
    let ranges = check(&map, size_bytes, payload.limit());
    Ok((size_bytes, ranges.ok_or_else(|| malformed("a sparse map that does not fit its file"))?))
}

fn check(map: &[u64], size_bytes: u64, payload_bytes: u64) -> Option<Vec<Range<u64>>> {
    let (pairs, []) = map.as_chunks() else { return None };
    let mut ranges = Vec::new();
    let (mut end, mut total) = (0, 0);
    for &[offset, length] in pairs.iter().filter(|[_, length]| *length > 0) {
        end = offset.checked_add(length).filter(|&next| offset >= end && next <= size_bytes)?;
        total += length;
        ranges.push(offset..end);
    }
    (total == payload_bytes).then_some(ranges)
}

/// Format 1.0 starts the payload with a count and that many pairs, one number to a line.
fn read_map(payload: &mut impl Read) -> io::Result<Vec<u64>> {
    let mut block = [0; BLOCK_BYTES as usize];
    let mut position = block.len();
    let mut next_number = || {
        let mut digits = Vec::new();
        while digits.len() <= DIGITS_MAX {
            if position == block.len() {
                payload.read_exact(&mut block)?;
                position = 0;
            }
            position += 1;
            match block[position - 1] {
                b'\n' => break,
                digit => digits.push(digit),
            }
        }
        decimal::<u64>(&digits)
    };
    let count = next_number()?;
    if count > RANGES_MAX as u64 {
        return Err(malformed("too many holes"));
    }
    (0..2 * count).map(|_| next_number()).collect()
}
