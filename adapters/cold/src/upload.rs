//! The writing of one object, by a task that outlives its appender in order to clean up.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use coppice_disk::{AppendDone, Appender, FileBuffer};
use object_store::{MultipartUpload, ObjectStoreExt, PutPayload};
use tokio::sync::{mpsc, oneshot};

use crate::disk::Object;
use crate::error::to_io;

/// All that an upload holds in memory. Some stores want every part but the last to be equal.
const PART_BYTES: usize = 8 << 20;

enum Step {
    Append(FileBuffer, AppendDone),
    Sync(oneshot::Sender<io::Result<()>>),
}

/// The writer awaits each step before the next, which bounds the queue.
struct Steps(mpsc::UnboundedSender<Step>);

struct Upload {
    object: Object,
    length: u64,
    unsent: Vec<Bytes>,
    unsent_bytes: usize,
    multipart: Option<Box<dyn MultipartUpload>>,
    /// Set before the request that makes the object, which may take effect though it fails.
    may_exist: bool,
}

pub(crate) fn start(object: Object) -> Arc<dyn Appender> {
    let (runtime, (sender, steps)) = (object.runtime.clone(), mpsc::unbounded_channel());
    let unsent = Vec::new();
    let upload =
        Upload { object, length: 0, unsent, unsent_bytes: 0, multipart: None, may_exist: false };
    runtime.spawn(upload.run(steps));
    Arc::new(Steps(sender))
}

fn ended() -> io::Error {
    io::Error::other("the upload to the cold store has already ended")
}

#[async_trait]
impl Appender for Steps {
    fn append(self: Arc<Self>, buffer: FileBuffer, done: AppendDone) {
        if let Err(mpsc::error::SendError(step)) = self.0.send(Step::Append(buffer, done)) {
            step.refuse();
        }
    }

    async fn sync(self: Arc<Self>) -> io::Result<()> {
        let (caller, outcome) = oneshot::channel();
        self.0.send(Step::Sync(caller)).map_err(|_| ended())?;
        outcome.await.map_err(|_| ended())?
    }
}

impl Step {
    fn refuse(self) {
        if let Self::Append(_, done) = self {
            done(Err(ended()));
        }
    }
}

impl Upload {
    async fn run(mut self, mut steps: mpsc::UnboundedReceiver<Step>) {
        let kept = loop {
            match steps.recv().await {
                Some(Step::Append(buffer, done)) => {
                    let outcome = self.append(buffer).await;
                    let failed = outcome.is_err();
                    done(outcome);
                    if failed {
                        break false;
                    }
                }
                Some(Step::Sync(caller)) => {
                    let outcome = self.finish().await;
                    let durable = outcome.is_ok();
                    break caller.send(outcome).is_ok() && durable;
                }
                None => break false,
            }
        };
        steps.close();
        while let Some(step) = steps.recv().await {
            step.refuse();
        }
        if !kept && let Err(error) = self.discard().await {
            tracing::warn!(%error, path = %self.object.path, "cannot discard an unfinished upload");
        }
    }

    async fn append(&mut self, buffer: FileBuffer) -> io::Result<()> {
        if buffer.offset() != self.length {
            let text = "an append must begin where the previous one ended";
            return Err(io::Error::new(ErrorKind::InvalidInput, text));
        }
        self.length += buffer.len() as u64;
        let mut rest = Bytes::from_owner(Owned(buffer));
        while !rest.is_empty() {
            if self.unsent_bytes == PART_BYTES {
                self.send_part().await.map_err(to_io)?;
            }
            let piece = rest.split_to(rest.len().min(PART_BYTES - self.unsent_bytes));
            self.unsent_bytes += piece.len();
            self.unsent.push(piece);
        }
        Ok(())
    }

    fn take_unsent(&mut self) -> PutPayload {
        self.unsent_bytes = 0;
        self.unsent.drain(..).collect()
    }

    async fn send_part(&mut self) -> object_store::Result<&mut Box<dyn MultipartUpload>> {
        let part = self.take_unsent();
        let multipart = match self.multipart.take() {
            Some(multipart) => multipart,
            None => self.object.objects.put_multipart(&self.object.path).await?,
        };
        let multipart = self.multipart.insert(multipart);
        multipart.put_part(part).await?;
        Ok(multipart)
    }

    async fn finish(&mut self) -> io::Result<()> {
        self.may_exist = true;
        if self.multipart.is_some() {
            self.send_part().await.map_err(to_io)?.complete().await.map_err(to_io)?;
            self.multipart = None;
        } else {
            let whole = self.take_unsent();
            self.object.objects.put(&self.object.path, whole).await.map_err(to_io)?;
        }
        Ok(())
    }

    async fn discard(&mut self) -> io::Result<()> {
        self.unsent.clear();
        let aborted = match &mut self.multipart {
            Some(multipart) => multipart.abort().await.map_err(to_io),
            None => Ok(()),
        };
        if self.may_exist {
            self.object.remove().await?;
        }
        aborted
    }
}

/// Lets a buffer be sent without a copy.
struct Owned(FileBuffer);

impl AsRef<[u8]> for Owned {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
