//! What stands before every route. Handlers find the caller's [`Grant`] among the extensions.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::{FromRequestParts, RawPathParams, Request, State};
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method};
use axum::middleware::Next;
use axum::response::Response;
use coppice_access::audit::Attempt;
use coppice_access::{AccessError, Action, Grant, Scope, Visitor};
use coppice_engine::VolumeError;
use futures::{StreamExt, stream};

use crate::api::{ApiError, Code, Reference};
use crate::host::Host;
use crate::server::discard;
use crate::server::route::Rule;

/// For the body of a request that is not an admin's.
const BODY_BYTES_MAX: usize = 64 << 10;
const BODY_TIME_MAX: Duration = Duration::from_secs(10);

/// The way by which a request came.
#[derive(Clone, Copy)]
pub enum Door {
    OwnersSocket,
    Tcp,
}

/// What a route's caller needs on TCP. The volumes are those that the route's path names.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Needs {
    /// Its handler gets no [`Grant`].
    Nothing,
    /// Any token. The handler leaves out what the caller may not know of.
    Token,
    Read,
    Change,
    Admin,
}

impl Needs {
    pub fn words(self) -> &'static str {
        match self {
            Self::Nothing => "no token",
            Self::Token => "any token",
            Self::Read => "a token that reaches the volume",
            Self::Change => "a token that may change the volume",
            Self::Admin => "an admin's token",
        }
    }

    fn actions(self, references: &[Reference]) -> Vec<Action<'_>> {
        let volumes = references.iter().map(|reference| &reference.volume);
        match self {
            Self::Nothing | Self::Token => vec![],
            Self::Read if !references.is_empty() => volumes.map(Action::Read).collect(),
            Self::Change if !references.is_empty() => volumes.map(Action::Change).collect(),
            _ => vec![Action::Administer],
        }
    }
}

/// One route, as it is reached by one door.
pub struct Gate {
    pub host: Host,
    pub door: Door,
    pub rule: Rule,
}

pub async fn guard(
    State(gate): State<Arc<Gate>>,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let Gate { host, door, rule } = &*gate;
    if rule.needs == Needs::Nothing {
        return Ok(next.run(request).await);
    }
    if let Door::OwnersSocket = door {
        request.extensions_mut().insert(Grant::OWNER);
        return Ok(next.run(request).await);
    }
    let (mut head, mut body) = request.into_parts();
    let grant = match admit(host, rule, &mut head).await {
        Ok(grant) => grant,
        Err(error) => {
            discard(body.into_data_stream());
            return Err(error);
        }
    };
    if *grant.scope() != Scope::Admin && !body.is_end_stream() {
        // A client could hold the body back until the name has passed to another volume.
        body = receive(body).await?;
        host.tokens().confirm(&grant).await?;
    }
    let is_read = rule.method == Method::GET;
    head.extensions.insert(grant.clone());
    let response = next.run(Request::from_parts(head, body)).await;
    if !is_read {
        return Ok(response);
    }
    host.tokens().confirm(&grant).await?;
    Ok(response.map(|body| cut_when_ended(body, host.clone(), grant)))
}

async fn admit(host: &Host, rule: &Rule, head: &mut Parts) -> Result<Grant, ApiError> {
    let token = bearer_token(&head.headers).ok_or_else(|| {
        let message = "a token is needed: set COPPICE_TOKEN, or send `Authorization: Bearer TOKEN`";
        ApiError::new(Code::Unauthenticated, message)
    })?;
    let grant = host.tokens().authenticate(token).await?;
    head.extensions.get::<Attempt>().inspect(|attempt| attempt.identify(&grant));
    // A mount that reconnects must get through: its handler seats it, and its calls wait for the rate.
    if rule.name != "mount" {
        if let Some(visitor) = head.extensions.get::<Arc<Visitor>>() {
            visitor.seat(&grant).await?;
        }
        if let Some(tenant) = grant.tenant() {
            let account = host.engine().quotas().account(tenant).await?;
            account.admit_request().map_err(VolumeError::from)?;
        }
    }
    // As the handler will see them. One that is no reference makes the route an admin's.
    let parameters = RawPathParams::from_request_parts(head, &()).await.ok();
    let references = parameters.iter().flatten().map(|(_, text)| text.parse().ok());
    let references: Vec<Reference> = references.collect::<Option<_>>().unwrap_or_default();
    for action in rule.needs.actions(&references) {
        grant.authorize(action)?;
    }
    Ok(grant)
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token)
}

async fn receive(body: Body) -> Result<Body, ApiError> {
    match tokio::time::timeout(BODY_TIME_MAX, axum::body::to_bytes(body, BODY_BYTES_MAX)).await {
        Ok(Ok(bytes)) => Ok(bytes.into()),
        _ => Err(ApiError::new(
            Code::Invalid,
            "the request's body is too long or too slow: send at most 64 KiB, within 10 s",
        )),
    }
}

/// A stream ends with an error, so that no client takes a part for the whole.
fn cut_when_ended(body: Body, host: Host, grant: Grant) -> Body {
    if body.size_hint().exact().is_some() {
        return body;
    }
    let ended = Box::pin(async move { host.tokens().ended(&grant).await });
    let chunks = body.into_data_stream().take_until(ended);
    Body::from_stream(stream::unfold(chunks, |mut chunks| async {
        let chunk = chunks.next().await;
        let cut =
            || chunks.take_result().map(|()| Err(axum::Error::new(AccessError::Unauthenticated)));
        Some((chunk.or_else(cut)?, chunks))
    }))
}
