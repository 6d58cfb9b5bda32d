//! What the sandbox routes take and give.

use coppice_vm::{Error, Machine};
use serde::{Deserialize, Serialize};

use crate::api::{ApiError, Code, VolumeName};

/// The `Upgrade` header of a request to run a command.
pub const EXEC_PROTOCOL: &str = "coppice-exec/1";
pub const STOP_TIMEOUT_SECONDS: u16 = 30;

#[derive(Debug, Serialize, Deserialize)]
pub struct Sandbox {
    pub volume: VolumeName,
    /// QEMU's.
    pub pid: u32,
    #[serde(flatten)]
    pub machine: Machine,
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
            Error::Io { source, .. } => match source.kind() {
                std::io::ErrorKind::StorageFull => Code::NoSpace,
                std::io::ErrorKind::NotFound => Code::Invalid,
                _ => Code::Unavailable,
            },
            Error::OutOfRange { .. }
            | Error::NoModule { .. }
            | Error::NoModuleFolder(_)
            | Error::Boot { .. } => Code::Invalid,
            Error::Busy(_) => Code::InUse,
            _ => Code::Unavailable,
        };
        Self::new(code, error)
    }
}
