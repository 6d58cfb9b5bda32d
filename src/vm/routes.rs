use std::time::Duration;

use axum::extract::{Path, Query, Request, State};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router};
use coppice_vm::Settings;
use hyper::StatusCode;
use hyper::header::{CONNECTION, UPGRADE};
use hyper_util::rt::TokioIo;

use super::api::{EXEC_PROTOCOL, STOP_TIMEOUT_SECONDS, Sandbox, StopRequest, Stopped};
use super::sandboxes;
use crate::api::{ApiError, Code, VolumeName};
use crate::host::Host;

pub fn routes() -> Router<Host> {
    Router::new()
        .route("/v1/sandboxes", get(list))
        .route("/v1/sandboxes/{volume}", post(start).delete(stop))
        .route("/v1/sandboxes/{volume}/exec", post(exec))
}

async fn list(host: State<Host>) -> Json<Vec<Sandbox>> {
    Json(host.sandboxes().list())
}

async fn start(
    host: State<Host>,
    volume: Path<VolumeName>,
    settings: Json<Settings>,
) -> Result<Json<Sandbox>, ApiError> {
    sandboxes::start(&host, &volume, &settings).await.map(Json)
}

async fn stop(
    host: State<Host>,
    Path(volume): Path<VolumeName>,
    request: Query<StopRequest>,
) -> Result<Json<Stopped>, ApiError> {
    let seconds = request.timeout_seconds.unwrap_or(STOP_TIMEOUT_SECONDS);
    let stop = sandboxes::stop(&host, &volume, Duration::from_secs(seconds.into()));
    Ok(Json(Stopped { clean: host.until_stopped(stop).await?, volume }))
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
    let session = host.until_stopped(host.sandboxes().get(&volume)?.session()).await?;
    tokio::spawn(host.stopping().clone().run_until_cancelled_owned(async move {
        if let Ok(client) = hyper::upgrade::on(request).await {
            session.relay(TokioIo::new(client)).await;
        }
    }));
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, EXEC_PROTOCOL)]))
}
