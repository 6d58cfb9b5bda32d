//! What travels between a client and a host. Doc comments here become the OpenAPI document.

pub mod bucket;
mod failure;
pub mod frames;
mod keys;
mod limits;
mod page;
pub mod sandbox;
mod tokens;
mod volumes;

use std::time::Duration;

pub use coppice_types::{
    Description, FsckReport, GcReport, HostId, HostStatus, ImageId, Kind, Label, Mount, NameError,
    NodeStatus, Origin, Problem, Reference, Status, Usage, VolumeName,
};
pub use failure::{Code, ErrorBody, Failure};
pub use keys::*;
pub use limits::{Limits, LimitsRequest, LimitsUsed};
pub use page::{PAGE_ITEMS_MAX, Page, Paging};
pub use tokens::*;
pub use volumes::*;

/// The API's socket in a host's directory.
pub const SOCKET_NAME: &str = "api.sock";
/// The reply header that gives the size of an exported volume.
pub const SIZE_HEADER: &str = "coppice-size-bytes";
/// The reply header that says whether a diff is of `block` or `files` volumes.
pub const KIND_HEADER: &str = "coppice-kind";
/// The request header that makes a change safe to repeat.
pub const KEY_HEADER: &str = "idempotency-key";
/// The request header by which a mount that has a session names it.
pub const TICKET_HEADER: &str = "coppice-ticket";
/// How long a host waits on TCP for the headers of the next request.
pub const IDLE_TIME_MAX: Duration = Duration::from_secs(10);
