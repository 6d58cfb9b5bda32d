//! Checked requests, turned into calls on the device.

use std::ops::Range;
use std::rc::Rc;

use coppice_device::{BlockDevice, DeviceError, Write};
use smallvec::{SmallVec, smallvec};

use crate::buffers::Buffer;
use crate::protocol::{Request, encode_allocations};

/// Room for 512 extents.
pub(crate) const BLOCK_STATUS_BYTES: usize = 4096;

/// Requests that run as one device call.
pub(crate) struct Job {
    pub requests: SmallVec<[Request; 1]>,
    pub work: Work,
}

pub(crate) enum Work {
    Read(Buffer),
    /// The data of each request, as a range of one buffer.
    Write(Rc<Buffer>, SmallVec<[Range<usize>; 1]>),
    Zero,
    Flush,
    Cache,
    BlockStatus(Buffer),
}

pub(crate) struct Finished {
    pub requests: SmallVec<[Request; 1]>,
    /// The reply's data, if it has any.
    pub outcome: Result<Option<Buffer>, DeviceError>,
}

impl Job {
    pub fn single(request: Request, work: Work) -> Self {
        Self { requests: smallvec![request], work }
    }

    pub async fn run<D: BlockDevice>(self, device: &D) -> Finished {
        let outcome = self.work.run(&self.requests, device).await;
        Finished { requests: self.requests, outcome }
    }
}

impl Work {
    async fn run<D: BlockDevice>(
        self,
        requests: &[Request],
        device: &D,
    ) -> Result<Option<Buffer>, DeviceError> {
        let first = &requests[0];
        let (offset, length) = (first.offset, u64::from(first.length));
        match self {
            Self::Read(mut buffer) => {
                device.read(offset, &mut buffer).await?;
                return Ok(Some(buffer));
            }
            Self::BlockStatus(mut buffer) => {
                let (descriptors, _) = buffer.as_chunks_mut();
                let count_max = if first.wants_one_extent() { 1 } else { descriptors.len() };
                let allocations = device.allocation(offset, length, count_max).await?;
                encode_allocations(&allocations, descriptors);
                let used_bytes = size_of_val(&descriptors[..allocations.len()]);
                buffer.truncate(used_bytes);
                return Ok(Some(buffer));
            }
            Self::Write(buffer, ranges) => {
                let writes: SmallVec<[Write<'_>; 8]> = (requests.iter().zip(ranges))
                    .map(|(request, range)| Write { offset: request.offset, data: &buffer[range] })
                    .collect();
                device.write(&writes).await?;
            }
            Self::Zero => device.write_zeroes(offset, length).await?,
            Self::Flush => device.flush().await?,
            Self::Cache => device.prefetch(offset, length).await?,
        }
        if requests.iter().any(Request::must_be_durable) {
            device.flush().await?;
        }
        Ok(None)
    }
}
