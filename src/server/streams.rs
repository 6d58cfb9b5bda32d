//! The routes whose bodies have no bound: import, export and diff.

use std::io;
use std::ops::Range;
use std::time::Duration;

use axum::body::{Body, BodyDataStream};
use axum::extract::{Path, Query, State};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use bytes::Bytes;
use coppice_access::Grant;
use coppice_device::{BlockDevice, Write};
use coppice_engine::{BlockVolume, Engine};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;
use tokio_util::io::StreamReader;

use super::Reply;
use super::route::{Route, get, post, put};
use crate::access::Needs;
use crate::api::frames::{self, HEADER_BYTES, PAYLOAD_BYTES_MAX};
use crate::api::{self, ApiError, Code, Description, Reference, VolumeName};
use crate::host::Host;

const STRETCHES_PER_LOOKUP: usize = 1024;
/// One alone would leave the disk idle while the next arrives.
const WRITES_IN_FLIGHT: usize = 4;
const DRAIN_TIME_MAX: Duration = Duration::from_secs(10);

pub fn routes() -> Vec<Route> {
    vec![
        put("/v1/volumes/{reference}/image", Needs::Admin, import)
            .about("import", "Make a block volume of this name from an image stream")
            .takes(frames::CONTENT_TYPE),
        post("/v1/volumes/{volume}/reuse", Needs::Admin, reuse)
            .about("reuse", "Make a volume that shares an earlier import, or else give null"),
        get("/v1/volumes/{reference}/image", Needs::Read, export)
            .about("export", "Read a block volume as it is when the request begins")
            .gives(frames::CONTENT_TYPE, "An image stream. `coppice-size-bytes` gives its size."),
    ]
}

async fn import(
    State(host): State<Host>,
    name: Path<VolumeName>,
    request: Query<api::ImportRequest>,
    body: Body,
) -> Reply<Description> {
    let mut body = body.into_data_stream();
    let imported = import_from(&host, &name, &request, &mut body).await;
    discard(body);
    imported.map(Json)
}

/// Gives null, having made nothing, unless an earlier import of the image is there to share.
async fn reuse(
    State(host): State<Host>,
    name: Path<VolumeName>,
    Json(request): Json<api::ImportRequest>,
) -> Reply<Option<Description>> {
    reuse_for(&host, &name, &request).await.map(Json)
}

async fn placing(host: &Host, request: &api::ImportRequest) -> Result<Engine, ApiError> {
    let zones = request.zones.as_ref().map(|zones| zones.split(',').map(String::from).collect());
    super::volumes::placing(host, zones).await
}

async fn reuse_for(
    host: &Host,
    name: &VolumeName,
    request: &api::ImportRequest,
) -> Result<Option<Description>, ApiError> {
    let engine = placing(host, request).await?;
    let Some(image) = &request.image_id else { return Ok(None) };
    Ok(engine.reuse_image(name, image, request.size_bytes).await?)
}

/// Hanging up on a client that is still sending would give it a broken pipe, not our reply.
pub fn discard(mut body: BodyDataStream) {
    tokio::spawn(tokio::time::timeout(DRAIN_TIME_MAX, async move {
        while let Some(Ok(_)) = body.next().await {}
    }));
}

async fn import_from(
    host: &Host,
    name: &VolumeName,
    request: &api::ImportRequest,
    body: &mut BodyDataStream,
) -> Result<Description, ApiError> {
    let engine = placing(host, request).await?;
    let staged = engine.import(name, request.size_bytes, request.image_id.clone()).await?;
    let fill = host.transfer(async {
        let frames = frames::Reader::new(StreamReader::new(body.map_err(io::Error::other)));
        let batches = stream::try_unfold(frames, |mut frames| async {
            Ok(unless_stalled(frames.next_batch()).await??.map(|batch| (batch, frames)))
        });
        let staged = &staged;
        let write = |batch: frames::Batch| async move {
            let writes =
                Vec::from_iter(batch.frames().map(|(offset, data)| Write { offset, data }));
            Ok::<_, ApiError>(staged.write(&writes).await?)
        };
        batches.try_for_each_concurrent(WRITES_IN_FLIGHT, write).await?;
        Ok(staged.clear_the_rest().await?)
    });
    match fill.await {
        // Another import of the same image may have finished meanwhile.
        Ok(()) => match reuse_for(host, name, request).await? {
            Some(shared) => Ok(shared),
            None => Ok(staged.commit().await?),
        },
        Err(error) => {
            if let Err(error) = staged.abort().await {
                tracing::warn!(%name, %error, "cannot discard a failed import before a restart");
            }
            Err(error)
        }
    }
}

async fn export(
    State(host): State<Host>,
    grant: Extension<Grant>,
    reference: Path<Reference>,
) -> Result<Response, ApiError> {
    let pinned = host.engine().pin(&reference).await?;
    pinned.kind().require(api::Kind::Block, &reference)?;
    let size_bytes = pinned.device().size_bytes();
    let (chunks, body) = Chunks::new();
    tokio::spawn(async move {
        let work = send_image(pinned.device(), &chunks);
        let sent = match grant.tenant() {
            Some(tenant) => chunks.while_heard(host.tenant_transfer(tenant, work)).await,
            None => host.transfer(work).await,
        };
        drop(pinned);
        chunks
            .finish(sent.map_or_else(|error| frames::error(&error.into()), |()| frames::end()))
            .await;
    });
    Ok(([(CONTENT_TYPE, frames::CONTENT_TYPE)], [(api::SIZE_HEADER, size_bytes)], body)
        .into_response())
}

async fn send_image(device: &BlockVolume, chunks: &Chunks) -> Result<(), ApiError> {
    let mut offset = 0;
    while offset < device.size_bytes() {
        let ranges = next_ranges(device, &mut offset).await?;
        // No read is under way while this waits for the client: a parked one holds up others.
        chunks.send(read_frames(device, ranges).await?).await?;
    }
    Ok(())
}

/// The stored ranges from `offset` on that fit in one chunk. Moves `offset` past them.
async fn next_ranges(device: &BlockVolume, offset: &mut u64) -> Result<Vec<Range<u64>>, ApiError> {
    // Asking about the whole rest of a full disk would walk its map again for every chunk.
    let near = (device.size_bytes() - *offset).min(PAYLOAD_BYTES_MAX as u64);
    let mut ranges = Vec::new();
    for stretch in device.allocation(*offset, near, STRETCHES_PER_LOOKUP).await? {
        if stretch.is_data {
            ranges.push(*offset..*offset + stretch.length);
        }
        *offset += stretch.length;
    }
    if ranges.is_empty() {
        let next = device.allocation(*offset, device.size_bytes() - *offset, 1).await?;
        *offset += next.first().filter(|next| !next.is_data).map_or(0, |hole| hole.length);
    }
    Ok(ranges)
}

async fn read_frames(device: &BlockVolume, ranges: Vec<Range<u64>>) -> Result<Bytes, ApiError> {
    let length = |range: &Range<u64>| (range.end - range.start) as usize;
    let mut chunk = vec![0; ranges.iter().map(|range| HEADER_BYTES + length(range)).sum()];
    let mut rest = chunk.as_mut_slice();
    let mut reads = Vec::new();
    for range in &ranges {
        let (header, after) = rest.split_at_mut(HEADER_BYTES);
        let (payload, after) = after.split_at_mut(length(range));
        header.copy_from_slice(&frames::data_header(range.start, payload.len()));
        reads.push(device.read(range.start, payload));
        rest = after;
    }
    futures::future::try_join_all(reads).await?;
    Ok(chunk.into())
}

/// A client that has stopped must not keep its turn to transfer, or its pin, for ever.
async fn unless_stalled<T>(step: impl Future<Output = T>) -> Result<T, ApiError> {
    const STALL_MAX: Duration = Duration::from_secs(600);
    let stalled = |_| ApiError::new(Code::Unavailable, "the client moved no data for 10 minutes");
    tokio::time::timeout(STALL_MAX, step).await.map_err(stalled)
}

fn client_left() -> ApiError {
    ApiError::new(Code::Unavailable, "the client left")
}

/// The sending end of a reply's body. It waits for the client.
pub(super) struct Chunks(mpsc::Sender<Bytes>);

impl Chunks {
    pub fn new() -> (Self, Body) {
        let (sender, mut receiver) = mpsc::channel(1);
        let chunks = stream::poll_fn(move |context| receiver.poll_recv(context));
        (Self(sender), Body::from_stream(chunks.map(io::Result::Ok)))
    }

    pub async fn send(&self, chunk: Bytes) -> Result<(), ApiError> {
        unless_stalled(self.0.send(chunk)).await?.map_err(|_| client_left())
    }

    /// Drops `work` if the client leaves, so that those who wait for a turn cannot pile up.
    pub async fn while_heard(
        &self,
        work: impl Future<Output = Result<(), ApiError>>,
    ) -> Result<(), ApiError> {
        tokio::select! {
            outcome = work => outcome,
            () = self.0.closed() => Err(client_left()),
        }
    }

    pub async fn finish(self, chunk: Bytes) {
        // A client that has left needs no last word.
        let _ = self.send(chunk).await;
    }
}
