use axum::extract::{Path, State};
use axum::{Extension, Json};
use coppice_access::Grant;

use super::settings;
use crate::access::Needs;
use crate::api::bucket::{PrefetchRequest, Prefetched, Secrets, Status};
use crate::api::{Reference, VolumeName};
use crate::host::Host;
use crate::server::Reply;
use crate::server::route::{Route, post};

pub fn routes() -> Vec<Route> {
    vec![
        post("/v1/volumes/{volume}/sync", Needs::Change, sync)
            .about("sync", "Wait until the volume's bucket holds every write"),
        post("/v1/volumes/{volume}/refresh", Needs::Read, refresh)
            .about("refresh", "Show at once what others have changed in the volume's bucket"),
        post("/v1/volumes/{reference}/prefetch", Needs::Read, prefetch)
            .about("prefetch", "Bring a bucket's files into the host's cache"),
        post("/v1/volumes/{volume}/credentials", Needs::Admin, credentials)
            .about("replace_credentials", "Replace the credentials of the volume's bucket"),
    ]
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
    host.engine().replace_credentials(&name, settings::credentials(secrets)).await?;
    Ok(Json(host.engine().bucket_status(&name.head()).await?))
}
