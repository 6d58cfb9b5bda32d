use std::sync::Arc;
use std::{fmt, io};

use async_trait::async_trait;
use coppice_disk::{AppendDone, Appender, FileBuffer, FileId};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::{SharedFile, SimulatedDisk};
use crate::world::{Fault, Step};

pub(super) struct SimulatedAppender {
    target: Arc<Target>,
    /// To a task, so that what is queued dies with the process.
    queue: mpsc::UnboundedSender<(FileBuffer, AppendDone)>,
}

struct Target {
    disk: SimulatedDisk,
    life: u64,
    id: FileId,
    file: SharedFile,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    end: u64,
    queued: usize,
    failure: Option<io::ErrorKind>,
}

impl SimulatedAppender {
    pub fn new(disk: SimulatedDisk, id: FileId, file: SharedFile) -> Self {
        let life = disk.state.lock().life;
        let target = Arc::new(Target { disk, life, id, file, progress: Mutex::default() });
        let (queue, mut queued) = mpsc::unbounded_channel();
        let worker = target.clone();
        tokio::spawn(async move {
            while let Some((buffer, done)) = queued.recv().await {
                worker.write_in_time(buffer, done).await;
            }
        });
        Self { target, queue }
    }
}

impl Target {
    async fn write_in_time(&self, buffer: FileBuffer, done: AppendDone) {
        let weather = &self.disk.weather;
        weather.step(Step::Append).await;
        if self.disk.state.lock().life != self.life {
            return;
        }
        if weather.is_cut_off() && self.progress.lock().failure.is_none() {
            // A process can be killed in the middle of a write.
            self.file.lock().append(&buffer[..weather.dice().within(0..=buffer.len())], 0);
            return std::future::pending().await;
        }
        self.write(&buffer, done);
    }

    fn write(&self, bytes: &[u8], done: AppendDone) {
        let earlier = self.progress.lock().failure;
        let failure = earlier.or_else(|| self.land(bytes));
        let mut progress = self.progress.lock();
        (progress.failure, progress.queued) = (failure, progress.queued - 1);
        drop(progress);
        self.disk.state.lock().queued_bytes -= bytes.len() as u64;
        done(failure.map_or(Ok(()), |kind| Err(kind.into())));
    }

    fn land(&self, bytes: &[u8]) -> Option<io::ErrorKind> {
        let (disk, weather) = (&self.disk, &self.disk.weather);
        let dice = weather.dice();
        if weather.strikes(Fault::Full) {
            let quota_bytes = disk.footprint().bytes + dice.within(0..dice.one_of([1, 200 << 10]));
            disk.state.lock().quota_bytes = quota_bytes;
        }
        let room = if weather.lasts(Fault::Full) { disk.available_bytes() } else { u64::MAX };
        let (landed, failure) = if room < bytes.len() as u64 {
            (room as usize, Some(io::ErrorKind::StorageFull))
        } else if weather.strikes(Fault::Append) {
            (
                dice.one_of([0, dice.within(0..=bytes.len()), bytes.len()]),
                Some(io::ErrorKind::Other),
            )
        } else {
            (bytes.len(), None)
        };
        let checksum = fmt::from_fn(|out| write!(out, "{:08x}", crc32fast::hash(bytes)));
        let (id, at, length) = (self.id, self.file.lock().appended_bytes(), bytes.len());
        weather.note(format_args!("Append {id} at {at}: {landed} of {length}, {checksum}"));
        self.file.lock().append(&bytes[..landed], dice.one_of([0, 0, 0, 700]));
        failure
    }
}

#[async_trait]
impl Appender for SimulatedAppender {
    fn append(self: Arc<Self>, buffer: FileBuffer, done: AppendDone) {
        let Target { disk, progress, .. } = &*self.target;
        let is_first = {
            let (mut progress, mut state) = (progress.lock(), disk.state.lock());
            assert_eq!(buffer.offset(), progress.end, "appends must be contiguous");
            progress.end += buffer.len() as u64;
            progress.queued += 1;
            state.queued_bytes += buffer.len() as u64;
            state.queued_bytes_peak = state.queued_bytes_peak.max(state.queued_bytes);
            progress.queued == 1
        };
        let weather = &disk.weather;
        let is_cached = weather.dice().one_in(weather.climate(|climate| climate.cache_hit_one_in));
        if is_first && is_cached && !weather.is_cut_off() {
            self.target.write(&buffer, done);
        } else {
            _ = self.queue.send((buffer, done));
        }
    }

    async fn sync(self: Arc<Self>) -> io::Result<()> {
        let Target { disk, id, file, .. } = &*self.target;
        disk.sync(Step::Sync, *id, file).await
    }
}
