//! Plain HTTP for GCS and Azure.

use std::time::Duration;

use bytes::Bytes;
use coppice_bucket::store::StoreError;
use coppice_posix::Time;
use http::response::Parts;
use object_store::client::{HttpClient, HttpConnector, HttpRequest, ReqwestConnector};
use object_store::{ClientOptions, RetryConfig};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::{refused, unavailable};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

pub(crate) struct Reply {
    pub head: Parts,
    pub body: Bytes,
}

impl Reply {
    pub fn status(&self) -> u16 {
        self.head.status.as_u16()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.headers.get(name)?.to_str().ok()
    }
}

pub(crate) fn client() -> Result<HttpClient, StoreError> {
    // Plain HTTP is used only for an endpoint that the user wrote with http://.
    let options = ClientOptions::new().with_allow_http(true).with_timeout_disabled();
    let options = options.with_connect_timeout(Duration::from_secs(5));
    ReqwestConnector::default().connect(&options).map_err(refused)
}

/// For the requests that fetch credentials. The caller has retries of its own.
pub(crate) fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

pub(crate) fn request(
    method: &str,
    url: &str,
    headers: &[(impl AsRef<str>, String)],
    body: Bytes,
) -> Result<HttpRequest, StoreError> {
    let mut request = http::Request::builder().method(method).uri(url);
    if matches!(method, "PUT" | "POST") {
        request = request.header("content-length", body.len());
    }
    let add = |request: http::request::Builder, (name, value): &(_, String)| {
        request.header(AsRef::<str>::as_ref(name), value)
    };
    headers.iter().fold(request, add).body(body.into()).map_err(refused)
}

pub(crate) async fn send(client: &HttpClient, request: HttpRequest) -> Result<Reply, StoreError> {
    let response = client.execute(request).await.map_err(|error| unavailable(&error))?;
    let (head, body) = response.into_parts();
    Ok(Reply { head, body: body.bytes().await.map_err(|error| unavailable(&error))? })
}

pub(crate) fn escape(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

pub(crate) fn unescape(text: &str) -> String {
    percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned()
}

pub(crate) fn query(pairs: &[(&str, Option<&str>)]) -> String {
    let given =
        pairs.iter().filter_map(|(name, value)| Some(format!("{name}={}", escape((*value)?))));
    Vec::from_iter(given).join("&")
}

/// In the form of either API.
pub(crate) fn time(text: &str) -> Time {
    let parsed = chrono::DateTime::parse_from_rfc3339(text);
    let parsed = parsed.or_else(|_| chrono::DateTime::parse_from_rfc2822(text));
    Time(parsed.ok().and_then(|time| time.timestamp_nanos_opt()).unwrap_or(0).into())
}
