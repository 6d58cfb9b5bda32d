//! The routes that concern the whole installation.

use axum::Json;
use axum::extract::State;

use super::Reply;
use super::route::{Route, get, post};
use crate::access::Needs;
use crate::api::{self, ApiError, Code};
use crate::host::Host;

pub fn routes() -> Vec<Route> {
    vec![
        post("/v1/gc", Needs::Admin, gc).about("gc", "Give unused space back, and wait for that"),
        post("/v1/fsck", Needs::Admin, fsck).about("fsck", "Verify every checksum and refcount"),
        get("/v1/status", Needs::Admin, status).about("status", "Show hosts, nodes and space"),
        post("/v1/drain", Needs::Admin, drain)
            .about("drain", "Start or stop moving every replica off a storage node"),
        get("/v1/openapi.json", Needs::Token, openapi).about("openapi", "Get this document"),
    ]
}

async fn openapi() -> Reply<serde_json::Value> {
    let document = serde_json::to_value(super::document());
    document.map(Json).map_err(|error| ApiError::new(Code::Internal, error))
}
async fn gc(host: State<Host>) -> Reply<api::GcReport> {
    host.until_stopped(host.engine().gc()).await.map(Json)
}

async fn fsck(host: State<Host>) -> Reply<api::FsckReport> {
    host.until_stopped(host.engine().fsck()).await.map(Json)
}

async fn status(host: State<Host>) -> Reply<api::Status> {
    Ok(Json(host.engine().status().await?))
}

async fn drain(host: State<Host>, request: Json<api::Draining>) -> Reply<api::Draining> {
    host.engine().set_draining(request.node.trim(), request.is_draining).await?;
    Ok(request)
}
