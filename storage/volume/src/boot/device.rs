//! The disk that a front end serves, with an eye on its reads while a guest boots.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use coppice_device::{Allocation, BlockDevice, DeviceError, Write};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::task::JoinHandle;

use super::trace::Trace;
use crate::BlockVolume;
use crate::tables::VolumeId;

pub struct BootDisk {
    volume: BlockVolume,
    recorder: Arc<Recorder>,
    /// Dropping the sender ends the task.
    boot: Mutex<Option<(oneshot::Sender<()>, JoinHandle<()>)>>,
}

#[derive(Default)]
pub(super) struct Recorder {
    /// Spares all other reads the lock.
    pub is_on: AtomicBool,
    pub trace: Mutex<Trace>,
    pub was_read: Notify,
}

impl BootDisk {
    pub fn new(volume: BlockVolume) -> Self {
        Self { volume, recorder: Arc::default(), boot: None.into() }
    }

    /// Says that a guest is about to boot from this disk, which is of the volume with this id.
    pub fn begin_boot(&self, volume_id: u64) {
        let mut boot = self.boot.lock();
        if boot.as_ref().is_none_or(|(_, task)| task.is_finished()) {
            let (end, ended) = oneshot::channel();
            self.recorder.is_on.store(true, Ordering::Relaxed);
            let work = super::attend(
                self.volume.clone(),
                VolumeId(volume_id),
                self.recorder.clone(),
                ended,
            );
            *boot = Some((end, self.volume.context().runtime().spawn(work)));
        }
    }

    /// Returns when what was read is recorded, and nothing is being fetched.
    pub async fn end_boot(&self) {
        let Some((end, task)) = self.boot.lock().take() else { return };
        drop(end);
        // It only gives hints.
        _ = task.await;
    }
}

type Outcome<T> = Result<T, DeviceError>;

impl BlockDevice for BootDisk {
    fn size_bytes(&self) -> u64 {
        self.volume.size_bytes()
    }

    fn is_read_only(&self) -> bool {
        self.volume.is_read_only()
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> impl Future<Output = Outcome<()>> + Send {
        if self.recorder.is_on.load(Ordering::Relaxed) && offset < self.size_bytes() {
            self.recorder.trace.lock().note(offset..offset + buffer.len() as u64);
            self.recorder.was_read.notify_one();
        }
        self.volume.read(offset, buffer)
    }

    fn write(&self, writes: &[Write<'_>]) -> impl Future<Output = Outcome<()>> + Send {
        self.volume.write(writes)
    }

    fn write_zeroes(&self, offset: u64, length: u64) -> impl Future<Output = Outcome<()>> + Send {
        self.volume.write_zeroes(offset, length)
    }

    fn flush(&self) -> impl Future<Output = Outcome<()>> + Send {
        self.volume.flush()
    }

    fn allocation(
        &self,
        offset: u64,
        length: u64,
        count_max: usize,
    ) -> impl Future<Output = Outcome<Vec<Allocation>>> + Send {
        self.volume.allocation(offset, length, count_max)
    }

    fn prefetch(&self, offset: u64, length: u64) -> impl Future<Output = Outcome<()>> + Send {
        self.volume.prefetch(offset, length)
    }
}
