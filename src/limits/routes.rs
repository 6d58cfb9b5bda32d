use axum::extract::{Path, State};
use axum::{Extension, Json};
use coppice_access::Grant;
use coppice_engine::Engine;
use coppice_engine::quota::{
    BRANCHES_DEFAULT, CHECKPOINTS_DEFAULT, CONNECTIONS_DEFAULT, Quota, Standing,
};

use crate::access::Needs;
use crate::api::{ApiError, Limits, LimitsRequest, LimitsUsed, VolumeName};
use crate::host::Host;
use crate::server::Reply;
use crate::server::route::{Route, get, post};

pub fn routes() -> Vec<Route> {
    vec![
        get("/v1/volumes/{volume}/limits", Needs::Read, show)
            .about("limits", "Show the limits of a volume's family, and what counts against them"),
        post("/v1/volumes/{volume}/limits", Needs::Admin, set)
            .about("set_limits", "Change some limits of a volume's family, and give all"),
    ]
}

async fn describe(engine: &Engine, volume: &VolumeName) -> Result<Limits, ApiError> {
    let Standing { quota, space_bytes, branches, checkpoints } =
        engine.quotas().standing(volume).await?;
    Ok(Limits {
        space_bytes: quota.space_bytes,
        branches: quota.branches.unwrap_or(BRANCHES_DEFAULT),
        checkpoints: quota.checkpoints.unwrap_or(CHECKPOINTS_DEFAULT),
        connections: quota.connections.unwrap_or(CONNECTIONS_DEFAULT),
        ops_per_second: quota.ops_per_second,
        bytes_per_second: quota.bytes_per_second,
        used: LimitsUsed { space_bytes, branches, checkpoints },
    })
}

/// `None` while all are at their defaults.
pub async fn if_set(engine: &Engine, volume: &VolumeName) -> Result<Option<Limits>, ApiError> {
    if engine.quotas().quota(volume).await? == Quota::default() {
        return Ok(None);
    }
    describe(engine, volume).await.map(Some)
}

async fn show(
    host: State<Host>,
    grant: Extension<Grant>,
    volume: Path<VolumeName>,
) -> Reply<Limits> {
    describe(&host.engine_for(&grant), &volume).await.map(Json)
}

async fn set(
    host: State<Host>,
    volume: Path<VolumeName>,
    Json(request): Json<LimitsRequest>,
) -> Reply<Limits> {
    let change = |quota: &mut Quota| {
        *quota = Quota {
            space_bytes: request.space_bytes.unwrap_or(quota.space_bytes),
            branches: request.branches.unwrap_or(quota.branches),
            checkpoints: request.checkpoints.unwrap_or(quota.checkpoints),
            connections: request.connections.unwrap_or(quota.connections),
            ops_per_second: request.ops_per_second.unwrap_or(quota.ops_per_second),
            bytes_per_second: request.bytes_per_second.unwrap_or(quota.bytes_per_second),
        };
    };
    host.engine().quotas().set_quota(&volume, change).await?;
    describe(host.engine(), &volume).await.map(Json)
}
