//! Times, ids and headers as S3 spells them.

use std::str::FromStr;

use base64_simd::STANDARD;
use coppice_objects::{Due, ObjectError, Time, UploadId, VersionId};
use hyper::HeaderMap;
use hyper::header::{HeaderValue, IntoHeaderName};
use s3s::dto::{Timestamp, TimestampFormat};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc2822;

use crate::Result;
use crate::error::{invalid_argument, of_object};

/// The end of the year 9999. A mount can give a file any time.
const NANOS_MAX: i128 = 253_402_300_799_000_000_000;
/// With its wrapping, a word then has at most 75 characters.
const ENCODED_WORD_BYTES_MAX: usize = 45;

fn format(time: Time, format: TimestampFormat) -> String {
    let time = OffsetDateTime::from_unix_timestamp_nanos(time.0.clamp(0, NANOS_MAX));
    let mut text = Vec::with_capacity(32);
    // Any time within those bounds can be written.
    _ = Timestamp::from(time.unwrap_or(OffsetDateTime::UNIX_EPOCH)).format(format, &mut text);
    String::from_utf8(text).unwrap_or_default()
}

pub fn http_date(time: Time) -> String {
    format(time, TimestampFormat::HttpDate)
}

pub fn iso_date(time: Time) -> String {
    format(time, TimestampFormat::DateTime)
}

/// In whole seconds, so that a listing agrees with `Last-Modified`.
pub fn modified(time: Time) -> String {
    iso_date(Time(time.seconds().saturating_mul(1_000_000_000)))
}

pub fn time_of(timestamp: Timestamp) -> Time {
    Time(OffsetDateTime::from(timestamp).unix_timestamp_nanos())
}

/// In any of HTTP's three forms, or with a zone as in mail. A date that is not read is no condition.
pub fn parse_http_date(text: &str) -> Option<Time> {
    let of_mail = || OffsetDateTime::parse(text, &Rfc2822).ok().map(Timestamp::from);
    httpdate::parse_http_date(text).ok().map(Timestamp::from).or_else(of_mail).map(time_of)
}

pub fn parse_iso_date(text: &str) -> Option<Time> {
    Timestamp::parse(TimestampFormat::DateTime, text).ok().map(time_of)
}

pub fn version(id: VersionId) -> String {
    if id == VersionId::NULL { "null".to_owned() } else { format!("{:032x}", id.0) }
}

fn parse_id(text: &str) -> Option<u128> {
    let mut bytes = [0; 16];
    hex::decode_to_slice(text, &mut bytes).ok().map(|()| u128::from_be_bytes(bytes))
}

pub fn parse_version(text: &str) -> Result<VersionId> {
    let id = if text == "null" { Some(VersionId::NULL) } else { parse_id(text).map(VersionId) };
    id.ok_or_else(|| invalid_argument("Invalid version id specified"))
}

pub fn upload(id: UploadId) -> String {
    format!("{:032x}", id.0)
}

pub fn parse_upload(text: &str) -> Result<UploadId> {
    parse_id(text).map(UploadId).ok_or_else(|| of_object(ObjectError::NoSuchUpload))
}

pub fn parse_number<T: FromStr>(name: &str, text: Option<&str>) -> Result<Option<T>> {
    let invalid = |_| invalid_argument(format!("{name} must be a whole number within its range"));
    text.map(|text| text.parse().map_err(invalid)).transpose()
}

pub fn quoted(etag: &str) -> String {
    ["\"", etag, "\""].concat()
}

/// The ETags in a conditional header. A weak one can match only where `allows_weak`.
pub fn etags(list: &str, allows_weak: bool) -> Vec<String> {
    let bare = |etag: &str| {
        let etag = etag.trim();
        etag.strip_prefix("W/").filter(|_| allows_weak).unwrap_or(etag).trim_matches('"').to_owned()
    };
    list.split(',').map(bare).collect()
}

pub fn base64(bytes: &[u8]) -> String {
    STANDARD.encode_to_string(bytes)
}

pub fn parse_base64(text: &str) -> Option<Vec<u8>> {
    STANDARD.decode_to_vec(text).ok()
}

/// User metadata as S3 returns it: in the encoded words of RFC 2047, unless it is ASCII.
pub fn metadata(mut value: &str) -> String {
    if value.is_ascii() {
        return value.to_owned();
    }
    let mut words = Vec::new();
    while !value.is_empty() {
        let (word, rest) = value.split_at(value.floor_char_boundary(ENCODED_WORD_BYTES_MAX));
        words.push(format!("=?UTF-8?B?{}?=", base64(word.as_bytes())));
        value = rest;
    }
    words.join(" ")
}

/// All but the slashes.
pub fn url_encoded(key: &str) -> String {
    urlencoding::encode(key).replace("%2F", "/")
}

pub trait Headers {
    fn text(&self, name: &str) -> Option<&str>;

    /// Leaves out a value that has control characters.
    fn set(&mut self, name: impl IntoHeaderName, value: impl AsRef<str>);

    fn is_true(&self, name: &str) -> bool {
        self.text(name).is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }

    fn set_version(&mut self, id: Option<VersionId>) {
        id.into_iter().for_each(|id| self.set("x-amz-version-id", version(id)));
    }

    /// Every volume is encrypted, with keys that the host keeps.
    fn set_encrypted(&mut self) {
        self.set("x-amz-server-side-encryption", "AES256");
    }

    fn set_expiry(&mut self, due: Option<&Due>) {
        if let Some(Due { time, rule }) = due {
            let (date, rule) = (http_date(*time), urlencoding::encode(rule));
            self.set("x-amz-expiration", format!("expiry-date=\"{date}\", rule-id=\"{rule}\""));
        }
    }
}

impl Headers for HeaderMap {
    fn text(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.get(name)?.as_bytes()).ok()
    }

    fn set(&mut self, name: impl IntoHeaderName, value: impl AsRef<str>) {
        if let Ok(value) = HeaderValue::from_bytes(value.as_ref().as_bytes()) {
            self.insert(name, value);
        }
    }
}
