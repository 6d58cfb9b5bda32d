//! An import that starts from the same container image at another size, and stores what differs.

use std::ops::Range;

use coppice_device::{BLOCK_BYTES, BlockDevice, DeviceError, Write, check_range};
use parking_lot::Mutex;

use super::lifecycle::block_shape;
use super::{Description, ImageId, Staged, Volumes};
use crate::tables::State;
use crate::{VolumeError, VolumeName};

/// A volume that is being imported. Dropping it discards it.
pub struct Import {
    staged: Staged,
    image: Option<ImageId>,
    size_bytes: u64,
    /// What has been given, if it lies over an earlier import. All else must become holes.
    given: Option<Mutex<Vec<Range<u64>>>>,
}

impl Volumes {
    pub async fn import(
        &self,
        name: &VolumeName,
        size_bytes: u64,
        image: Option<ImageId>,
    ) -> Result<Import, VolumeError> {
        let shape = block_shape(size_bytes)?;
        let size_bytes = shape.size_bytes();
        let earlier = match &image {
            Some(image) => self.find_image(image, |_| true).await?,
            None => None,
        };
        if let Some((state, exists)) = earlier {
            // Large enough that the earlier one's end can be cleared.
            let state = State { shape: shape.max(state.shape), ..state };
            match self.stage_from(name, state, exists).await {
                // Either the earlier one has gone, or the next try says so too.
                Err(VolumeError::Exists(_)) => {}
                staged => {
                    let given = Some(Mutex::default());
                    return Ok(Import { staged: staged?, image, size_bytes, given });
                }
            }
        }
        Ok(Import { staged: self.stage(name, size_bytes).await?, image, size_bytes, given: None })
    }
}

impl Import {
    /// No two writes of an import may overlap.
    pub async fn write(&self, writes: &[Write<'_>]) -> Result<(), DeviceError> {
        let device = self.staged.device();
        let Some(given) = &self.given else { return device.write(writes).await };
        let mut changes = Vec::new();
        for &Write { offset, data } in writes {
            let bytes = check_range(self.size_bytes, offset, data.len() as u64)?;
            let mut old = vec![0; data.len()];
            // What cannot be read is stored anew.
            let is_read = device.read(offset, &mut old).await.is_ok();
            let blocks = data.chunks(BLOCK_BYTES as usize).zip(old.chunks(BLOCK_BYTES as usize));
            let are_same: Vec<bool> = blocks.map(|(new, old)| is_read && new == old).collect();
            let mut start = 0;
            for run in are_same.chunk_by(PartialEq::eq) {
                let end = data.len().min(start + run.len() * BLOCK_BYTES as usize);
                if !run[0] {
                    changes.push(Write { offset: offset + start as u64, data: &data[start..end] });
                }
                start = end;
            }
            given.lock().push(bytes);
        }
        if changes.is_empty() { Ok(()) } else { device.write(&changes).await }
    }

    /// Call it after the last write.
    pub async fn clear_the_rest(&self) -> Result<(), DeviceError> {
        let (Some(given), device) = (&self.given, self.staged.device()) else { return Ok(()) };
        let mut given = std::mem::take(&mut *given.lock());
        given.sort_by_key(|bytes| bytes.start);
        given.push(device.size_bytes()..device.size_bytes());
        let mut reached = 0;
        for Range { start, end } in given {
            let length = start.saturating_sub(reached);
            let stretches = device.allocation(reached, length, 1).await?;
            if stretches.iter().any(|first| first.is_data || first.length < length) {
                device.write_zeroes(reached, length).await?;
            }
            reached = reached.max(end);
        }
        Ok(())
    }

    /// Makes the volume durable and gives it its name.
    pub async fn commit(self) -> Result<Description, VolumeError> {
        if self.staged.device().size_bytes() != self.size_bytes {
            let shape = block_shape(self.size_bytes)?;
            self.staged.head.update(|record| record.base.shape = shape).await?;
        }
        self.staged.commit_as(self.image.as_ref()).await
    }

    pub async fn abort(self) -> Result<(), VolumeError> {
        self.staged.abort().await
    }
}
