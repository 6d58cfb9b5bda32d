//! Which connections of mounts a host takes.
//!
//! A mount that has a session may hold the only copy of writes that it has answered. So it passes
//! the limits that refuse a new mount, and is held to wider ones.

use std::sync::{Arc, LazyLock};

use axum::http::request::Parts;
use bytes::Bytes;
use coppice_access::{Grant, Visitor};
use coppice_engine::quota::Connection;
use coppice_engine::{Target, VolumeError};
use coppice_files::protocol::{self, Ask, Call, Ticket};
use coppice_runtime::{Budget, Reservation};

use super::wire;
use crate::api::{ApiError, Code, TICKET_HEADER};
use crate::host::Host;

/// A mount has two.
const CONNECTIONS_MAX: u64 = 8192;
/// Its two, and earlier ones whose end the host has yet to notice.
const SPARES_PER_SESSION_MAX: u64 = 16;

static PLACES: LazyLock<Budget> = LazyLock::new(|| Budget::new(CONNECTIONS_MAX));
static SPARE_PLACES: LazyLock<Budget> = LazyLock::new(|| Budget::new(CONNECTIONS_MAX));

/// Counts for the host, and for the token's family, until it is dropped.
pub struct Place {
    _of_host: Reservation,
    _of_family: Option<Connection>,
}

pub async fn admit(
    host: &Host,
    grant: &Grant,
    target: &Target,
    request: &Parts,
) -> Result<Place, ApiError> {
    let refusal = match admit_new(grant, request.extensions.get()).await {
        Ok(place) => return Ok(place),
        Err(refusal) => refusal,
    };
    let ticket = request.headers.get(TICKET_HEADER).and_then(|text| text.to_str().ok());
    match ticket.and_then(wire::parse_ticket) {
        Some(ticket) if is_live(host, grant, target, ticket).await => {
            admit_live(host, grant, ticket).await
        }
        _ => Err(refusal),
    }
}

async fn admit_new(grant: &Grant, visitor: Option<&Arc<Visitor>>) -> Result<Place, ApiError> {
    let _of_host = PLACES.try_reserve(1).ok_or_else(too_many)?;
    let Some(visitor) = visitor else { return Ok(Place { _of_host, _of_family: None }) };
    visitor.seat(grant).await?;
    Ok(Place { _of_host, _of_family: visitor.take_connection() })
}

async fn is_live(host: &Host, grant: &Grant, target: &Target, ticket: Ticket) -> bool {
    let call = Call { ticket, tenure: 0, after: 0, ask: Ask::Vouch };
    let may_write = super::routes::may_write(grant, target);
    protocol::verdict(&host.engine().call_files(target, may_write, call, Bytes::new()).await)
        .is_ok()
}

async fn admit_live(host: &Host, grant: &Grant, ticket: Ticket) -> Result<Place, ApiError> {
    let spares = SPARE_PLACES.share(ticket.session, SPARES_PER_SESSION_MAX);
    let _of_host = spares.try_reserve(1).ok_or_else(too_many)?;
    let Some(tenant) = grant.tenant() else { return Ok(Place { _of_host, _of_family: None }) };
    let connection = host.engine().quotas().account(tenant).await?.reconnect();
    Ok(Place { _of_host, _of_family: Some(connection.map_err(VolumeError::from)?) })
}

fn too_many() -> ApiError {
    ApiError::new(Code::Unavailable, "the host has too many mounts: use another host")
}
