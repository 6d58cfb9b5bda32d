//! Bodies on their way in, in bounded memory.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use coppice_objects::request::{Content, Stage, Write};
use coppice_objects::{Algorithm, Ask, CHUNK_BYTES_MAX};
use coppice_runtime::Reservation;
use futures::StreamExt;
use s3s::{Body, S3Error, StdError};
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};

use crate::Result;
use crate::call::{Bucket, CONFIRMATION_INTERVAL, Call};
use crate::checksum::{self, Claims, Digests, Hasher};
use crate::download::Lease;
use crate::error::{fault, not_implemented, of_access};
use crate::text::{self, Headers};

/// Of one request.
pub const BODY_BYTES_MAX: u64 = 5 << 30;
/// Enough for a thousand of the longest keys, or for ten thousand parts.
const XML_BYTES_MAX: usize = 4 << 20;
const SILENCE_MAX: Duration = Duration::from_secs(60);
/// A client that trickles must not keep its buffers from others.
pub const CHUNK_TIME_MAX: Duration = Duration::from_secs(120);

pub fn too_large() -> S3Error {
    fault(400, "EntityTooLarge", "one request may upload 5 GiB: upload in parts")
}

pub fn too_slow() -> S3Error {
    fault(400, "RequestTimeout", "the body arrives too slowly, or has stopped")
}

fn incomplete() -> S3Error {
    fault(400, "IncompleteBody", "the body is not as long as the request says")
}

/// s3s keeps the types of these errors to itself.
fn of_body(error: StdError) -> S3Error {
    let cause = format!("{error:?}");
    if cause.contains("Sha256Mismatch") {
        fault(400, "XAmzContentSHA256Mismatch", "the body does not match x-amz-content-sha256")
    } else if cause.contains("SignatureMismatch") {
        fault(403, "SignatureDoesNotMatch", "the signature of a chunk is wrong")
    } else if cause.contains("InvalidData") {
        fault(400, "InvalidChunkSizeError", error.to_string())
    } else {
        incomplete()
    }
}

pub async fn next_piece(body: &mut Body) -> Result<Option<Bytes>> {
    let silent = |_| too_slow();
    timeout(SILENCE_MAX, body.next()).await.map_err(silent)?.transpose().map_err(of_body)
}

/// A body of XML. Unless `has_own_checksum`, a checksum header is about something else.
pub async fn whole_body(call: &mut Call, has_own_checksum: bool) -> Result<Vec<u8>> {
    let claims =
        if has_own_checksum { Claims::of(&call.headers) } else { Claims::of_md5(&call.headers) }?;
    let (mut bytes, start) = (Vec::new(), Instant::now());
    while let Some(piece) = next_piece(&mut call.body).await? {
        if bytes.len() + piece.len() > XML_BYTES_MAX {
            return Err(fault(400, "MaxMessageLengthExceeded", "a request's XML may take 4 MiB"));
        }
        if start.elapsed() > CHUNK_TIME_MAX {
            return Err(too_slow());
        }
        bytes.extend_from_slice(&piece);
    }
    if start.elapsed() >= CONFIRMATION_INTERVAL {
        call.context.tokens.confirm(&call.grant).await.map_err(of_access)?;
    }
    let mut hasher = Hasher::new(claims.algorithm.unwrap_or(checksum::DEFAULT));
    hasher.update(&bytes);
    claims.verify(&hasher.finish(), call.trailers.as_ref().and_then(|it| it.take()))?;
    Ok(bytes)
}

/// Takes in a body, which nobody sees until a request gives it a place.
pub struct Sink {
    bucket: Bucket,
    key: String,
    hasher: Hasher,
    pub length: u64,
    buffer: BytesMut,
    buffer_started: Instant,
    stage: Option<Lease>,
    /// The next chunk is received and hashed while this one is written.
    writing: Option<JoinHandle<Result<()>>>,
    _memory: Option<Reservation>,
}

pub struct Received {
    pub digests: Digests,
    pub size: u64,
    pub content: Content,
    bytes: Bytes,
    stage: Option<Lease>,
    _memory: Option<Reservation>,
}

impl Sink {
    /// `length` need only be roughly right.
    pub async fn new(
        bucket: &Bucket,
        key: String,
        algorithm: Algorithm,
        length: u64,
    ) -> Result<Self> {
        Ok(Self {
            _memory: bucket.reserve(&bucket.context.upload_buffers, length).await?,
            bucket: bucket.clone(),
            key,
            hasher: Hasher::new(algorithm),
            length: 0,
            buffer: BytesMut::with_capacity(length.min(CHUNK_BYTES_MAX as u64) as usize),
            buffer_started: Instant::now(),
            stage: None,
            writing: None,
        })
    }

    pub async fn push(&mut self, mut bytes: &[u8]) -> Result<()> {
        if self.buffer_started.elapsed() > CHUNK_TIME_MAX {
            return Err(too_slow());
        }
        while !bytes.is_empty() {
            if self.buffer.len() == CHUNK_BYTES_MAX {
                self.flush().await?;
                self.buffer.reserve(CHUNK_BYTES_MAX);
                self.buffer_started = Instant::now();
            }
            let (taken, rest) =
                bytes.split_at(bytes.len().min(CHUNK_BYTES_MAX - self.buffer.len()));
            self.hasher.update(taken);
            self.buffer.extend_from_slice(taken);
            (self.length, bytes) = (self.length + taken.len() as u64, rest);
        }
        Ok(())
    }

    async fn wait(&mut self) -> Result<()> {
        let Some(writing) = self.writing.take() else { return Ok(()) };
        writing.await.map_err(S3Error::internal_error)?
    }

    async fn flush(&mut self) -> Result<()> {
        self.wait().await?;
        self.bucket.confirm().await?;
        let handle = match &self.stage {
            Some(stage) => stage.handle,
            None => {
                let handle = self.bucket.ask(Stage { key: self.key.clone() }).await?;
                self.stage.insert(Lease::new(&self.bucket, handle)).handle
            }
        };
        let (bucket, bytes) = (self.bucket.clone(), std::mem::take(&mut self.buffer).freeze());
        let write = Write { handle, offset: self.length - bytes.len() as u64 };
        let runtime = self.bucket.context.engine.runtime();
        self.writing =
            Some(runtime.spawn(async move { bucket.send(write, bytes).await.map(drop) }));
        Ok(())
    }

    pub async fn finish(mut self) -> Result<Received> {
        if self.stage.is_some() {
            self.flush().await?;
            self.wait().await?;
        }
        self.bucket.confirm().await?;
        let Self { hasher, length: size, buffer, stage, _memory, .. } = self;
        let content =
            stage.as_ref().map_or(Content::Attached, |stage| Content::Staged(stage.handle));
        Ok(Received {
            digests: hasher.finish(),
            size,
            content,
            bytes: buffer.freeze(),
            stage,
            _memory,
        })
    }
}

impl Received {
    /// Bytes that the volume has already.
    pub fn shared(content: Content, digests: Digests, size: u64) -> Self {
        Self { digests, size, content, bytes: Bytes::new(), stage: None, _memory: None }
    }

    /// Sends the request that gives the body its place.
    pub async fn place<A: Ask>(&mut self, bucket: &Bucket, ask: A) -> Result<A::Reply> {
        let (reply, _) = bucket.send(ask, std::mem::take(&mut self.bytes)).await?;
        self.stage.take().into_iter().for_each(Lease::forget);
        Ok(reply)
    }
}

/// The body of PutObject or UploadPart, checked against all that the request says of it.
pub async fn receive(
    call: &mut Call,
    bucket: &Bucket,
    claims: Claims,
    algorithm: Algorithm,
) -> Result<Received> {
    let is_chunked = call.trailers.is_some();
    let name = if is_chunked { "x-amz-decoded-content-length" } else { "content-length" };
    let missing =
        || fault(411, "MissingContentLength", "You must provide the Content-Length HTTP header.");
    let length: u64 = text::parse_number(name, call.headers.text(name))?.ok_or_else(missing)?;
    if length > BODY_BYTES_MAX {
        return Err(too_large());
    }
    if !is_chunked
        && call.headers.text("x-amz-content-sha256").is_some_and(|it| it.starts_with("STREAMING-"))
    {
        return Err(not_implemented("chunked bodies with this kind of signature"));
    }
    let mut sink = Sink::new(bucket, call.key(), algorithm, length).await?;
    while let Some(piece) = next_piece(&mut call.body).await? {
        if sink.length + piece.len() as u64 > length {
            return Err(incomplete());
        }
        sink.push(&piece).await?;
    }
    if sink.length < length {
        return Err(incomplete());
    }
    let received = sink.finish().await?;
    claims.verify(&received.digests, call.trailers.as_ref().and_then(|it| it.take()))?;
    Ok(received)
}
