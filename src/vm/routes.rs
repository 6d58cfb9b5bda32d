use std::time::Duration;

use axum::Json;
use axum::extract::{Path, Query, Request, State};
use axum::response::{IntoResponse, Response};
use coppice_vm::Settings;
use hyper::StatusCode;
use hyper::header::{CONNECTION, UPGRADE};
use hyper_util::rt::TokioIo;

use super::api::{
    EXEC_PROTOCOL, ForkRequest, Paused, STOP_TIMEOUT_SECONDS, Sandbox, StopRequest, Stopped,
};
use super::{life, listing, pause};
use crate::access::Needs;
use crate::api::{ApiError, Code, Reference, VolumeName};
use crate::host::Host;
use crate::server::route::{Route, delete, get, post};

pub fn routes() -> Vec<Route> {
    vec![
        get("/v1/sandboxes", Needs::Admin, listing::list)
            .about("list_sandboxes", "List the sandboxes that run on this host"),
        post("/v1/sandboxes/{volume}", Needs::Admin, start)
            .about("start_sandbox", "Boot a guest from the volume"),
        delete("/v1/sandboxes/{volume}", Needs::Admin, stop)
            .about("stop_sandbox", "End a running or paused guest"),
        post("/v1/sandboxes/{volume}/exec", Needs::Admin, exec)
            .about("exec", "Run a command in the guest")
            .upgrades_to(EXEC_PROTOCOL),
        post("/v1/sandboxes/{volume}/pause", Needs::Admin, pause)
            .about("pause_sandbox", "Store the guest's memory in its volume, and end its process"),
        post("/v1/sandboxes/{volume}/resume", Needs::Admin, resume)
            .about("resume_sandbox", "Bring a paused guest back"),
        post("/v1/sandboxes/{reference}/forks", Needs::Admin, fork)
            .about("fork_sandbox", "Make running copies of a guest, with its disk and memory"),
    ]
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
    grant: axum::Extension<coppice_access::Grant>,
    volume: Path<VolumeName>,
    request: Request,
) -> Result<Response, ApiError> {
    if request.headers().get(UPGRADE).is_none_or(|protocol| protocol != EXEC_PROTOCOL) {
        let message = format!("this route needs the header `Upgrade: {EXEC_PROTOCOL}`");
        return Err(ApiError::new(Code::Invalid, message));
    }
    let session = host.until_stopped(host.sandboxes().get(&volume)?.sandbox.session()).await?;
    tokio::spawn(host.stopping().clone().run_until_cancelled_owned(async move {
        if let Ok(client) = hyper::upgrade::on(request).await {
            tokio::select! {
                () = session.relay(TokioIo::new(client)) => {}
                () = host.tokens().ended(&grant) => {}
            }
        }
    }));
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, EXEC_PROTOCOL)])
        .into_response())
}
