use std::time::Duration;

use axum::extract::{Path, Query, Request, State};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router};
use coppice_vm::Settings;
use hyper::StatusCode;
use hyper::header::{CONNECTION, UPGRADE};
use hyper_util::rt::TokioIo;

use super::api::{
    EXEC_PROTOCOL, ForkRequest, ListRequest, Paused, STOP_TIMEOUT_SECONDS, Sandbox, StopRequest,
    Stopped,
};
use super::{life, pause, paused};
use crate::api::{ApiError, Code, Reference, VolumeName};
use crate::host::Host;

pub fn routes() -> Router<Host> {
    Router::new()
        .route("/v1/sandboxes", get(list))
        .route("/v1/sandboxes/{volume}", post(start).delete(stop))
        .route("/v1/sandboxes/{volume}/exec", post(exec))
        .route("/v1/sandboxes/{volume}/pause", post(pause))
        .route("/v1/sandboxes/{volume}/resume", post(resume))
        .route("/v1/sandboxes/{volume}/forks", post(fork))
}

async fn list(
    host: State<Host>,
    request: Query<ListRequest>,
) -> Result<Json<Vec<Sandbox>>, ApiError> {
    let mut sandboxes = host.sandboxes().list();
    if request.all {
        sandboxes.extend(host.until_stopped(paused::list(&host)).await?);
    }
    Ok(Json(sandboxes))
}

async fn start(
    host: State<Host>,
    volume: Path<VolumeName>,
    settings: Json<Settings>,
) -> Result<Json<Sandbox>, ApiError> {
    life::start(&host, &volume, &settings).await.map(Json)
}

async fn stop(
    host: State<Host>,
    Path(volume): Path<VolumeName>,
    request: Query<StopRequest>,
) -> Result<Json<Stopped>, ApiError> {
    let seconds = request.timeout_seconds.unwrap_or(STOP_TIMEOUT_SECONDS);
    let clean = life::stop(&host, &volume, Duration::from_secs(seconds.into())).await?;
    Ok(Json(Stopped { volume, clean }))
}

async fn pause(
    host: State<Host>,
    Path(volume): Path<VolumeName>,
) -> Result<Json<Paused>, ApiError> {
    Ok(Json(Paused { stored_bytes: pause::pause(&host, &volume).await?, volume }))
}

async fn resume(host: State<Host>, volume: Path<VolumeName>) -> Result<Json<Sandbox>, ApiError> {
    pause::resume(&host, &volume).await.map(Json)
}

async fn fork(
    host: State<Host>,
    source: Path<Reference>,
    request: Json<ForkRequest>,
) -> Result<Json<Vec<Sandbox>>, ApiError> {
    pause::fork(&host, &source, &request.names).await.map(Json)
}

async fn exec(
    host: State<Host>,
    volume: Path<VolumeName>,
    request: Request,
) -> Result<impl IntoResponse, ApiError> {
    if request.headers().get(UPGRADE).is_none_or(|protocol| protocol != EXEC_PROTOCOL) {
        let message = format!("this route needs the header `Upgrade: {EXEC_PROTOCOL}`");
        return Err(ApiError::new(Code::Invalid, message));
    }
    let session = host.until_stopped(host.sandboxes().get(&volume)?.sandbox.session()).await?;
    tokio::spawn(host.stopping().clone().run_until_cancelled_owned(async move {
        if let Ok(client) = hyper::upgrade::on(request).await {
            session.relay(TokioIo::new(client)).await;
        }
    }));
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, EXEC_PROTOCOL)]))
}
