//! Every failure's S3 code and status.

use coppice_access::AccessError;
use coppice_engine::VolumeError;
use coppice_objects::ObjectError;
use hyper::{HeaderMap, StatusCode};
use s3s::{S3Error, S3ErrorCode};

use crate::Response;
use crate::text::{self, Headers};
use crate::xml::Xml;

pub fn fault(status: u16, code: &str, message: impl Into<String>) -> S3Error {
    let code = S3ErrorCode::from_bytes(code.as_bytes()).unwrap_or(S3ErrorCode::InternalError);
    let mut error = S3Error::with_message(code, message.into());
    error.set_status_code(StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_REQUEST));
    error
}

pub fn invalid_argument(message: impl Into<String>) -> S3Error {
    fault(400, "InvalidArgument", message)
}

pub fn invalid_request(message: impl Into<String>) -> S3Error {
    fault(400, "InvalidRequest", message)
}

pub fn malformed_xml(message: impl Into<String>) -> S3Error {
    fault(400, "MalformedXML", message)
}

pub fn denied(message: impl Into<String>) -> S3Error {
    fault(403, "AccessDenied", message)
}

pub fn not_implemented(what: &str) -> S3Error {
    fault(501, "NotImplemented", format!("Coppice does not implement {what}"))
}

pub fn of_object(error: ObjectError) -> S3Error {
    let (status, code) = match &error {
        ObjectError::NoSuchBucket => (404, "NoSuchBucket"),
        ObjectError::NoSuchKey(_) => (404, "NoSuchKey"),
        ObjectError::NoSuchVersion => (404, "NoSuchVersion"),
        ObjectError::NoSuchUpload => (404, "NoSuchUpload"),
        ObjectError::IsDeleteMarker(..) => (405, "MethodNotAllowed"),
        ObjectError::NotAPath(_) => (400, "InvalidArgument"),
        ObjectError::KeyTooLong => (400, "KeyTooLongError"),
        ObjectError::KeyConflict(_) => (409, "KeyConflict"),
        ObjectError::DirectoryTooLarge => (400, "EntityTooLarge"),
        ObjectError::PreconditionFailed => (412, "PreconditionFailed"),
        ObjectError::BadRange(_) => (416, "InvalidRange"),
        ObjectError::BadPartNumber => (416, "InvalidPartNumber"),
        ObjectError::BadPart => (400, "InvalidPart"),
        ObjectError::Locked | ObjectError::ReadOnly => (403, "AccessDenied"),
        ObjectError::LockNotEnabled => (400, "InvalidRequest"),
        ObjectError::LockNeedsVersioning => (409, "InvalidBucketState"),
        ObjectError::NotEmpty => (409, "BucketNotEmpty"),
        ObjectError::TooLarge => (400, "MaxMessageLengthExceeded"),
        ObjectError::InUse(_) => (409, "OperationAborted"),
        ObjectError::NoSpace => (507, "InsufficientStorage"),
        ObjectError::Damaged(_) => (500, "InternalError"),
        ObjectError::Throttled => (503, "SlowDown"),
        ObjectError::Changed | ObjectError::Unavailable(_) => (503, "ServiceUnavailable"),
    };
    let mut headers = HeaderMap::new();
    if let ObjectError::NoSuchKey(Some(id)) | ObjectError::IsDeleteMarker(id, _) = error {
        headers.set("x-amz-delete-marker", "true");
        headers.set_version(Some(id));
    }
    match error {
        ObjectError::IsDeleteMarker(_, time) => {
            headers.set("last-modified", text::http_date(time));
            headers.set("allow", "DELETE");
        }
        ObjectError::BadRange(size) => headers.set("content-range", format!("bytes */{size}")),
        ObjectError::Damaged(_) => tracing::error!(%error, "cannot answer an S3 request"),
        _ => {}
    }
    let mut error = fault(status, code, error.to_string());
    error.set_headers(headers);
    error
}

pub fn of_engine(error: coppice_engine::Error) -> S3Error {
    of_object(error.into())
}

pub fn of_access(error: AccessError) -> S3Error {
    match error {
        AccessError::PortFull | AccessError::Volume(VolumeError::Quota(_)) => {
            let mut refusal = fault(503, "SlowDown", error.to_string());
            let mut headers = HeaderMap::new();
            headers.set("connection", "close");
            refusal.set_headers(headers);
            refusal
        }
        AccessError::Volume(error) => of_object(error.into()),
        AccessError::Unauthenticated => fault(403, "InvalidAccessKeyId", error.to_string()),
        error => denied(error.to_string()),
    }
}

pub fn respond(error: &S3Error, resource: &str, request_id: &str) -> Response {
    let mut xml = Xml::bare("Error");
    xml.text("Code", error.code().as_str()).text("Message", error.message().unwrap_or_default());
    xml.text("Resource", resource).text("RequestId", request_id);
    let mut response = xml.respond();
    *response.status_mut() = error.status_code().unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    response.extensions_mut().insert(error.code().clone());
    response.headers_mut().extend(error.headers().cloned().unwrap_or_default());
    response
}
