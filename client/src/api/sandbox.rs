//! MicroVM sandboxes.

pub use coppice_types::sandbox::*;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::VolumeName;

/// The `Upgrade` header of a request to run a command.
pub const EXEC_PROTOCOL: &str = "coppice-exec/1";
pub const STOP_TIMEOUT_SECONDS: u16 = 30;
/// Of one fork.
pub const COPIES_MAX: u16 = 256;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Sandbox {
    pub volume: VolumeName,
    pub state: State,
    /// QEMU's, while it runs.
    pub pid: Option<u32>,
    #[serde(flatten)]
    pub machine: Machine,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = SandboxState)]
pub enum State {
    Running,
    Paused,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Paused => "paused",
        }
    }
}

impl Sandbox {
    /// Into the order of the whole list.
    pub fn sort(all: &mut [Self]) {
        all.sort_by_cached_key(|it| (matches!(it.state, State::Paused), it.volume.clone()));
    }

    pub fn running(volume: VolumeName, pid: u32, machine: Machine) -> Self {
        Self { volume, state: State::Running, pid: Some(pid), machine }
    }

    pub fn paused(volume: VolumeName, machine: Machine) -> Self {
        Self { volume, state: State::Paused, pid: None, machine }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
pub struct ListRequest {
    /// Add the paused ones, of every host.
    pub all: bool,
    /// The most items in the reply. A page can have fewer, or none, and still not be the last.
    #[param(minimum = 1, maximum = 1000)]
    pub limit: Option<usize>,
    /// Where the last page ended, as its `Link` header gives it.
    pub cursor: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Paused {
    pub volume: VolumeName,
    /// The memory that had changed since the last pause or fork.
    pub stored_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ForkRequest {
    /// Of the copies, at most 256.
    pub names: Vec<VolumeName>,
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
pub struct StopRequest {
    /// How long the guest may take before it is ended by force. By default 30.
    pub timeout_seconds: Option<u16>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Stopped {
    pub volume: VolumeName,
    /// False if the guest was ended by force, which is like a power cut to its file system.
    pub clean: bool,
}
