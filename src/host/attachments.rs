//! Keeps a front end running for each attachment in the catalog, or knows why it cannot.

mod leases;

use std::collections::BTreeMap;
use std::path::Path;

use coppice_engine::{BlockVolume, Engine, ErrorKind, VolumeError};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::MutexGuard;

pub use self::leases::Lease;
use super::endpoint::{Endpoint, FrontEnd, resolve_socket};
use crate::api::{self, ApiError, AttachmentState, Code, Reference};

/// Recovering or stopping an attachment mostly waits for the disk.
const CONCURRENCY: usize = 32;

pub struct Attachments {
    engine: Engine,
    /// Held for a whole attach or detach. False once the host has stopped its front ends.
    is_open: tokio::sync::Mutex<bool>,
    /// Never held across a wait, so that `list` and `info` always answer.
    entries: Mutex<BTreeMap<Key, Entry>>,
}

/// A reference and an attachment's id.
type Key = (Reference, u64);

/// Whom an attachment serves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum User {
    Client,
    /// It looks after the guest that may be paused on the volume.
    Sandbox,
}

struct Entry {
    record: coppice_engine::Attachment,
    endpoint: Endpoint,
    front_end: Result<FrontEnd, ApiError>,
}

impl Entry {
    fn key(&self) -> Key {
        (self.record.reference.clone(), self.record.id)
    }

    fn failure(&self) -> Option<ApiError> {
        match &self.front_end {
            Ok(front_end) => front_end.volume.failure().map(Into::into),
            Err(error) => Some(error.clone()),
        }
    }

    fn describe(&self) -> api::Attachment {
        let failed = |error: ApiError| AttachmentState::Failed { cause: error.to_string() };
        let state = self.failure().map_or(AttachmentState::Serving, failed);
        self.endpoint.describe(&self.record, state)
    }
}

impl Attachments {
    pub async fn recover(engine: Engine) -> Result<Self, ApiError> {
        let records = stream::iter(engine.attachments().await?);
        let tasks = records.map(|record| tokio::spawn(recover_entry(engine.clone(), record)));
        let mut entries = BTreeMap::new();
        for task in tasks.buffer_unordered(CONCURRENCY).collect::<Vec<_>>().await {
            let entry = task.map_err(|panic| ApiError::new(Code::Internal, panic))??;
            entries.insert(entry.key(), entry);
        }
        let attachments = Self { engine, is_open: true.into(), entries: entries.into() };
        attachments.end_unused().await;
        Ok(attachments)
    }

    /// By id: those of one reference, or all.
    pub fn describe(&self, only: Option<&Reference>) -> BTreeMap<u64, api::Attachment> {
        let describe = |entry: &Entry| (entry.record.id, entry.describe());
        match only {
            Some(reference) => self.select(reference, |entry| Some(describe(entry))),
            None => self.entries.lock().values().map(describe).collect(),
        }
        .into_iter()
        .collect()
    }

    /// What is served at `socket`, unless that has failed.
    pub fn device(&self, reference: &Reference, socket: &Path) -> Result<BlockVolume, ApiError> {
        let device = |entry: &Entry| match &entry.front_end {
            Ok(front_end) => entry.failure().map_or(Ok(front_end.volume.clone()), Err),
            Err(error) => Err(error.clone()),
        };
        let found = self.select(reference, |it| (it.endpoint.socket == socket).then(|| device(it)));
        found.into_iter().next().unwrap_or(Err(VolumeError::Displaced(reference.clone()).into()))
    }

    /// Says that a guest is about to boot from what is served at `socket`.
    pub async fn begin_boot(&self, reference: &Reference, socket: &Path) {
        // It only costs time to go without.
        let Ok(volume) = self.engine.describe(reference).await else { return };
        self.select(reference, |entry| {
            let front_end =
                entry.front_end.as_ref().ok().filter(|_| entry.endpoint.socket == socket);
            front_end.map(|front_end| front_end.disk.begin_boot(volume.volume_id))
        });
    }

    pub async fn attach(
        &self,
        reference: &Reference,
        request: api::AttachRequest,
        user: User,
    ) -> Result<api::Attachment, ApiError> {
        let _turn = self.turn().await?;
        let endpoint =
            Endpoint { protocol: request.protocol, socket: resolve_socket(&request.socket)? };
        let read_only = request.read_only || reference.label.is_some();
        self.stop_failed(reference).await?;
        self.adopt_strays(reference).await?;
        if let Some(existing) = self.find_same(reference, &endpoint, read_only)? {
            return Ok(existing);
        }
        // First, so that a bad path changes nothing.
        let place = endpoint.claim()?;
        let replaced = self.select(reference, |old| {
            let conflicts =
                old.endpoint.socket == endpoint.socket || !(read_only || old.record.read_only);
            (conflicts && old.front_end.is_err()).then(|| old.key())
        });
        for key in replaced {
            self.end(&key).await?;
        }
        let (record, volume) =
            self.engine.attach(reference, &endpoint.to_string(), read_only).await?;
        let front_end = async {
            if !read_only && user == User::Client {
                crate::vm::admit_writer(&self.engine, &reference.volume, &volume).await?;
            }
            FrontEnd::start(&self.engine, reference, place, volume)
        };
        let front_end = front_end.await;
        let failure = front_end.as_ref().err().cloned();
        let entry = Entry { record, endpoint, front_end };
        let (key, attachment) = (entry.key(), entry.describe());
        self.entries.lock().insert(key.clone(), entry);
        if let Some(error) = failure {
            self.end(&key).await?;
            return Err(error);
        }
        Ok(attachment)
    }

    /// Frees the sockets whose devices have failed, or whose attachments another host has ended.
    async fn stop_failed(&self, reference: &Reference) -> Result<(), ApiError> {
        let serving = self.select(reference, |entry| {
            entry.front_end.is_ok().then(|| (entry.record.clone(), entry.failure()))
        });
        if serving.is_empty() {
            return Ok(());
        }
        let recorded = recorded(&self.engine, reference).await?;
        for (record, failure) in serving {
            let displaced = || VolumeError::Displaced(reference.clone()).into();
            if let Some(cause) = failure.or_else(|| (!recorded.contains(&record)).then(displaced)) {
                self.stop_serving(&(record.reference, record.id), cause).await;
            }
        }
        Ok(())
    }

    /// The attachment that already is what is asked for. Fails if another has the socket.
    fn find_same(
        &self,
        reference: &Reference,
        endpoint: &Endpoint,
        read_only: bool,
    ) -> Result<Option<api::Attachment>, ApiError> {
        let entries = self.entries.lock();
        let Some(old) = entries.values().find(|old| old.endpoint.socket == endpoint.socket) else {
            return Ok(None);
        };
        let holder = &old.record.reference;
        let is_same = old.endpoint == *endpoint && old.record.read_only == read_only;
        match &old.front_end {
            Err(_) if holder == reference => Ok(None),
            Ok(serving) if holder == reference && is_same && serving.is_in_place() => {
                Ok(Some(old.describe()))
            }
            _ => {
                let message = format!(
                    "{holder} is attached at {}: run `coppice detach {holder}`, \
                     or choose another path",
                    old.endpoint
                );
                Err(ApiError::new(Code::InUse, message))
            }
        }
    }

    /// Ends those of this host that are chosen by their id and socket.
    pub async fn detach(
        &self,
        reference: &Reference,
        is_chosen: impl Fn(u64, &Path) -> bool,
    ) -> Result<Vec<api::Attachment>, ApiError> {
        let _turn = self.turn().await?;
        self.adopt_strays(reference).await?;
        let chosen = self.select(reference, |entry| {
            is_chosen(entry.record.id, &entry.endpoint.socket)
                .then(|| (entry.key(), entry.describe()))
        });
        for (key, _) in &chosen {
            self.end(key).await?;
        }
        Ok(chosen.into_iter().map(|(_, attachment)| attachment).collect())
    }

    /// Stops all front ends. The attachments stay in the catalog for the next start.
    pub async fn stop(&self) {
        let mut is_open = self.is_open.lock().await;
        *is_open = false;
        let entries = std::mem::take(&mut *self.entries.lock());
        let front_ends = entries.into_values().filter_map(|entry| entry.front_end.ok());
        stream::iter(front_ends).for_each_concurrent(CONCURRENCY, FrontEnd::stop).await;
    }

    /// An attach that failed when the catalog stopped answering may have been recorded all the same.
    async fn adopt_strays(&self, reference: &Reference) -> Result<(), ApiError> {
        for record in recorded(&self.engine, reference).await? {
            if record.host == self.engine.host_id() {
                let endpoint = Endpoint::parse(&record.endpoint)?;
                let entry = Entry { record, endpoint, front_end: Err(stray_error()) };
                self.entries.lock().entry(entry.key()).or_insert(entry);
            }
        }
        Ok(())
    }

    /// Leaves the attachment as a failed one.
    async fn stop_serving(&self, key: &Key, cause: ApiError) -> Option<coppice_engine::Attachment> {
        let (record, endpoint, front_end) = self.entries.lock().get_mut(key).map(|entry| {
            let front_end = std::mem::replace(&mut entry.front_end, Err(cause));
            (entry.record.clone(), entry.endpoint.clone(), front_end)
        })?;
        match front_end {
            Ok(front_end) => front_end.stop().await,
            Err(_) => endpoint.remove_stale(),
        }
        Some(record)
    }

    /// If the engine cannot let go of the attachment, it stays, as a failed one.
    async fn end(&self, key: &Key) -> Result<(), ApiError> {
        let cause = ApiError::new(Code::InUse, "it is being detached");
        let Some(record) = self.stop_serving(key, cause).await else { return Ok(()) };
        let detached = self.engine.detach(&record).await.map_err(ApiError::from);
        let mut entries = self.entries.lock();
        if let (Some(entry), Err(error)) = (entries.remove(key), &detached) {
            entries.insert(key.clone(), Entry { front_end: Err(error.clone()), ..entry });
        }
        detached
    }

    async fn turn(&self) -> Result<MutexGuard<'_, bool>, ApiError> {
        let is_open = self.is_open.lock().await;
        if *is_open { Ok(is_open) } else { Err(super::stopping_error()) }
    }

    fn select<T>(&self, reference: &Reference, pick: impl Fn(&Entry) -> Option<T>) -> Vec<T> {
        let keys = (reference.clone(), 0)..=(reference.clone(), u64::MAX);
        self.entries.lock().range(keys).filter_map(|(_, entry)| pick(entry)).collect()
    }
}

/// The catalog's attachments of one reference, on every host.
pub async fn recorded(
    engine: &Engine,
    reference: &Reference,
) -> Result<Vec<coppice_engine::Attachment>, ApiError> {
    match engine.attachments_of(&reference.volume).await {
        // Another host may have deleted it since it displaced an attachment here.
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        records => Ok(records?.into_iter().filter(|each| each.reference == *reference).collect()),
    }
}

fn stray_error() -> ApiError {
    ApiError::new(Code::Unavailable, "its attach has not finished: attach it again, or detach it")
}

async fn recover_entry(
    engine: Engine,
    record: coppice_engine::Attachment,
) -> Result<Entry, ApiError> {
    let endpoint = Endpoint::parse(&record.endpoint)?;
    let start = async {
        // First, so that no client connects to a volume that has lost its writes.
        let volume = engine.reattach(&record).await?;
        FrontEnd::start(&engine, &record.reference, endpoint.claim()?, volume)
    };
    let front_end = start.await.inspect_err(|error| {
        tracing::warn!(reference = %record.reference, %endpoint, %error, "an attachment failed");
        if endpoint.protocol == api::Protocol::File {
            // Its bare mount point would pass for an empty disk.
            endpoint.remove_stale();
        }
    });
    Ok(Entry { record, endpoint, front_end })
}
