//! A file's operations, at any byte, on a device that knows only sectors.

use std::ops::Range;

use coppice_device::{BlockDevice, DeviceError, SECTOR_BYTES, Write};

type Result<T> = std::result::Result<T, DeviceError>;

/// A change that is not must run alone, because it writes back bytes that it has read.
pub fn is_whole_sectors(offset: u64, length: u64) -> bool {
    (offset | length).is_multiple_of(SECTOR_BYTES)
}

/// As much of a stretch as is inside the device.
fn clamp(device: &impl BlockDevice, offset: u64, length: u64) -> Range<u64> {
    let size_bytes = device.size_bytes();
    offset.min(size_bytes)..offset.saturating_add(length).min(size_bytes)
}

/// The sectors that `bytes` touch: their offset, and what they hold.
async fn read_around(device: &impl BlockDevice, bytes: &Range<u64>) -> Result<(u64, Vec<u8>)> {
    let start = bytes.start - bytes.start % SECTOR_BYTES;
    let mut sectors = vec![0; (bytes.end.next_multiple_of(SECTOR_BYTES) - start) as usize];
    device.read(start, &mut sectors).await?;
    Ok((start, sectors))
}

/// Is short at the end of the device.
pub async fn read(device: &impl BlockDevice, offset: u64, length: u64) -> Result<Vec<u8>> {
    let bytes = clamp(device, offset, length);
    let (start, mut data) = read_around(device, &bytes).await?;
    data.truncate((bytes.end - start) as usize);
    data.drain(..(bytes.start - start) as usize);
    Ok(data)
}

/// Returns how much it wrote, which is short at the end of the device.
pub async fn write(device: &impl BlockDevice, offset: u64, data: &[u8]) -> Result<usize> {
    let bytes = clamp(device, offset, data.len() as u64);
    let data = &data[..(bytes.end - bytes.start) as usize];
    if data.is_empty() {
        return Err(DeviceError::OutOfRange);
    }
    if is_whole_sectors(offset, data.len() as u64) {
        device.write(&[Write { offset, data }]).await?;
    } else {
        let (start, mut sectors) = read_around(device, &bytes).await?;
        sectors[(offset - start) as usize..][..data.len()].copy_from_slice(data);
        device.write(&[Write { offset: start, data: &sectors }]).await?;
    }
    Ok(data.len())
}

pub async fn zero(device: &impl BlockDevice, offset: u64, length: u64) -> Result<()> {
    let Range { start, end } = clamp(device, offset, length);
    let inner_start = start.next_multiple_of(SECTOR_BYTES).min(end);
    let inner_end = (end - end % SECTOR_BYTES).max(inner_start);
    if inner_start < inner_end {
        device.write_zeroes(inner_start, inner_end - inner_start).await?;
    }
    for edge in [start..inner_start, inner_end..end].into_iter().filter(|edge| !edge.is_empty()) {
        write(device, edge.start, &vec![0; (edge.end - edge.start) as usize]).await?;
    }
    Ok(())
}

/// The first byte from `offset` on that is data, or that is in a hole. The end counts as a hole.
pub async fn seek(device: &impl BlockDevice, offset: u64, to_data: bool) -> Result<Option<u64>> {
    let size_bytes = device.size_bytes();
    if offset >= size_bytes {
        return Ok(None);
    }
    let mut reached = offset - offset % SECTOR_BYTES;
    while reached < size_bytes {
        for stretch in device.allocation(reached, size_bytes - reached, 1).await? {
            if stretch.is_data == to_data {
                return Ok(Some(reached.max(offset)));
            }
            reached += stretch.length;
        }
    }
    Ok((!to_data).then_some(size_bytes))
}
