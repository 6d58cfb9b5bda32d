use std::io;

use crate::protocol::Violation;

/// Why a connection ended early.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ConnectionError {
    #[error("the server is stopping")]
    Stopping,
    #[error("the client hung up during the handshake")]
    HungUp,
    #[error("the client did not finish the handshake in time")]
    SlowHandshake,
    #[error("the client stalled in mid-transfer while other connections waited for its memory")]
    Stalled,
    #[error(transparent)]
    Violation(#[from] Violation),
    #[error(transparent)]
    Io(#[from] io::Error),
}
