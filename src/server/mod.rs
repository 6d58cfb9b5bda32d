//! The API's routes. They translate HTTP to calls on a [`Host`].

mod diff;
mod errors;
mod streams;
mod volumes;

use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};

pub use self::streams::discard;
use crate::access::{self, Door};
use crate::api::{ApiError, Code};
use crate::host::Host;

pub fn router(host: Host, door: Door) -> Router {
    Router::new()
        .route("/v1/volumes", get(volumes::list).post(volumes::create))
        .route("/v1/volumes/{reference}", get(volumes::info).delete(volumes::delete))
        .route("/v1/volumes/{reference}/checkpoints", post(volumes::checkpoint))
        .route("/v1/volumes/{reference}/branches", post(volumes::branch))
        .route("/v1/volumes/{reference}/restore", post(volumes::restore))
        .route("/v1/volumes/{reference}/resize", post(volumes::resize))
        .route("/v1/volumes/{reference}/attachments", post(volumes::attach).delete(volumes::detach))
        .route("/v1/volumes/{reference}/image", get(streams::export).put(streams::import))
        .route("/v1/volumes/{reference}/reuse", post(streams::reuse))
        .route("/v1/volumes/{reference}/diff/{other}", get(diff::diff))
        .route("/v1/gc", post(volumes::gc))
        .route("/v1/fsck", post(volumes::fsck))
        .route("/v1/status", get(volumes::status))
        .route("/v1/drain", post(volumes::drain))
        .merge(crate::bucket::routes())
        .merge(crate::mount::routes())
        .merge(crate::vm::routes())
        .merge(access::routes())
        // A route that is added below this line would be open to anyone.
        .layer(middleware::from_fn_with_state((host.clone(), door), access::guard))
        .layer(middleware::from_fn_with_state(host.clone(), run_to_end))
        .layer(middleware::map_response(errors::rejection_as_json))
        .with_state(host)
}

/// hyper drops a handler whose client hangs up, which could leave a change half made.
async fn run_to_end(State(host): State<Host>, request: Request, next: Next) -> Response {
    let handler = host.tasks().spawn(next.run(request));
    handler.await.unwrap_or_else(|panic| ApiError::new(Code::Internal, panic).into_response())
}
