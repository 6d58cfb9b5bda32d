//! A disk that keeps to the documented contract of [`Disk`], and to no more.

mod appender;
mod file;

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use coppice_disk::{Appender, Disk, FileBuffer, FileId, Reader, Source, Space};
use parking_lot::Mutex;

use super::{Fault, Step, Weather};
use appender::SimulatedAppender;
use file::File;

const TOTAL_BYTES: u64 = 1 << 30;

#[derive(Clone)]
pub struct SimulatedDisk {
    weather: Weather,
    state: Arc<Mutex<State>>,
}

type SharedFile = Arc<Mutex<File>>;

#[derive(Default)]
struct State {
    files: BTreeMap<FileId, SharedFile>,
    /// Removals that a power cut may undo.
    removed: Vec<(FileId, SharedFile)>,
    /// A creation that a power cut may undo.
    unfinished: Vec<FileId>,
    /// All that the files may take while the disk is full.
    quota_bytes: u64,
    queued_bytes: u64,
    queued_bytes_peak: u64,
    incarnation: u128,
    /// Appenders made before this last rose belong to a process that is gone.
    life: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Footprint {
    pub files: u64,
    pub bytes: u64,
}

impl SimulatedDisk {
    pub(super) fn new(weather: Weather) -> Self {
        Self { weather, state: Arc::default() }
    }

    pub fn footprint(&self) -> Footprint {
        let files = &self.state.lock().files;
        let bytes = files.values().map(|file| file.lock().length() as u64).sum();
        Footprint { files: files.len() as u64, bytes }
    }

    /// The most bytes that were ever appended and not yet done.
    pub fn queued_bytes_peak(&self) -> u64 {
        self.state.lock().queued_bytes_peak
    }

    /// Changes bytes that have been synced, on the device and in the cache.
    pub fn damage(&self, file: FileId, range: Range<usize>, change: impl Fn(&mut [u8])) {
        self.state.lock().files[&file].lock().damage(range, true, change);
    }

    pub fn weather(&self) -> &Weather {
        &self.weather
    }

    /// Zero if there is no such file.
    pub fn synced_bytes(&self, file: FileId) -> u64 {
        self.find(file).map_or(0, |file| file.lock().stored_bytes() as u64)
    }

    /// Flips a bit in every kibibyte of every file, synced or not.
    pub fn decay(&self) {
        for file in self.state.lock().files.values() {
            let mut file = file.lock();
            file.write_back(usize::MAX, || true);
            let flip =
                |bytes: &mut [u8]| bytes.iter_mut().step_by(1024).for_each(|byte| *byte ^= 1);
            file.damage(0..usize::MAX, true, flip);
        }
    }

    /// Drops the appends that a crashed process had queued.
    pub(super) fn end_appends(&self) {
        self.state.lock().life += 1;
    }

    pub(super) fn cut_power(&self) {
        let (state, dice) = (&mut *self.state.lock(), self.weather.dice());
        state.files.extend(state.removed.drain(..).filter(|_| dice.one_in(2)));
        for file in state.unfinished.drain(..).filter(|_| dice.one_in(2)) {
            state.files.remove(&file);
        }
        state.files.values().for_each(|file| file.lock().cut_power(dice));
        state.incarnation += 1;
    }

    fn available_bytes(&self) -> u64 {
        let is_full = self.weather.lasts(Fault::Full);
        let quota_bytes = if is_full { self.state.lock().quota_bytes } else { TOTAL_BYTES };
        quota_bytes.saturating_sub(self.footprint().bytes)
    }

    fn find(&self, file: FileId) -> io::Result<SharedFile> {
        self.state.lock().files.get(&file).cloned().ok_or(io::ErrorKind::NotFound.into())
    }

    fn fail_at(&self, fault: Fault) -> io::Result<()> {
        if self.weather.strikes(fault) { Err(io::Error::other(fault.name())) } else { Ok(()) }
    }

    /// A call that may fail before it takes effect, or after.
    async fn call<T>(
        &self,
        step: Step,
        file: FileId,
        effect: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<T> {
        self.weather.step(step).await;
        self.weather.note(format_args!("{step:?} {file}"));
        self.fail_at(Fault::Directory)?;
        let outcome = effect();
        self.weather.travel().await;
        self.fail_at(Fault::Directory).and(outcome)
    }

    /// Makes durable what is appended now.
    async fn sync(&self, step: Step, id: FileId, file: &SharedFile) -> io::Result<()> {
        let (end, dice) = (file.lock().appended_bytes(), self.weather.dice());
        self.weather.step(step).await;
        self.weather.note(format_args!("{step:?} {id} to {end}"));
        self.fail_at(Fault::Sync).inspect_err(|_| file.lock().write_back_badly(dice))?;
        let is_misdirected = self.weather.strikes(Fault::Misdirect);
        let written = file.lock().write_back(end, || !is_misdirected);
        if is_misdirected {
            let stray =
                file.lock().read(written.start as u64, written.len(), Source::Cache).to_vec();
            self.damage_anywhere(stray.len(), |bytes| bytes.copy_from_slice(&stray[..bytes.len()]));
        }
        if self.weather.strikes(Fault::BitFlip) {
            let bit = 1 << dice.within(0..8);
            self.damage_anywhere(1, |bytes| bytes.iter_mut().for_each(|byte| *byte ^= bit));
        }
        self.weather.travel().await;
        Ok(())
    }

    fn damage_anywhere(&self, length: usize, change: impl Fn(&mut [u8])) {
        let dice = self.weather.dice();
        let Some((id, file)) = dice.pick(self.state.lock().files.clone()) else { return };
        let start = dice.within(0..=file.lock().stored_bytes());
        self.weather.note(format_args!("damage {id} at {start} for {length}"));
        file.lock().damage(start..start + length, dice.one_in(2), change);
    }
}

#[async_trait]
impl Disk for SimulatedDisk {
    async fn create(&self, id: FileId) -> io::Result<Arc<dyn Appender>> {
        let file = SharedFile::default();
        let create = || {
            let mut state = self.state.lock();
            if state.files.contains_key(&id) {
                let may_repeat = self.weather.climate(|climate| climate.calls_may_repeat);
                assert!(may_repeat, "file {id} is made twice");
                return Err(io::ErrorKind::AlreadyExists.into());
            }
            state.files.insert(id, file.clone());
            state.unfinished.push(id);
            Ok(())
        };
        self.call(Step::Create, id, create).await?;
        self.state.lock().unfinished.retain(|unfinished| *unfinished != id);
        Ok(Arc::new(SimulatedAppender::new(self.clone(), id, file)))
    }

    async fn open(&self, id: FileId) -> io::Result<Arc<dyn Reader>> {
        let file = self.call(Step::Open, id, || self.find(id)).await?;
        Ok(Arc::new(SimulatedReader { disk: self.clone(), id, file }))
    }

    async fn settle(&self, id: FileId) -> io::Result<u64> {
        let file = self.find(id)?;
        self.sync(Step::Settle, id, &file).await?;
        Ok(file.lock().length() as u64)
    }

    async fn truncate(&self, id: FileId, length: u64) -> io::Result<()> {
        let truncate = || self.find(id).map(|file| file.lock().truncate(length as usize));
        self.call(Step::Truncate, id, truncate).await
    }

    async fn remove(&self, id: FileId) -> io::Result<()> {
        let remove = || {
            let state = &mut *self.state.lock();
            if self.weather.dice().one_in(8) {
                state.removed.clear();
            }
            state.removed.extend(state.files.remove_entry(&id));
            Ok(())
        };
        self.call(Step::Remove, id, remove).await
    }

    async fn list(&self) -> io::Result<Vec<FileId>> {
        self.call(Step::List, 0, || Ok(self.state.lock().files.keys().copied().collect())).await
    }

    fn space(&self) -> io::Result<Space> {
        Ok(Space { total_bytes: TOTAL_BYTES, available_bytes: self.available_bytes() })
    }

    fn incarnation(&self) -> u128 {
        self.state.lock().incarnation
    }
}

struct SimulatedReader {
    disk: SimulatedDisk,
    id: FileId,
    file: SharedFile,
}

impl SimulatedReader {
    fn check_readable(&self) -> io::Result<()> {
        let stays = self.disk.weather.climate(|climate| climate.removed_files_stay_readable);
        if stays { Ok(()) } else { self.disk.find(self.id).map(drop) }
    }
}

#[async_trait]
impl Reader for SimulatedReader {
    fn read_now(&self, offset: u64, buffer: &mut [u8]) -> bool {
        let weather = &self.disk.weather;
        let is_hit = weather.dice().one_in(weather.climate(|climate| climate.cache_hit_one_in));
        let file = self.file.lock();
        let bytes = file.read(offset, buffer.len(), Source::Cache);
        let is_served = is_hit && bytes.len() == buffer.len() && self.check_readable().is_ok();
        if is_served {
            buffer.copy_from_slice(bytes);
        }
        is_served
    }

    async fn read(
        self: Arc<Self>,
        offset: u64,
        length: usize,
        source: Source,
    ) -> io::Result<FileBuffer> {
        let step = if source == Source::Cache { Step::Read } else { Step::ReadDevice };
        self.disk.weather.step(step).await;
        self.disk.weather.note(format_args!("{step:?} {} at {offset} for {length}", self.id));
        self.disk.fail_at(Fault::Read)?;
        self.check_readable()?;
        Ok(FileBuffer::copy_of(offset, self.file.lock().read(offset, length, source)))
    }

    fn prefetch(&self, _: u64, _: u64) {}
}
