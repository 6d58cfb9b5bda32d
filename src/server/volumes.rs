//! The routes that take and give JSON.

use axum::extract::{Path, Query, State};
use axum::{Extension, Json};
use coppice_access::Grant;
use coppice_engine::Engine;

use super::Reply;
use super::route::{self, Route, get, post};
use crate::access::Needs;
use crate::api::{self, ApiError, Code, Description, Reference, VolumeName};
use crate::host::Host;

pub fn routes() -> Vec<Route> {
    vec![
        get("/v1/volumes", Needs::Token, super::listing::list)
            .about("list", "List volumes and checkpoints"),
        post("/v1/volumes", Needs::Admin, create)
            .about("create", "Make a thin disk, a file system, or a view of a bucket"),
        get("/v1/volumes/{reference}", Needs::Read, info)
            .about("info", "Show a volume or checkpoint, with its space and mounts"),
        route::delete("/v1/volumes/{reference}", Needs::Change, delete)
            .about("delete", "Delete a volume or checkpoint; its branches live on"),
        post("/v1/volumes/{volume}/checkpoints", Needs::Change, checkpoint)
            .about("checkpoint", "Name the present state, with every write that has completed"),
        post("/v1/volumes/{reference}/branches", Needs::Change, branch)
            .about("branch", "Make a volume from a checkpoint, or from a volume as it is now"),
        post("/v1/volumes/{volume}/restore", Needs::Change, restore)
            .about("restore", "Roll back, and give the checkpoint that keeps the state left"),
        post("/v1/volumes/{volume}/resize", Needs::Change, resize)
            .about("resize", "Grow a block volume"),
        post("/v1/volumes/{reference}/attachments", Needs::Admin, attach)
            .about("attach", "Serve it on a Unix socket of the host, or as a file"),
        route::delete("/v1/volumes/{reference}/attachments", Needs::Admin, detach)
            .about("detach", "End one attachment or all, and give those that ended"),
    ]
}

async fn info(
    host: State<Host>,
    grant: Extension<Grant>,
    reference: Path<Reference>,
) -> Reply<api::Info> {
    let description = redact(host.engine().describe(&reference).await?, &grant);
    let usage = host.engine().usage(&reference).await?;
    let attachments = host.attachments(&reference).await?;
    let mounts = match description.kind {
        api::Kind::Files => host.engine().mounts(&reference).await?,
        api::Kind::Block => Vec::new(),
    };
    let zones = host.engine().zones_of(description.volume_id).await?;
    let bucket = match description.bucket_source {
        Some(_) => Some(host.engine().bucket_status(&reference).await?),
        None => None,
    };
    let limits = crate::limits::if_set(host.engine(), &reference.volume).await?;
    let volume = api::Volume { description, attachments };
    Ok(Json(api::Info { volume, usage, mounts, zones, bucket, limits }))
}

/// A branch's token must not learn what it was branched from.
pub fn redact(mut description: Description, grant: &Grant) -> Description {
    description.origin.take_if(|origin| !grant.may_know_of(origin.volume_id));
    description.bucket_source.take_if(|source| !grant.may_know_of(*source));
    description
}

/// The engine that makes a volume in these zones, or anywhere.
pub(super) async fn placing(host: &Host, zones: Option<Vec<String>>) -> Result<Engine, ApiError> {
    Ok(match zones {
        Some(zones) => host.engine().held_to(&zones).await?,
        None => host.engine().clone(),
    })
}

async fn create(host: State<Host>, Json(request): Json<api::CreateRequest>) -> Reply<Description> {
    let engine = placing(&host, request.zones).await?;
    Ok(Json(match (request.size_bytes, request.files, request.bucket) {
        (Some(size_bytes), false, None) => engine.create(&request.name, size_bytes).await?,
        (None, true, None) => engine.create_files(&request.name).await?,
        (None, _, Some(link)) => {
            let settings = crate::bucket::settings(link).map_err(coppice_engine::Error::Bucket)?;
            engine.create_on_bucket(&request.name, settings).await?
        }
        _ => {
            return Err(ApiError::new(
                Code::Invalid,
                "give one of `size_bytes`, `files` and `bucket`",
            ));
        }
    }))
}

async fn checkpoint(
    host: State<Host>,
    grant: Extension<Grant>,
    volume: Path<VolumeName>,
    request: Json<api::LabelRequest>,
) -> Reply<Description> {
    host.sandboxes().flush(&volume).await;
    Ok(Json(redact(host.engine_for(&grant).checkpoint(&volume, &request.label).await?, &grant)))
}

async fn branch(
    host: State<Host>,
    grant: Extension<Grant>,
    from: Path<Reference>,
    request: Json<api::BranchRequest>,
) -> Reply<api::Branch> {
    if from.label.is_none() {
        host.sandboxes().flush(&from.volume).await;
    }
    if grant.volume_id().is_none() {
        let description = host.engine().branch(&from, &request.name).await?;
        return Ok(Json(api::Branch { description, token: None }));
    }
    grant.require_room_for_heir()?;
    let description = host.engine_for(&grant).branch(&from, &request.name).await?;
    let id = description.volume_id;
    match host.tokens().create_for_branch(request.name.clone(), id, &grant).await {
        Ok((token, credentials)) => {
            let token = Some(crate::access::hand_over(token, credentials));
            Ok(Json(api::Branch { description: redact(description, &grant), token }))
        }
        Err(error) => {
            // Its maker could neither use it nor delete it. If this fails too, an admin can.
            _ = host.engine().confined_to(Some(id)).delete(&description.reference, false).await;
            Err(error.into())
        }
    }
}

async fn restore(
    host: State<Host>,
    grant: Extension<Grant>,
    volume: Path<VolumeName>,
    request: Json<api::LabelRequest>,
) -> Reply<Description> {
    host.let_tcp_writer_leave(&volume.head()).await?;
    Ok(Json(redact(host.engine_for(&grant).restore(&volume, &request.label).await?, &grant)))
}

async fn resize(
    host: State<Host>,
    grant: Extension<Grant>,
    volume: Path<VolumeName>,
    request: Json<api::SizeRequest>,
) -> Reply<Description> {
    Ok(Json(redact(host.engine_for(&grant).resize(&volume, request.size_bytes).await?, &grant)))
}

async fn delete(
    host: State<Host>,
    grant: Extension<Grant>,
    Path(reference): Path<Reference>,
    request: Query<api::DeleteRequest>,
) -> Reply<api::Deleted> {
    host.let_tcp_writer_leave(&reference).await?;
    let (engine, discards) =
        (host.engine_for(&grant), request.discard_pending && reference.label.is_none());
    if discards {
        engine.allow_discarding(&reference.volume, true).await?;
    }
    let deleted = engine.delete(&reference, request.with_checkpoints).await;
    if discards && deleted.is_err() {
        // This also opens it again, so that write-back goes on.
        _ = engine.allow_discarding(&reference.volume, false).await;
    }
    deleted?;
    Ok(Json(api::Deleted { deleted: reference }))
}

async fn attach(
    host: State<Host>,
    reference: Path<Reference>,
    Json(request): Json<api::AttachRequest>,
) -> Reply<api::Attachment> {
    host.attach(&reference, request).await.map(Json)
}

async fn detach(
    host: State<Host>,
    reference: Path<Reference>,
    request: Query<api::DetachRequest>,
) -> Reply<Vec<api::Attachment>> {
    host.sandboxes().guard_disk(&reference, request.socket.as_deref())?;
    host.detach(&reference, request.socket.as_deref()).await.map(Json)
}
