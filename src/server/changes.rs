//! What surrounds every route but a GET: its audit line, and its idempotency key.

use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::{FromRequestParts, Query, RawPathParams, Request, State};
use axum::http::request::Parts;
use axum::middleware::Next;
use axum::response::Response;
use coppice_access::audit::{Attempt, Outcome};
use coppice_access::{Grant, TokenId, Visitor};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::repeats::{self, Keyed, REPLAYED_HEADER};
use crate::access::{Gate, Needs};
use crate::api::{ApiError, Code, Label, LimitsRequest, Reference, VolumeName};

const BODY_BYTES_MAX: usize = 2 << 20;

/// What an audit line takes from a query or a body. No secret fits any of these types.
#[derive(Serialize, Deserialize)]
struct Particulars {
    name: Option<VolumeName>,
    names: Option<Vec<VolumeName>>,
    volume: Option<VolumeName>,
    label: Option<Label>,
    size_bytes: Option<u64>,
    admin: Option<bool>,
    read_only: Option<bool>,
    with_checkpoints: Option<bool>,
    discard_pending: Option<bool>,
    is_draining: Option<bool>,
    expires_in_seconds: Option<u64>,
}

/// A reply that holds a new token, as all of it or as a field.
#[derive(Deserialize)]
#[serde(untagged)]
enum Made {
    Token { id: TokenId },
    Holder { token: Box<Made> },
}

impl Made {
    fn id(&self) -> TokenId {
        match self {
            Self::Token { id } => *id,
            Self::Holder { token } => token.id(),
        }
    }
}

/// Before the guard, so that it sees refusals. Later layers find the [`Attempt`] among the extensions.
pub async fn audit(State(gate): State<Arc<Gate>>, request: Request, next: Next) -> Response {
    // Whoever may only read changes nothing.
    if !matches!(gate.rule.needs, Needs::Change | Needs::Admin) {
        return next.run(request).await;
    }
    let (mut head, body) = request.into_parts();
    let peer = head.extensions.get::<Arc<Visitor>>().map(|visitor| visitor.address());
    let attempt = Attempt::begin(gate.rule.name, peer);
    note_address(&attempt, &mut head).await;
    head.extensions.insert(attempt.clone());
    let response = next.run(Request::from_parts(head, body)).await;
    let outcome = match response.headers().contains_key(REPLAYED_HEADER) {
        true => Outcome::Replayed,
        false => Outcome::of_status(response.status().as_u16()),
    };
    attempt.end(outcome, response.extensions().get::<Code>().map(|code| code.name()));
    response
}

async fn note_address(attempt: &Attempt, head: &mut Parts) {
    let parameters = RawPathParams::from_request_parts(head, &()).await.ok();
    for (name, text) in parameters.iter().flatten() {
        match (name, text.parse::<TokenId>(), text.parse::<Reference>()) {
            ("id", Ok(id), _) => attempt.note("token", id),
            ("volume" | "reference", _, Ok(reference)) => attempt.concern(reference),
            _ => {}
        }
    }
    if let Ok(Query(particulars)) = Query::try_from_uri(&head.uri) {
        note(attempt, &particulars);
    }
}

fn note(attempt: &Attempt, particulars: &Particulars) {
    if let Some(volume) = particulars.name.as_ref().or(particulars.volume.as_ref()) {
        attempt.concern(volume.head());
    }
    for (name, value) in fields(particulars).filter(|(_, value)| !value.is_null()) {
        attempt.note(&name, value.to_string().replace('"', ""));
    }
}

/// Here a null says something: the limit is taken away, or goes back to its default.
fn note_limits(attempt: &Attempt, limits: LimitsRequest) {
    fields(limits).for_each(|(name, value)| attempt.note(&name, value));
}

fn fields(record: impl Serialize) -> impl Iterator<Item = (String, Value)> {
    let fields = if let Value::Object(fields) = json!(record) { Some(fields) } else { None };
    fields.into_iter().flatten()
}

/// After the guard, so that a token that has ended replays nothing.
pub async fn perform(
    State(gate): State<Arc<Gate>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let (head, body) = request.into_parts();
    let key = repeats::key(&head.headers)?;
    if !gate.rule.is_json {
        if key.is_none() {
            return Ok(next.run(Request::from_parts(head, body)).await);
        }
        super::discard(body.into_data_stream());
        return Err(ApiError::new(Code::Invalid, "a stream cannot be replayed: leave the key out"));
    }
    let body = receive(body).await?;
    let attempt = head.extensions.get::<Attempt>().cloned();
    if let (Some(attempt), Ok(particulars)) = (&attempt, serde_json::from_slice(&body)) {
        note(attempt, &particulars);
    }
    if let (Some(attempt), Ok(limits)) = (&attempt, serde_json::from_slice(&body)) {
        note_limits(attempt, limits);
    }
    let keyed = key.zip(head.extensions.get::<Grant>());
    let keyed = keyed.map(|(key, grant)| Keyed::new(grant, key, &head, &body));
    let handler = next.run(Request::from_parts(head, body.into()));
    let response = match keyed {
        Some(keyed) => keyed.answer(gate.host.ledger(), handler).await?,
        None => handler.await,
    };
    let (head, body) = response.into_parts();
    let body = repeats::whole(body).await?;
    if let (Some(attempt), Ok(made)) = (attempt, serde_json::from_slice::<Made>(&body)) {
        attempt.note("token", made.id());
    }
    Ok(Response::from_parts(head, body.into()))
}

async fn receive(body: Body) -> Result<Bytes, ApiError> {
    let message = "the request's body was cut off, or is past the limit of 2 MiB";
    let bytes = axum::body::to_bytes(body, BODY_BYTES_MAX).await;
    bytes.map_err(|_| ApiError::new(Code::Invalid, message))
}
