//! The codes of a sandbox's failures.

use coppice_vm::Error;

use crate::api::{ApiError, Code};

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
