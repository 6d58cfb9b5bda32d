use axum::extract::{Path, State};
use axum::routing::post;
use axum::{Extension, Json, Router};
use coppice_access::Grant;
use coppice_bucket::{Prefetched, Status};

use super::api::{PrefetchRequest, Secrets};
use crate::api::{ApiError, Reference, VolumeName};
use crate::host::Host;

type Reply<T> = Result<Json<T>, ApiError>;

pub fn routes() -> Router<Host> {
    Router::new()
        .route("/v1/volumes/{reference}/sync", post(sync))
        .route("/v1/volumes/{reference}/refresh", post(refresh))
        .route("/v1/volumes/{reference}/prefetch", post(prefetch))
        .route("/v1/volumes/{reference}/credentials", post(credentials))
}

async fn sync(host: State<Host>, grant: Extension<Grant>, name: Path<VolumeName>) -> Reply<Status> {
    host.until_stopped(host.engine_for(&grant).sync_bucket(&name)).await.map(Json)
}

async fn refresh(
    host: State<Host>,
    grant: Extension<Grant>,
    name: Path<VolumeName>,
) -> Reply<Status> {
    host.until_stopped(host.engine_for(&grant).refresh_bucket(&name)).await.map(Json)
}

async fn prefetch(
    host: State<Host>,
    grant: Extension<Grant>,
    reference: Path<Reference>,
    request: Json<PrefetchRequest>,
) -> Reply<Prefetched> {
    host.until_stopped(host.engine_for(&grant).prefetch(&reference, &request.path)).await.map(Json)
}

async fn credentials(
    host: State<Host>,
    name: Path<VolumeName>,
    Json(secrets): Json<Secrets>,
) -> Reply<Status> {
    host.engine().replace_credentials(&name, secrets.into()).await?;
    Ok(Json(host.engine().bucket_status(&name.head()).await?))
}
