//! Bodies on their way out, in bounded memory.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;
use coppice_objects::Handle;
use coppice_objects::request::{Read, Release};
use coppice_runtime::Reservation;
use futures::stream;
use http_body_util::StreamBody;
use hyper::body::Frame;
use s3s::{Body, S3Error};
use tokio::task::JoinHandle;

use crate::Result;
use crate::call::Bucket;

/// A transfer at the bucket's owner, which is told when it is no longer needed.
pub struct Lease {
    bucket: Option<Bucket>,
    pub handle: Handle,
}

impl Lease {
    pub fn new(bucket: &Bucket, handle: Handle) -> Self {
        Self { bucket: Some(bucket.clone()), handle }
    }

    /// The owner has ended it.
    pub fn forget(mut self) {
        self.bucket = None;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(bucket) = self.bucket.take() {
            let (runtime, handle) = (bucket.context.engine.runtime().clone(), self.handle);
            // An owner that does not hear of it ends the transfer by itself.
            runtime.spawn(async move { bucket.ask(Release { handle }).await });
        }
    }
}

pub struct Download {
    bucket: Bucket,
    ready: VecDeque<Bytes>,
    unread: Range<u64>,
    lease: Option<Lease>,
    /// The next chunk is read while this one is sent.
    reading: Option<JoinHandle<Result<Vec<Bytes>>>>,
    memory: Option<Reservation>,
}

impl Download {
    /// `first` came with the reply to `Get`, and `rest` is its handle.
    pub fn new(
        bucket: &Bucket,
        bytes: Range<u64>,
        first: Vec<Bytes>,
        rest: Option<Handle>,
    ) -> Self {
        let lease = rest.map(|handle| Lease::new(bucket, handle));
        let mut download = Self {
            bucket: bucket.clone(),
            ready: VecDeque::new(),
            unread: bytes,
            lease,
            reading: None,
            memory: None,
        };
        download.accept(first);
        download
    }

    fn accept(&mut self, pieces: Vec<Bytes>) {
        self.unread.start += pieces.iter().map(|piece| piece.len() as u64).sum::<u64>();
        self.ready = pieces.into();
    }

    fn read_ahead(&mut self) {
        if let Some(lease) =
            self.lease.as_ref().filter(|_| self.reading.is_none() && !self.unread.is_empty())
        {
            let (bucket, read) =
                (self.bucket.clone(), Read { handle: lease.handle, offset: self.unread.start });
            let reading = async move { Ok(bucket.send(read, Bytes::new()).await?.1) };
            self.reading = Some(self.bucket.context.engine.runtime().spawn(reading));
        }
    }

    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        self.read_ahead();
        if self.ready.is_empty()
            && let Some(reading) = self.reading.take()
        {
            self.accept(reading.await.map_err(S3Error::internal_error)??);
            self.bucket.confirm().await?;
            self.read_ahead();
        }
        Ok(self.ready.pop_front())
    }

    /// A failure on the way cuts the connection, so that no client takes a part for the whole.
    pub async fn into_body(mut self) -> Result<Body> {
        if self.lease.is_none() && self.ready.len() <= 1 {
            return Ok(self.ready.pop_front().map_or_else(Body::empty, Body::from));
        }
        if self.lease.is_some() {
            let buffers = &self.bucket.context.download_buffers;
            self.memory = self.bucket.reserve(buffers, u64::MAX).await?;
        }
        let frames = stream::try_unfold(self, async |mut download| {
            Ok::<_, S3Error>(download.next().await?.map(|piece| (Frame::data(piece), download)))
        });
        Ok(Body::http_body_unsync(StreamBody::new(frames)))
    }
}
