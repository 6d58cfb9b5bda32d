//! The audit line: one for each administrative change, and for each attempt at one.

use std::fmt::{Display, Write};
use std::net::IpAddr;
use std::sync::Arc;

use coppice_volume::Reference;
use parking_lot::Mutex;

use crate::{Grant, TokenId};

/// Notes past this are left out.
const DETAILS_BYTES_MAX: usize = 1024;

#[derive(Clone, Copy)]
pub enum Outcome {
    Done,
    /// It was the repeat of a request, and got that one's reply.
    Replayed,
    /// For want of a credential, a right or a turn.
    Refused,
    Failed,
    /// The request was dropped, before or after its effect.
    Abandoned,
}

impl Outcome {
    pub fn of_status(http_status: u16) -> Self {
        match http_status {
            status if status < 400 => Self::Done,
            401 | 403 | 429 => Self::Refused,
            _ => Self::Failed,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Done => "done",
            Self::Replayed => "replayed",
            Self::Refused => "refused",
            Self::Failed => "failed",
            Self::Abandoned => "abandoned",
        }
    }
}

/// Gathers a line's facts while a request runs. The line is written when its last clone goes, so
/// that no way out can miss it.
#[derive(Clone)]
pub struct Attempt(Arc<Mutex<Line>>);

struct Line {
    action: String,
    peer: Option<IpAddr>,
    token: Option<TokenId>,
    volume: Option<Reference>,
    details: String,
    outcome: Outcome,
    code: Option<String>,
}

impl Attempt {
    /// With no `peer`, it came by the host's own socket.
    pub fn begin(action: impl Into<String>, peer: Option<IpAddr>) -> Self {
        let (action, details, outcome) = (action.into(), String::new(), Outcome::Abandoned);
        let line = Line { action, peer, token: None, volume: None, details, outcome, code: None };
        Self(Arc::new(line.into()))
    }

    /// Call it as soon as the caller has proved who it is.
    pub fn identify(&self, grant: &Grant) {
        self.0.lock().token = grant.token();
    }

    /// The first one stays.
    pub fn concern(&self, volume: Reference) {
        self.0.lock().volume.get_or_insert(volume);
    }

    /// `value` must be of a type that cannot hold a secret.
    pub fn note(&self, name: &str, value: impl Display) {
        let details = &mut self.0.lock().details;
        let gap = if details.is_empty() { "" } else { " " };
        _ = write!(details, "{gap}{name}={value}");
        details.truncate(details.floor_char_boundary(DETAILS_BYTES_MAX));
    }

    pub fn end(self, outcome: Outcome, code: Option<&str>) {
        let mut line = self.0.lock();
        (line.outcome, line.code) = (outcome, code.map(str::to_owned));
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        let who = match (self.token, self.peer) {
            (Some(id), _) => id.to_string(),
            (None, None) => "socket".to_owned(),
            (None, Some(_)) => "unknown".to_owned(),
        };
        // A `str` is quoted and escaped in every format, so nothing in one can start a field or a line.
        tracing::info!(
            target: "audit",
            who,
            peer = self.peer.map(tracing::field::display),
            action = self.action,
            volume = self.volume.as_ref().map(Reference::to_string),
            details = Some(&self.details).filter(|details| !details.is_empty()),
            outcome = self.outcome.name(),
            code = self.code,
            "audit"
        );
    }
}
