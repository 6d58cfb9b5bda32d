use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;

use super::Meter;

/// A layer around one route, whose state is the route's name.
pub async fn measure_api(
    State(name): State<&'static str>,
    request: Request,
    next: Next,
) -> Response {
    let begun = Meter::of("api", name).begin();
    let response = next.run(request).await;
    begun.end(response.status().is_server_error(), 0);
    response
}
