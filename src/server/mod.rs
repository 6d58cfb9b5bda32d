//! The API's routes. They translate HTTP to calls on a [`Host`].

mod changes;
mod diff;
mod document;
mod errors;
mod installation;
mod listing;
pub mod paging;
mod repeats;
pub mod route;
mod signature;
mod streams;
mod volumes;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::Method;
use axum::middleware::{Next, from_fn_with_state, map_response};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, any};
use axum::{Json, Router};

pub use self::document::document;
use self::route::{Route, Rule};
pub use self::streams::discard;
use crate::access::{self, Door, Gate, Needs};
use crate::api::{ApiError, Code};
use crate::host::Host;

pub type Reply<T> = Result<Json<T>, ApiError>;

fn routes() -> impl Iterator<Item = Route> {
    let parts = [
        volumes::routes(),
        streams::routes(),
        diff::routes(),
        installation::routes(),
        crate::bucket::routes(),
        crate::limits::routes(),
        crate::keys::routes(),
        crate::mount::routes(),
        crate::vm::routes(),
        access::routes(),
    ];
    parts.into_iter().flatten()
}

pub fn router(host: Host, door: Door) -> Router {
    let gate = |rule| Arc::new(Gate { host: host.clone(), door, rule });
    let refusal = |code, message: &'static str| -> MethodRouter<Host> {
        let rule = Rule {
            name: "unknown",
            method: Method::GET,
            path: "",
            needs: Needs::Admin,
            is_json: false,
        };
        any(async move || ApiError::new(code, message))
            .layer(from_fn_with_state(gate(rule), access::guard))
    };
    let add = |router: Router<Host>, Route { rule, handler, .. }| {
        let measure = from_fn_with_state(rule.name, crate::monitor::measure_api);
        router.route(rule.path, surround(handler, gate(rule)).route_layer(measure))
    };
    let wrong_method = refusal(Code::Invalid, "this route does not take that method");
    routes()
        .fold(Router::new(), add)
        .method_not_allowed_fallback(wrong_method)
        .fallback(refusal(Code::NotFound, "no such route: /v1/openapi.json lists them"))
        .layer(from_fn_with_state(host.clone(), run_to_end))
        .with_state(host)
}

/// From the inside out.
fn surround(handler: MethodRouter<Host>, gate: Arc<Gate>) -> MethodRouter<Host> {
    let handler = handler.route_layer(map_response(errors::rejection_as_json));
    let guard = from_fn_with_state(gate.clone(), access::guard);
    if gate.rule.method == Method::GET {
        return handler.route_layer(guard);
    }
    handler
        .route_layer(from_fn_with_state(gate.clone(), changes::perform))
        .route_layer(guard)
        .route_layer(from_fn_with_state(gate, changes::audit))
}

/// hyper drops a handler whose client hangs up, which could leave a change half made.
async fn run_to_end(State(host): State<Host>, request: Request, next: Next) -> Response {
    let handler = host.tasks().spawn(next.run(request));
    handler.await.unwrap_or_else(|panic| ApiError::new(Code::Internal, panic).into_response())
}
