//! A storage node. It holds replicas as files, and never a key.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use coppice_disk::{Appender, Disk, FileBuffer, FileId, Source};
use coppice_log::recovery::Inspection;
use coppice_log::{LogError, NodeId, Salt, SegmentId};
use coppice_network::{MESSAGE_BYTES_MAX, Message, Service};
use coppice_runtime::Runtime;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::{Mutex as AsyncMutex, oneshot};
use tokio::time::Instant;

use crate::protocol::{Envelope, Grant, Refusal, Request};

/// A replica that takes no append for this long is closed, as its writer may be gone.
const IDLE_MAX: Duration = Duration::from_secs(3600);
const READ_BYTES_MAX: u32 = MESSAGE_BYTES_MAX as u32 - 4096;
const CREATION_LOCKS: usize = 64;

pub struct Node {
    id: NodeId,
    disk: Arc<dyn Disk>,
    runtime: Runtime,
    open: Mutex<BTreeMap<FileId, Open>>,
    /// Make a repeated request to create a file wait for the first.
    creating: [AsyncMutex<()>; CREATION_LOCKS],
}

struct Open {
    grant: Grant,
    /// What is synced.
    length: u32,
    last_used: Instant,
    /// Held for a whole append, so that a fence waits for it.
    appender: Arc<AsyncMutex<Result<Arc<dyn Appender>, Refusal>>>,
}

type Answer = Result<Message, Refusal>;

fn reply(outcome: Result<impl Serialize, Refusal>) -> Message {
    Message { head: postcard::to_stdvec(&outcome).unwrap_or_default(), body: Vec::new() }
}

#[async_trait]
impl Service for Node {
    async fn handle(&self, message: Message) -> Message {
        self.answer(message).await.unwrap_or_else(|refusal| reply(Err::<(), _>(refusal)))
    }
}

impl Node {
    pub fn new(id: NodeId, disk: Arc<dyn Disk>, runtime: Runtime) -> Self {
        let creating = std::array::from_fn(|_| AsyncMutex::new(()));
        Self { id, disk, runtime, open: Mutex::default(), creating }
    }

    async fn answer(&self, Message { head, body }: Message) -> Answer {
        let Envelope { node, request } =
            postcard::from_bytes(&head).map_err(|_| Refusal::Malformed)?;
        if node != self.id {
            return Err(Refusal::WrongNode);
        }
        Ok(match request {
            Request::Status => reply(self.available_bytes()),
            Request::Create { file } => reply(self.create(file).await),
            Request::Append { file, grant, offset } => {
                self.append(file, grant, offset, &body).await?;
                reply(self.available_bytes())
            }
            Request::Read { file, offset, length, from_device } => {
                let source = if from_device { Source::Device } else { Source::Cache };
                let bytes = self.read(file, offset, length, source).await?;
                Message { body: vec![Bytes::from_owner(bytes)], ..reply(Ok(())) }
            }
            Request::Fence { file, segment, salt } => reply(self.fence(file, segment, salt).await),
            Request::Trim { file, length } => {
                self.close(file).await;
                reply(Ok(self.disk.truncate(file, length.into()).await?))
            }
            Request::Remove { file } => {
                self.close(file).await;
                reply(Ok(self.disk.remove(file).await?))
            }
            Request::List => reply(Ok(self.disk.list().await?)),
        })
    }

    fn available_bytes(&self) -> Result<u64, Refusal> {
        Ok(self.disk.space()?.available_bytes)
    }

    async fn create(&self, file: FileId) -> Result<Grant, Refusal> {
        let _creating = self.creating[file as usize % CREATION_LOCKS].lock().await;
        if let Some(open) = self.open.lock().get(&file) {
            return Ok(open.grant);
        }
        let appender = Arc::new(AsyncMutex::new(Ok(self.disk.create(file).await?)));
        let grant = self.runtime.random_bytes();
        let mut open = self.open.lock();
        open.retain(|_, open| {
            open.last_used.elapsed() < IDLE_MAX || Arc::strong_count(&open.appender) > 1
        });
        open.insert(file, Open { grant, length: 0, last_used: Instant::now(), appender });
        Ok(grant)
    }

    async fn append(
        &self,
        file: FileId,
        grant: Grant,
        offset: u32,
        body: &[Bytes],
    ) -> Result<(), Refusal> {
        let granted = |open: &Open| (open.grant == grant).then(|| open.appender.clone());
        let lock = self.open.lock().get(&file).and_then(granted).ok_or(Refusal::Closed)?;
        let mut slot = lock.lock().await;
        let appender = slot.clone()?;
        let length = self.open.lock().get(&file).ok_or(Refusal::Closed)?.length;
        let body_bytes = body.iter().map(Bytes::len).sum::<usize>();
        let end =
            u32::try_from(u64::from(offset) + body_bytes as u64).map_err(|_| Refusal::Malformed)?;
        // A repeated request overlaps what is there, with the same bytes.
        let mut repeated = length.checked_sub(offset).ok_or(Refusal::Closed)? as usize;
        if end <= length {
            return Ok(());
        }
        let mut buffer = FileBuffer::new(length.into(), (end - length) as usize);
        let mut filled = 0;
        for piece in body {
            let fresh = &piece[repeated.min(piece.len())..];
            repeated -= piece.len() - fresh.len();
            buffer[filled..][..fresh.len()].copy_from_slice(fresh);
            filled += fresh.len();
        }
        // Unless both succeed, the file is never written or synced again.
        *slot = Err(Refusal::Closed);
        let (sender, written) = oneshot::channel();
        appender.clone().append(buffer, Box::new(|outcome| drop(sender.send(outcome))));
        written.await.map_err(io::Error::other)??;
        appender.clone().sync().await?;
        *slot = Ok(appender);
        if let Some(open) = self.open.lock().get_mut(&file) {
            (open.length, open.last_used) = (end, Instant::now());
        }
        Ok(())
    }

    async fn read(
        &self,
        file: FileId,
        offset: u64,
        length: u32,
        source: Source,
    ) -> Result<FileBuffer, Refusal> {
        if length > READ_BYTES_MAX || offset > u32::MAX.into() {
            return Err(Refusal::Malformed);
        }
        // The file of an open replica runs on in zeroes.
        let end = self.open.lock().get(&file).map_or(u64::MAX, |open| open.length.into());
        let length = end.saturating_sub(offset).min(length.into()) as usize;
        Ok(self.disk.open(file).await?.read(offset, length, source).await?)
    }

    async fn stop_appends(&self, file: FileId, refusal: Refusal) {
        let lock = self.open.lock().get(&file).map(|open| open.appender.clone());
        if let Some(lock) = lock {
            *lock.lock().await = Err(refusal);
        }
    }

    async fn close(&self, file: FileId) {
        self.stop_appends(file, Refusal::Closed).await;
        self.open.lock().remove(&file);
    }

    async fn fence(
        &self,
        file: FileId,
        segment: SegmentId,
        salt: Salt,
    ) -> Result<Inspection, Refusal> {
        self.stop_appends(file, Refusal::Fenced).await;
        // An append whose sync failed may have reached the device, and the inspection would show it.
        if let Some(open) = self.open.lock().get_mut(&file) {
            open.length = u32::MAX;
        }
        self.disk.settle(file).await?;
        let inspected = Inspection::take(self.disk.open(file).await?, segment, salt).await;
        inspected.map_err(|error: LogError| Refusal::Disk(error.to_string()))
    }
}
