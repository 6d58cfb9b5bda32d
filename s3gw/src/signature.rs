//! Who has signed a request, and the checks that s3s leaves out.

use std::cell::Cell;

use async_trait::async_trait;
use coppice_access::{Grant, Tokens};
use hyper::HeaderMap;
use hyper::header::HeaderName;
use s3s::auth::{S3Auth, SecretKey};

use crate::Result;
use crate::address::Address;
use crate::error::{denied, fault, invalid_argument, invalid_request, of_access};
use crate::text::{self, Headers};

const PRESIGNED_SECONDS_MAX: i128 = 7 * 86_400;
const SKEW_SECONDS_MAX: i128 = 900;
/// The CRC32 of no bytes, which some libraries put into every URL that they sign.
const EMPTY_CRC32: &str = "AAAAAA==";

tokio::task_local! {
    /// Of the key that the request names. It counts only once s3s has accepted the signature.
    pub static CLAIMED: Cell<Option<Grant>>;
}

pub struct Keys(pub Tokens);

#[async_trait]
impl S3Auth for Keys {
    async fn get_secret_key(&self, access_key: &str) -> Result<SecretKey> {
        let mut key = SecretKey::from("");
        let found = self.0.authenticate_signature(access_key, |secret| {
            key = secret.reveal().into();
            true
        });
        let grant = found.await.map_err(of_access)?;
        CLAIMED.with(|claimed| claimed.set(Some(grant)));
        Ok(key)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scheme {
    Header,
    Presigned,
    /// Signature version 2, which boto3 still uses for the URLs that it signs.
    PresignedV2,
}

/// Refuses a request whose signature, even if it is right, would not cover all that it asks for.
/// Moves what is signed to where s3s looks for it.
pub fn inspect(headers: &mut HeaderMap, address: &Address, now_seconds: i128) -> Result<Scheme> {
    let scheme = scheme_of(headers, address, now_seconds)?;
    if scheme == Scheme::PresignedV2 {
        // Version 2 signs them as headers, wherever they are sent.
        adopt_parameters(headers, address);
    } else if scheme == Scheme::Header && !headers.contains_key("x-amz-date") {
        let undated = || denied("AWS authentication requires a valid Date or x-amz-date header");
        let date = headers.text("date").and_then(signing_time).ok_or_else(undated)?;
        headers.set("x-amz-date", date);
    }
    Ok(scheme)
}

/// A `Date` header as version 4 signs it, such as 20300101T000000Z.
fn signing_time(date: &str) -> Option<String> {
    match text::parse_http_date(date) {
        Some(time) => Some(text::iso_date(time).get(..19)?.replace(['-', ':'], "") + "Z"),
        None => date.ends_with('Z').then(|| date.to_owned()),
    }
}

fn scheme_of(headers: &HeaderMap, address: &Address, now_seconds: i128) -> Result<Scheme> {
    let malformed = |message| fault(400, "AuthorizationQueryParametersError", message);
    let mut authorizations = headers.get_all("authorization").iter();
    let (header, second) = (authorizations.next(), authorizations.next());
    let number = |name| address.parameter(name).and_then(|text| text.parse::<i128>().ok());
    let has = |name| address.parameter(name).is_some();
    let (scheme, signed) = match (header, has("X-Amz-Signature"), has("Signature")) {
        (header, false, false) if header.is_none_or(|header| header.is_empty()) => {
            return Err(denied("there is no anonymous access: sign with a token's keys"));
        }
        (Some(header), false, false) if second.is_none() => {
            let header = header.to_str().unwrap_or_default();
            if !header.starts_with("AWS4-HMAC-SHA256 ") {
                return Err(invalid_request(
                    "The authorization mechanism you have provided is not supported. Please use AWS4-HMAC-SHA256.",
                ));
            }
            let mut lists = header.split("SignedHeaders=").skip(1);
            let list = lists.next().filter(|_| lists.next().is_none());
            let unreadable =
                || fault(400, "AuthorizationHeaderMalformed", "SignedHeaders must be given once");
            (Scheme::Header, list.and_then(|list| list.split(',').next()).ok_or_else(unreadable)?)
        }
        (None, true, false) => {
            if !number("X-Amz-Expires").is_some_and(|it| (0..=PRESIGNED_SECONDS_MAX).contains(&it))
            {
                return Err(malformed("X-Amz-Expires must be from 0 to 604800 seconds"));
            }
            (Scheme::Presigned, address.parameter("X-Amz-SignedHeaders").unwrap_or_default())
        }
        (None, false, true) => {
            let latest = now_seconds + PRESIGNED_SECONDS_MAX + SKEW_SECONDS_MAX;
            if number("Expires").is_none_or(|expires| expires > latest) {
                return Err(malformed("Expires must be within 604800 seconds from now"));
            }
            (Scheme::PresignedV2, "")
        }
        _ => return Err(invalid_argument("Only one auth mechanism allowed")),
    };
    // s3s would sign these as absent, in version 2.
    if ["content-type", "content-md5"].iter().any(|name| headers.get_all(*name).iter().count() > 1)
    {
        return Err(invalid_request("Content-Type and Content-MD5 may be given once"));
    }
    for (name, value) in headers {
        let name = name.as_str();
        if name != "host" && !name.starts_with("x-amz-") {
            continue;
        }
        // s3s would leave it out of the signature.
        if str::from_utf8(value.as_bytes()).is_err() {
            return Err(invalid_argument(format!("the header {name} is not UTF-8")));
        }
        let is_covered = scheme == Scheme::PresignedV2
            || name == "x-amz-content-sha256"
            || signed.split(';').any(|other| other == name);
        if !is_covered {
            return Err(denied(format!(
                "There were headers present in the request which were not signed: {name}"
            )));
        }
    }
    Ok(scheme)
}

/// A presigned URL may carry `x-amz-` headers as parameters.
pub fn adopt_parameters(headers: &mut HeaderMap, address: &Address) {
    for (name, value) in &address.parameters {
        if let Ok(name) = HeaderName::try_from(name)
            && name.as_str().starts_with("x-amz-")
            && value != EMPTY_CRC32
            && name != "x-amz-sdk-checksum-algorithm"
        {
            headers.set(name, value);
        }
    }
}
