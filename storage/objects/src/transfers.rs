//! Uploads and downloads that take more than one request.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use coppice_files::{Hold, Owner, Use};
use coppice_posix::query::{fill_holes, try_inode};
use coppice_volume::HostId;
use coppice_volume::keyed::{Item, Key, Mark, RUN_BYTES_MAX, Source, View};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::{ObjectError, Result, record};

/// A gateway that is silent for this long is taken to be gone.
pub(crate) const IDLE_TIME_MAX: Duration = Duration::from_secs(120);
const RUNS_AHEAD_MAX: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Handle(pub(crate) [u8; 16]);

/// One life of a host that relays requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Gateway {
    pub host: HostId,
    pub life: [u8; 8],
}

/// An object's bytes as they were at one moment, even if a mount goes on writing to its file.
pub(crate) struct Download {
    number: u64,
    end: u64,
    /// Of the file, if it is not a body.
    state: Option<(u64, Option<String>)>,
    /// All that lay before `known_end` at that moment.
    runs: Vec<Item>,
    known_end: u64,
    mark: Mark,
}

/// Differs after any change of the bytes. A directory's are changed in place by S3.
async fn state_of(view: &View<'_>, number: u64) -> Result<Option<(u64, Option<String>)>> {
    let Some(inode) = try_inode(view, number).await? else { return Ok(None) };
    let summary = if inode.is_directory() { record::summary(view, number).await? } else { None };
    Ok(Some((record::revision(&inode), summary.map(|summary| summary.etag))))
}

impl Download {
    pub async fn start(view: &View<'_>, number: u64, bytes: Range<u64>) -> Result<Self> {
        let mut keys = Key::of_bytes(number, bytes.clone());
        let runs = view.take(&mut keys, RUNS_AHEAD_MAX).await?;
        let (state, mark) = (state_of(view, number).await?, view.mark());
        Ok(Self { number, end: bytes.end, state, runs, known_end: keys.start.number, mark })
    }

    /// Some bytes from `offset`, which must be the start or where an earlier read has ended.
    pub async fn read(&self, owner: &Owner, offset: u64) -> Result<Vec<Bytes>> {
        if let Some(bytes) = self.read_known(owner, offset).await? {
            return Ok(bytes);
        }
        loop {
            let view = owner.volume().view().await;
            let end = self.end.min(offset.saturating_add(RUN_BYTES_MAX as u64));
            let anew = Self::start(&view, self.number, offset..end).await?;
            drop(view);
            if anew.state != self.state || offset >= end {
                return Err(ObjectError::Changed);
            }
            if let Some(bytes) = anew.read_known(owner, offset).await? {
                return Ok(bytes);
            }
        }
    }

    /// `None` if the runs are not known, or have been reclaimed.
    async fn read_known(&self, owner: &Owner, offset: u64) -> Result<Option<Vec<Bytes>>> {
        let runs = &self.runs[self.runs.partition_point(|run| run.bytes().end <= offset)..];
        if offset >= self.known_end || runs.first().is_some_and(|run| run.key.number < offset) {
            return Ok(None);
        }
        let limit = self.known_end.min(offset.saturating_add(RUN_BYTES_MAX as u64));
        if runs.iter().take_while(|run| run.key.number < limit).any(Item::is_in_bucket) {
            let bytes = owner.read(self.number, offset..limit).await?;
            let is_same = state_of(&owner.volume().view().await, self.number).await? == self.state;
            return if is_same { Ok(Some(bytes)) } else { Err(ObjectError::Changed) };
        }
        let (runs, rest) = runs.split_at(runs.partition_point(|run| run.bytes().end <= limit));
        let end = rest.first().map_or(limit, |run| run.key.number.min(limit));
        let loaded = owner.volume().load(runs, self.mark).await?;
        let offsets = runs.iter().map(|run| run.key.number);
        Ok(loaded.map(|loaded| fill_holes(offsets.zip(loaded), offset..end)))
    }
}

pub(crate) struct Transfer {
    pub owner: Use,
    pub number: u64,
    /// `None` for an upload.
    pub download: Option<Download>,
    /// Of an upload, what has been written.
    pub length: Mutex<u64>,
    pub _hold: Hold,
}

#[derive(Default)]
pub(crate) struct Transfers(Mutex<BTreeMap<Handle, Entry>>);

struct Entry {
    transfer: Arc<Transfer>,
    last_used: Instant,
    /// `None` if the client is on this host.
    gateway: Option<Gateway>,
}

impl Transfers {
    pub fn insert(&self, handle: Handle, transfer: Transfer) {
        let entry =
            Entry { transfer: Arc::new(transfer), last_used: Instant::now(), gateway: None };
        self.0.lock().insert(handle, entry);
    }

    pub fn note_gateway(&self, handle: Handle, gateway: Gateway) {
        self.0.lock().entry(handle).and_modify(|entry| entry.gateway = Some(gateway));
    }

    /// A transfer does not outlive the owner that began it.
    pub fn get(&self, handle: Handle, owner: &Arc<Owner>) -> Result<Arc<Transfer>> {
        let mut transfers = self.0.lock();
        let found = transfers.get_mut(&handle).filter(|it| Arc::ptr_eq(&it.transfer.owner, owner));
        let ended = || ObjectError::Unavailable("the transfer was cut off: try again".to_owned());
        let Entry { transfer, last_used, .. } = found.ok_or_else(ended)?;
        *last_used = Instant::now();
        Ok(transfer.clone())
    }

    pub fn remove(&self, handle: Handle) {
        let removed = self.0.lock().remove(&handle);
        drop(removed);
    }

    /// Those of a volume itself, and not of its checkpoints.
    pub fn downloads_from(&self, volume_id: u64) -> Vec<(Handle, Use)> {
        let transfers = self.0.lock();
        let chosen = transfers.iter().filter(|(_, Entry { transfer: it, .. })| {
            it.download.is_some()
                && it.owner.volume_id() == volume_id
                && !it.owner.volume().is_frozen()
        });
        chosen.map(|(handle, it)| (*handle, it.transfer.owner.clone())).collect()
    }

    pub fn gateways_of(&self, volume_id: u64) -> BTreeSet<Gateway> {
        let transfers = self.0.lock();
        let chosen = transfers.values().filter(|it| it.transfer.owner.volume_id() == volume_id);
        chosen.filter_map(|it| it.gateway).collect()
    }

    pub fn remove_those_of(&self, gateway: Gateway) {
        self.0.lock().retain(|_, it| it.gateway != Some(gateway));
    }

    pub fn remove_idle(&self) {
        self.0.lock().retain(|_, it| it.last_used.elapsed() < IDLE_TIME_MAX);
    }
}
