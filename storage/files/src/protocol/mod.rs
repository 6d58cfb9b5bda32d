//! What a mount and its volume's owner say to each other.
//!
//! Every call may be lost, late or repeated. Operations are numbered within their session, and the
//! number of the last is stored with its effect, so each is applied once even across a takeover.

mod facts;

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use coppice_network::Message;
use coppice_posix::{Lock, Operation, Outcome, Refusal, Time};
use coppice_volume::VolumeError;
use coppice_volume::keyed::Key;
pub use facts::Facts;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::FilesError;

/// Names the protocol and its version when a connection is opened.
pub const NAME: &str = "coppice-files/1";
/// How long a silent mount can hold others up.
pub const LEASE: Duration = Duration::from_secs(10);
/// The longest that the owner sits on a call which only waits.
pub const POLL_TIME: Duration = Duration::from_secs(1);
/// The owner remembers the outcomes of so many of a mount's last [`Ask::Perform`].
pub const PERFORMS_AT_ONCE_MAX: usize = 16;
/// How far a delegate may be ahead of the owner. A checkpoint or a recall waits for this much.
pub const UNAPPLIED_BYTES_MAX: usize = 16 << 20;
pub const READ_BYTES_MAX: u64 = 1 << 20;
/// Only bytes that lie this near the start of a file come with a [`Fetch`].
pub const SMALL_FILE_BYTES_MAX: u64 = 256 << 10;

/// Chosen at random by the mount. Others may learn the session's number, but not its secret.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket {
    pub session: u64,
    pub secret: [u8; 16],
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    pub ticket: Ticket,
    /// From the last [`Orders`]. An owner of another tenure takes only joins and watches.
    pub tenure: u64,
    /// The operation that must have been applied first.
    pub after: u64,
    pub ask: Ask,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Ask {
    /// Gives [`Identity`].
    Join(Join),
    /// Gives [`Orders`], when there are any or the lease is due for renewal.
    Watch(Watch),
    /// Operations that the mount has answered already, with their data as the body. Gives nothing.
    Stream { steps: Vec<(Step, Outcome)>, syncs: bool },
    /// Gives [`Performed`].
    Perform(Step),
    /// Gives [`Facts`].
    Fetch(Fetch),
    /// Gives the bytes as the body, short only at the end of the file.
    Read { inode: u64, bytes: Range<u64> },
    /// Gives whether nothing stands in the lock's way any more.
    AwaitLock { inode: u64, lock: Lock },
    /// Gives the lock that stands in this one's way.
    TestLock { inode: u64, lock: Lock },
    /// Gives [`Space`].
    Space,
    /// Makes all durable, and ends the session.
    Leave,
    /// Said by a host for a mount whose process has ended.
    Vanish,
    /// Said by a host that has no room for a new mount. Gives nothing, if the session lives.
    Vouch,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Join {
    pub read_only: bool,
    pub is_exclusive: bool,
    /// For people: where the mount is.
    pub place: String,
    /// What the volume must still be, for a mount that comes back.
    pub resumes: Option<Identity>,
}

/// While this stays the same, an inode number means the same file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub volume_id: u64,
    pub lineage: u64,
    /// Changes when operations may be lost that their mounts cannot send again.
    pub continuity: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Watch {
    /// The serial of the last orders that were carried out.
    pub obeyed: u64,
    /// The last operation that the mount had answered by then.
    pub answered: u64,
    /// Of those orders' orphans, the ones that are open.
    pub held: Vec<u64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Orders {
    /// Changes whenever the volume is opened. The mount's cache and serials belong to one tenure.
    pub tenure: u64,
    pub continuity: u64,
    pub serial: u64,
    /// The session's last operation.
    pub applied: u64,
    /// For how long after it sent the watch the mount may trust its cache.
    pub lease: Duration,
    pub is_delegated: bool,
    /// Nobody else changes a name before this is taken back. It holds for every delegate.
    pub is_alone: bool,
    /// Inodes to forget.
    pub revoked: Vec<u64>,
    /// In order. They are about to be dropped.
    pub orphans: Vec<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Step {
    pub operation: Operation,
    pub time: Time,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Performed {
    pub verdict: Result<Outcome, Refusal>,
    /// What it changed. `None` if it had been applied before, and that is not known any more.
    pub facts: Option<Facts>,
    /// Inodes that others had changed before, of which the mount may not have heard yet.
    pub revoked: Vec<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fetch {
    pub from: Key,
    /// About how many items to give.
    pub count: u32,
    /// About how much of small files' contents to give with them.
    pub data_bytes: u32,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Space {
    pub used_bytes: u64,
    pub spare_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
pub enum Failure {
    /// The same call may succeed later.
    #[error("{0}")]
    Unavailable(String),
    #[error("the volume was opened anew")]
    NewTenure,
    #[error("the host has ended this mount's session, as the mount was silent while others waited")]
    Fenced,
    #[error(transparent)]
    Refused(Refusal),
    /// The session cannot begin, or cannot go on.
    #[error("{0}")]
    Denied(String),
    /// The call has had no effect, and may be repeated at once.
    #[error("the volume's limit on rate holds this back")]
    Throttled,
}

impl From<FilesError> for Failure {
    fn from(error: FilesError) -> Self {
        use VolumeError::{ChangeTooLarge, Frozen, NotFiles, NotFound};
        match error {
            FilesError::Fenced => Self::Fenced,
            FilesError::NewTenure => Self::NewTenure,
            FilesError::Throttled => Self::Throttled,
            FilesError::Refused(refusal) => Self::Refused(refusal),
            FilesError::Volume(error) if error.is_damage() => {
                tracing::error!(%error, "cannot serve a mount");
                Self::Refused(Refusal::Damaged)
            }
            FilesError::Volume(NotFound(_) | NotFiles(_) | Frozen | ChangeTooLarge) => {
                Self::Denied(error.to_string())
            }
            FilesError::Volume(_) | FilesError::OutOfTurn => Self::Unavailable(error.to_string()),
            _ => Self::Denied(error.to_string()),
        }
    }
}

#[expect(clippy::expect_used, reason = "calls and replies are plain data")]
pub fn message(head: &impl Serialize, body: Vec<Bytes>) -> Message {
    Message { head: postcard::to_stdvec(head).expect("a message can be encoded"), body }
}

pub fn success(reply: impl Serialize, body: Vec<Bytes>) -> Message {
    message(&Ok::<_, Failure>(reply), body)
}

pub fn failure(failure: impl Into<Failure>) -> Message {
    message(&Err::<(), Failure>(failure.into()), Vec::new())
}

/// The head, and the body in one piece.
pub fn open<T: DeserializeOwned>(
    Message { head, body }: Message,
) -> Result<(T, Bytes), FilesError> {
    let head =
        postcard::from_bytes(&head).map_err(|_| FilesError::Protocol("a malformed message"))?;
    Ok((head, join(body)))
}

/// Whose call it is.
pub fn ticket(call: &Message) -> Option<Ticket> {
    postcard::from_bytes::<Call>(&call.head).ok().map(|call| call.ticket)
}

/// Whether a reply is a success, whatever it gives.
pub fn verdict(reply: &Message) -> Result<(), Failure> {
    let malformed = |_| FilesError::Protocol("a malformed message");
    postcard::from_bytes(&reply.head).map_err(malformed)?
}

pub fn join(mut body: Vec<Bytes>) -> Bytes {
    if body.len() > 1 { body.concat().into() } else { body.pop().unwrap_or_default() }
}
