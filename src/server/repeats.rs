//! Idempotency keys. A request takes its key, durably, before it runs, so it runs at most once.

use std::pin::pin;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use coppice_access::Grant;
use coppice_access::ledger::{self, Ledger, Progress, Record, Slot};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::signature::JSON;
use crate::api::{self, ApiError, Code};

pub const KEY_BYTES_MAX: usize = 255;
/// On a reply that is given again.
pub const REPLAYED_HEADER: &str = "idempotency-replayed";
const REPLY_BYTES_MAX: usize = 256 << 10;
/// How often a running request shows that it lives.
const BEAT: Duration = Duration::from_secs(1);
/// How long a repeat waits for the first request to end.
const PATIENCE: Duration = Duration::from_secs(5);
const PAUSE_MIN: Duration = Duration::from_millis(2);
const PAUSE_MAX: Duration = Duration::from_millis(200);

pub fn key(headers: &HeaderMap) -> Result<Option<&[u8]>, ApiError> {
    let mut values = headers.get_all(api::KEY_HEADER).iter().map(|value| value.as_bytes());
    let Some(value) = values.next() else { return Ok(None) };
    // The header's draft standard puts it in quotes, and most clients do not.
    let key = value.strip_prefix(b"\"").and_then(|it| it.strip_suffix(b"\"")).unwrap_or(value);
    if values.next().is_none() && (1..=KEY_BYTES_MAX).contains(&key.len()) {
        return Ok(Some(key));
    }
    let message = format!("give one Idempotency-Key of 1 to {KEY_BYTES_MAX} bytes, such as a UUID");
    Err(ApiError::new(Code::Invalid, message))
}

/// A request with a key.
pub struct Keyed {
    slot: Slot,
    fingerprint: [u8; 32],
}

impl Keyed {
    pub fn new(grant: &Grant, key: &[u8], head: &Parts, body: &[u8]) -> Self {
        let (method, path, query) = (&head.method, head.uri.path(), head.uri.query());
        let line = format!("{method} {path}?{}\n", query.unwrap_or_default());
        // A client that writes its JSON anew may order the fields differently.
        let json = serde_json::from_slice::<serde_json::Value>(body).map(|mut json| {
            json.sort_all_objects();
            json.to_string()
        });
        let request = [line.as_bytes(), json.as_ref().map_or(body, String::as_bytes)];
        Self { slot: Slot::new(grant, key), fingerprint: ledger::fingerprint(&request) }
    }

    /// Runs `handler`, unless an earlier request has taken the key.
    pub async fn answer(
        &self,
        ledger: &Ledger,
        handler: impl Future<Output = Response>,
    ) -> Result<Response, ApiError> {
        let (deadline, mut pause, mut first_seen) = (Instant::now() + PATIENCE, PAUSE_MIN, None);
        while let Some(row) = ledger.claim(&self.slot, &self.record(Progress::Running)).await? {
            let record = ledger.open(&self.slot, &row).await?;
            if record.fingerprint != self.fingerprint {
                let message = "this idempotency key was used for another request: use a new key";
                return Err(ApiError::new(Code::KeyReused, message));
            }
            if let Progress::Ended { status, body } = record.progress {
                return replay(status, body);
            }
            let is_alive = *first_seen.get_or_insert_with(|| row.clone()) != row;
            if Instant::now() >= deadline {
                return Err(unfinished(is_alive));
            }
            sleep(pause).await;
            pause = PAUSE_MAX.min(2 * pause);
        }
        let (head, body) = self.run(ledger, handler).await.into_parts();
        let body = whole(body).await?;
        let noted = match head.status {
            // It says to send the same request again.
            StatusCode::TOO_MANY_REQUESTS => ledger.release(&self.slot).await,
            status => {
                let body = (body.len() <= REPLY_BYTES_MAX).then(|| body.to_vec());
                let ended = self.record(Progress::Ended { status: status.as_u16(), body });
                ledger.write(&self.slot, &ended).await
            }
        };
        if let Err(error) = noted {
            tracing::warn!(%error, "cannot keep a reply, so a repeat will not learn its outcome");
        }
        Ok(Response::from_parts(head, body.into()))
    }

    async fn run(&self, ledger: &Ledger, handler: impl Future<Output = Response>) -> Response {
        let ended = CancellationToken::new();
        // Never dropped in a write, which could then land after the reply's.
        let beat = async {
            let mut ended = pin!(ended.cancelled());
            while timeout(BEAT, &mut ended).await.is_err() {
                // The key is taken even if it shows no life.
                _ = ledger.write(&self.slot, &self.record(Progress::Running)).await;
            }
        };
        let handler = async {
            let _ends = ended.clone().drop_guard();
            handler.await
        };
        tokio::join!(handler, beat).0
    }

    fn record(&self, progress: Progress) -> Record {
        Record { fingerprint: self.fingerprint, progress }
    }
}

/// Of a reply that a handler has made in memory.
pub async fn whole(body: Body) -> Result<Bytes, ApiError> {
    axum::body::to_bytes(body, usize::MAX).await.map_err(|why| ApiError::new(Code::Internal, why))
}

fn replay(status: u16, body: Option<Vec<u8>>) -> Result<Response, ApiError> {
    let Some((body, status)) = body.zip(StatusCode::from_u16(status).ok()) else {
        let message = format!(
            "the first request with this key ended with status {status}, but its reply was too \
             long to keep: look at what exists"
        );
        return Err(ApiError::new(Code::OutcomeUnknown, message));
    };
    Ok((status, [(CONTENT_TYPE, JSON)], [(REPLAYED_HEADER, "true")], body).into_response())
}

fn unfinished(is_alive: bool) -> ApiError {
    if is_alive {
        let message = "the first request with this key still runs: ask again for its reply";
        return ApiError::new(Code::InProgress, message).retry_after(BEAT);
    }
    let message = "the host of the first request with this key has gone silent, before or after \
                   its effect: look at what exists, and use a new key if it is still needed";
    ApiError::new(Code::OutcomeUnknown, message)
}
