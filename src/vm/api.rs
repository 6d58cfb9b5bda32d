//! What the sandbox routes take and give.

use coppice_vm::{Error, Machine};
use serde::{Deserialize, Serialize};

use crate::api::{ApiError, Code, VolumeName};

/// The `Upgrade` header of a request to run a command.
pub const EXEC_PROTOCOL: &str = "coppice-exec/1";
pub const STOP_TIMEOUT_SECONDS: u16 = 30;
/// Of one fork.
pub const COPIES_MAX: u16 = 256;

#[derive(Debug, Serialize, Deserialize)]
pub struct Sandbox {
    pub volume: VolumeName,
    pub state: State,
    /// QEMU's, while it runs.
    pub pid: Option<u32>,
    #[serde(flatten)]
    pub machine: Machine,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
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
    pub fn running(volume: &VolumeName, sandbox: &coppice_vm::Sandbox) -> Self {
        let (volume, machine) = (volume.clone(), sandbox.machine().clone());
        Self { volume, state: State::Running, pid: Some(sandbox.pid()), machine }
    }

    pub fn paused(volume: VolumeName, machine: Machine) -> Self {
        Self { volume, state: State::Paused, pid: None, machine }
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ListRequest {
    pub all: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Paused {
    pub volume: VolumeName,
    /// The memory that had changed since the last pause or fork.
    pub stored_bytes: u64,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ForkRequest {
    pub names: Vec<VolumeName>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StopRequest {
    pub timeout_seconds: Option<u16>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Stopped {
    pub volume: VolumeName,
    /// False if the guest was ended by force, which is like a power cut to its file system.
    pub clean: bool,
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let code = match &error {
            Error::Storage(error) => return error.clone().into(),
            Error::Io { source, .. } => match source.kind() {
                std::io::ErrorKind::StorageFull => Code::NoSpace,
                std::io::ErrorKind::NotFound => Code::Invalid,
                _ => Code::Unavailable,
            },
            Error::OutOfRange { .. }
            | Error::NoModule { .. }
            | Error::NoModuleFolder(_)
            | Error::MountPoint(_)
            | Error::Mount { .. }
            | Error::NewerSave(_)
            | Error::Boot { .. } => Code::Invalid,
            Error::Busy(_) => Code::InUse,
            _ => Code::Unavailable,
        };
        Self::new(code, error)
    }
}
