//! Keeps a front end running for each attachment in the catalog, or knows why it cannot.

use std::collections::BTreeMap;
use std::path::Path;

use coppice_engine::Engine;
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::MutexGuard;

use super::endpoint::{Endpoint, FrontEnd, resolve_socket};
use crate::api::{self, ApiError, AttachmentState, Code, Reference};
use crate::socket::{self, Bound};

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

struct Entry {
    record: coppice_engine::Attachment,
    endpoint: Endpoint,
    front_end: Result<FrontEnd, ApiError>,
}

impl Entry {
    fn key(&self) -> Key {
        (self.record.reference.clone(), self.record.id)
    }

    fn describe(&self) -> api::Attachment {
        api::Attachment {
            reference: self.record.reference.clone(),
            protocol: self.endpoint.protocol,
            socket: self.endpoint.socket.clone(),
            read_only: self.record.read_only,
            state: match &self.front_end {
                Ok(_) => AttachmentState::Serving,
                Err(error) => AttachmentState::Failed { cause: error.to_string() },
            },
        }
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
        Ok(Self { engine, is_open: true.into(), entries: entries.into() })
    }

    pub fn of(&self, reference: &Reference) -> Vec<api::Attachment> {
        self.select(reference, |entry| Some(entry.describe()))
    }

    pub async fn attach(
        &self,
        reference: &Reference,
        request: api::AttachRequest,
    ) -> Result<api::Attachment, ApiError> {
        let _turn = self.turn().await?;
        let endpoint =
            Endpoint { protocol: request.protocol, socket: resolve_socket(&request.socket)? };
        let read_only = request.read_only || reference.label.is_some();
        if let Some(existing) = self.find_same(reference, &endpoint, read_only)? {
            return Ok(existing);
        }
        // First, so that a bad path changes nothing.
        let listener = Bound::new(&endpoint.socket)?;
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
        let front_end =
            FrontEnd::start(&self.engine, reference, endpoint.protocol, listener, volume);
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
            Ok(serving) if holder == reference && is_same && serving.socket.is_in_place() => {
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

    pub async fn detach(
        &self,
        reference: &Reference,
        socket: Option<&Path>,
    ) -> Result<Vec<api::Attachment>, ApiError> {
        let _turn = self.turn().await?;
        // The directory of a failed attachment may be gone.
        let socket = socket.map(|path| resolve_socket(path).unwrap_or_else(|_| path.to_owned()));
        let chosen = self.select(reference, |entry| {
            let is_chosen = socket.as_ref().is_none_or(|path| *path == entry.endpoint.socket);
            is_chosen.then(|| (entry.key(), entry.describe()))
        });
        if chosen.is_empty() {
            self.engine.describe(reference).await?;
            let place = socket.map(|path| format!(" at {}", path.display())).unwrap_or_default();
            let message = format!("{reference} is not attached{place}: see `coppice list`");
            return Err(ApiError::new(Code::NotFound, message));
        }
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

    /// If the engine cannot let go of the attachment, it stays, as a failed one.
    async fn end(&self, key: &Key) -> Result<(), ApiError> {
        let taken = self.entries.lock().get_mut(key).map(|entry| {
            let placeholder = Err(ApiError::new(Code::InUse, "it is being detached"));
            let front_end = std::mem::replace(&mut entry.front_end, placeholder);
            (entry.record.clone(), entry.endpoint.socket.clone(), front_end)
        });
        let Some((record, socket, front_end)) = taken else { return Ok(()) };
        match front_end {
            Ok(front_end) => front_end.stop().await,
            // Whatever else is at that path by now is not ours to remove.
            Err(_) => drop(socket::remove_stale(&socket)),
        }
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

async fn recover_entry(
    engine: Engine,
    record: coppice_engine::Attachment,
) -> Result<Entry, ApiError> {
    let endpoint = Endpoint::parse(&record.endpoint)?;
    let start = async {
        // First, so that no client connects to a volume that has lost its writes.
        let volume = engine.reattach(&record).await?;
        let listener = Bound::new(&endpoint.socket)?;
        FrontEnd::start(&engine, &record.reference, endpoint.protocol, listener, volume)
    };
    let front_end = start.await.inspect_err(|error| {
        tracing::warn!(reference = %record.reference, %endpoint, %error, "an attachment failed");
    });
    Ok(Entry { record, endpoint, front_end })
}
