//! What changed between two states, a line for each range or path.

use std::ops::Range;

use axum::Extension;
use axum::extract::{Path, State};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use coppice_access::Grant;
use coppice_engine::Pinned;
use coppice_posix::{PathChange, PathChanges};

use super::route::{Route, get};
use super::streams::Chunks;
use crate::access::Needs;
use crate::api::{self, ApiError, DiffLine, Kind, Reference};
use crate::host::Host;

const CHUNK_BYTES: usize = 32 << 10;
const LINES: &str = "application/x-ndjson";

pub fn routes() -> Vec<Route> {
    let route = get("/v1/volumes/{reference}/diff/{other}", Needs::Read, diff)
        .about("diff", "List the byte ranges or paths that changed between two states");
    let reply = "A `DiffLine` to a line, in order. `coppice-kind` says `block` or `files`.";
    vec![route.gives(LINES, reply)]
}

async fn diff(
    State(host): State<Host>,
    grant: Extension<Grant>,
    Path((from, to)): Path<(Reference, Reference)>,
) -> Result<Response, ApiError> {
    let pins = [host.engine().pin(&from).await?, host.engine().pin(&to).await?];
    pins[1].kind().require(pins[0].kind(), &to)?;
    let kind = if pins[0].kind() == Kind::Files { "files" } else { "block" };
    let (chunks, body) = Chunks::new();
    tokio::spawn(async move {
        let work = send_changes(pins, &chunks);
        let sent = match grant.tenant() {
            Some(tenant) => chunks.while_heard(host.tenant_transfer(tenant, work)).await,
            None => host.until_stopped(work).await,
        };
        if let Err(error) = sent {
            chunks
                .finish(json_line(&DiffLine::Failed(api::ErrorBody { error: error.into() })).into())
                .await;
        }
    });
    Ok(([(CONTENT_TYPE, LINES)], [(api::KIND_HEADER, kind)], body).into_response())
}

async fn send_changes([from, to]: [Pinned; 2], chunks: &Chunks) -> Result<(), ApiError> {
    let mut lines = Vec::new();
    if from.kind() == Kind::Files {
        let mut changes = PathChanges::new(from, to).await?;
        while let Some(change) = changes.next().await? {
            add(&mut lines, DiffLine::Path(describe(change)), chunks).await?;
        }
    } else {
        let mut changes = from.changes_to(&to);
        while let Some(Range { start, end }) = changes.next().await? {
            let range = api::ChangedRange { offset: start, length: end - start };
            add(&mut lines, DiffLine::Changed(range), chunks).await?;
        }
    }
    chunks.send(lines.into()).await
}

async fn add(lines: &mut Vec<u8>, line: DiffLine, chunks: &Chunks) -> Result<(), ApiError> {
    lines.extend(json_line(&line));
    if lines.len() >= CHUNK_BYTES {
        chunks.send(std::mem::take(lines).into()).await?;
    }
    Ok(())
}

fn describe(change: PathChange) -> api::ChangedPath {
    let (change, path, from) = match change {
        PathChange::Added(path) => (api::PathChange::Added, path, None),
        PathChange::Removed(path) => (api::PathChange::Removed, path, None),
        PathChange::Modified(path) => (api::PathChange::Modified, path, None),
        PathChange::Renamed { from, to } => (api::PathChange::Renamed, to, Some(from)),
    };
    let text = |path: &[u8]| String::from_utf8_lossy(path).into_owned();
    let exact = |path: &[u8]| str::from_utf8(path).is_err().then(|| hex::encode(path));
    let (from, from_hex) = (from.as_deref().map(text), from.as_deref().and_then(exact));
    api::ChangedPath { change, path: text(&path), from, path_hex: exact(&path), from_hex }
}

fn json_line(line: &DiffLine) -> Vec<u8> {
    let mut json = serde_json::to_vec(line).unwrap_or_default();
    json.push(b'\n');
    json
}
