//! The one place where errors become codes and statuses.

use axum::http::StatusCode;
use axum::http::header::{CONNECTION, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use coppice_access::AccessError;
use coppice_access::ledger::{self, LedgerError};
use coppice_device::DeviceError;
use coppice_engine::{ErrorKind, VolumeError};

use crate::api::frames::FrameError;
use crate::api::{ApiError, Code, ErrorBody};
use crate::socket::BindError;

const REJECTION_BYTES_MAX: usize = 64 << 10;

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let status =
            StatusCode::from_u16(self.code.status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let wait = self.retry_after_seconds.map(|seconds| [(RETRY_AFTER, seconds)]);
        // A stranger may not keep one of the host's connections.
        let challenge = (self.code == Code::Unauthenticated)
            .then_some([(WWW_AUTHENTICATE, "Bearer"), (CONNECTION, "close")]);
        (status, challenge, wait, Extension(self.code), Json(ErrorBody { error: self.into() }))
            .into_response()
    }
}

/// Gives axum's own refusals, such as bad JSON, the shape of all other errors.
pub async fn rejection_as_json(response: Response) -> Response {
    let status = response.status();
    let is_json = response.headers().get(CONTENT_TYPE).is_some_and(|t| t == "application/json");
    if is_json || !status.is_client_error() {
        return response;
    }
    let text = axum::body::to_bytes(response.into_body(), REJECTION_BYTES_MAX).await;
    ApiError::new(Code::Invalid, String::from_utf8_lossy(&text.unwrap_or_default())).into_response()
}

fn come_back(error: impl ToString) -> ApiError {
    ApiError::new(Code::RateLimited, error).retry_after(std::time::Duration::from_secs(1))
}

impl From<coppice_engine::Error> for ApiError {
    fn from(error: coppice_engine::Error) -> Self {
        let code = match error.kind() {
            ErrorKind::NotFound => Code::NotFound,
            ErrorKind::Exists => Code::Exists,
            ErrorKind::InUse => Code::InUse,
            ErrorKind::Invalid => Code::Invalid,
            ErrorKind::NoSpace => Code::NoSpace,
            ErrorKind::Damaged => Code::Damaged,
            ErrorKind::Unavailable => Code::Unavailable,
            ErrorKind::LimitExceeded => Code::LimitExceeded,
            ErrorKind::RateLimited => return come_back(error),
        };
        Self::new(code, error)
    }
}

impl From<VolumeError> for ApiError {
    fn from(error: VolumeError) -> Self {
        coppice_engine::Error::from(error).into()
    }
}

impl From<coppice_types::WrongKind> for ApiError {
    fn from(error: coppice_types::WrongKind) -> Self {
        VolumeError::from(error).into()
    }
}

impl From<AccessError> for ApiError {
    fn from(error: AccessError) -> Self {
        let code = match error {
            AccessError::Unauthenticated => Code::Unauthenticated,
            AccessError::NeedsAdmin | AccessError::OtherVolume(_) | AccessError::ReadOnly => {
                Code::Forbidden
            }
            AccessError::MalformedId => Code::Invalid,
            AccessError::NoSuchToken(_) => Code::NotFound,
            AccessError::TooManyMakers => Code::LimitExceeded,
            AccessError::PortFull => return come_back(error),
            AccessError::Volume(error) => return error.into(),
        };
        Self::new(code, error)
    }
}

impl From<LedgerError> for ApiError {
    fn from(error: LedgerError) -> Self {
        match error {
            LedgerError::Full(_) => {
                Self::new(Code::RateLimited, error).retry_after(ledger::SWEEP_INTERVAL)
            }
            LedgerError::Catalog(error) => VolumeError::from(error).into(),
            LedgerError::Key(error) => VolumeError::from(error).into(),
        }
    }
}

impl From<coppice_disk_file::Error> for ApiError {
    fn from(error: coppice_disk_file::Error) -> Self {
        let code = match error {
            coppice_disk_file::Error::Taken(_) => Code::Exists,
            coppice_disk_file::Error::Place(..) => Code::Invalid,
            coppice_disk_file::Error::Mount(..) => Code::Unavailable,
        };
        Self::new(code, error)
    }
}

impl From<DeviceError> for ApiError {
    fn from(error: DeviceError) -> Self {
        let code = match &error {
            DeviceError::OutOfRange | DeviceError::Unaligned | DeviceError::ReadOnly => {
                Code::Invalid
            }
            DeviceError::NoSpace => Code::NoSpace,
            DeviceError::Io(_) => Code::Damaged,
        };
        Self::new(code, error)
    }
}

impl From<FrameError> for ApiError {
    fn from(error: FrameError) -> Self {
        Self::new(Code::Invalid, error)
    }
}

impl From<BindError> for ApiError {
    fn from(error: BindError) -> Self {
        let code = match error {
            BindError::Live(_) => Code::InUse,
            BindError::NotSocket(_) => Code::Exists,
            BindError::Io(..) => Code::Invalid,
        };
        Self::new(code, error)
    }
}
