//! What a request that makes an object says about it.

use coppice_objects::request::Conditions;
use coppice_objects::{Details, Lock, Mode, Pairs, Retention, Time};
use hyper::HeaderMap;
use s3s::dto::Tagging;

use crate::Result;
use crate::error::{fault, invalid_argument, not_implemented};
use crate::text::{self, Headers};
use crate::xml::OWNER;

pub const OBJECT_TAGS_MAX: usize = 10;
pub const CONTENT_HEADERS: [&str; 6] = [
    "cache-control",
    "content-disposition",
    "content-encoding",
    "content-language",
    "content-type",
    "expires",
];
pub const METADATA_PREFIX: &str = "x-amz-meta-";
pub const REDIRECT: &str = "x-amz-website-redirect-location";
const METADATA_BYTES_MAX: usize = 2048;
const HEADER_BYTES_MAX: usize = 8192;
const OTHER_STORAGE_CLASSES: &str = "REDUCED_REDUNDANCY STANDARD_IA ONEZONE_IA INTELLIGENT_TIERING \
    GLACIER DEEP_ARCHIVE OUTPOSTS GLACIER_IR SNOW EXPRESS_ONEZONE";

/// A request that names two kinds of encryption is wrong, whichever are implemented.
fn refuse_mixed_encryption(headers: &HeaderMap) -> Result<()> {
    let kind = headers.text("x-amz-server-side-encryption");
    if kind.is_some() && headers.contains_key("x-amz-server-side-encryption-customer-algorithm") {
        return Err(invalid_argument(
            "a customer's key does not go with x-amz-server-side-encryption",
        ));
    }
    if headers.contains_key("x-amz-server-side-encryption-aws-kms-key-id")
        && !kind.is_some_and(|kind| kind.starts_with("aws:kms"))
    {
        return Err(invalid_argument("a KMS key needs x-amz-server-side-encryption: aws:kms"));
    }
    Ok(())
}

/// Refuses each header that asks for something which would not be done.
pub fn refuse_unsupported(headers: &HeaderMap) -> Result<()> {
    refuse_mixed_encryption(headers)?;
    for (name, value) in headers {
        let Some(suffix) = name.as_str().strip_prefix("x-amz-") else { continue };
        let value = value.to_str().unwrap_or_default();
        let is_supported = match (suffix, value) {
            ("acl", "" | "private" | "bucket-owner-full-control" | "bucket-owner-read") => true,
            (
                "acl",
                "public-read" | "public-read-write" | "authenticated-read" | "aws-exec-read"
                | "log-delivery-write",
            ) => false,
            ("storage-class", "" | "STANDARD") | ("server-side-encryption", "AES256") => true,
            ("storage-class", _)
                if !OTHER_STORAGE_CLASSES.split(' ').any(|class| class == value) =>
            {
                return Err(fault(
                    400,
                    "InvalidStorageClass",
                    "The storage class you specified is not valid",
                ));
            }
            // With one owner these all mean the same.
            (
                "object-ownership",
                "BucketOwnerEnforced" | "BucketOwnerPreferred" | "ObjectWriter",
            ) => true,
            ("acl" | "object-ownership" | "server-side-encryption", _)
                if !value.starts_with("aws:kms") =>
            {
                return Err(invalid_argument(format!("{name} cannot be {value}")));
            }
            ("grant-full-control", _) => value.replace('"', "") == format!("id={OWNER}"),
            ("server-side-encryption-bucket-key-enabled", _) => true,
            ("storage-class" | "write-offset-bytes" | "mfa" | "rename-source", _) => false,
            _ => !suffix.starts_with("grant-") && !suffix.contains("server-side-encryption"),
        };
        if !is_supported {
            // The value may be a key.
            let shown = if suffix.contains("customer") { "" } else { value };
            return Err(not_implemented(format!("{name} {shown}").trim_end()));
        }
    }
    Ok(())
}

pub fn stored_headers(headers: &HeaderMap) -> Result<Pairs> {
    let (mut stored, mut metadata_bytes) = (Vec::new(), 0);
    for name in headers.keys().map(|name| name.as_str()) {
        let own_name = name.strip_prefix(METADATA_PREFIX);
        if own_name.is_none() && !CONTENT_HEADERS.contains(&name) && name != REDIRECT {
            continue;
        }
        let values =
            headers.get_all(name).iter().map(|value| String::from_utf8_lossy(value.as_bytes()));
        let mut value = Vec::from_iter(values).join(",");
        if name == "content-encoding" {
            let codings = value.split(',').filter(|coding| coding.trim() != "aws-chunked");
            value = Vec::from_iter(codings).join(",").trim().to_owned();
        }
        metadata_bytes += own_name.map_or(0, |name| name.len() + value.len());
        if own_name.is_some() || !value.is_empty() {
            stored.push((name.to_owned(), value));
        }
    }
    if metadata_bytes > METADATA_BYTES_MAX {
        return Err(fault(400, "MetadataTooLarge", "user metadata may take 2 KiB"));
    }
    if stored.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() > HEADER_BYTES_MAX
    {
        return Err(fault(
            400,
            "RequestHeaderSectionTooLarge",
            "an object's headers may take 8 KiB",
        ));
    }
    Ok(stored)
}

pub fn checked_tags(mut tags: Pairs, count_max: usize) -> Result<Pairs> {
    tags.sort();
    let length = |text: &str| text.encode_utf16().count();
    let fault = |message: String| Err(fault(400, "InvalidTag", message));
    if tags.len() > count_max {
        return fault(format!("there may be {count_max} tags"));
    }
    if tags.windows(2).any(|pair| pair[0].0 == pair[1].0) {
        return fault("Cannot provide multiple Tags with the same key".to_owned());
    }
    for (key, value) in &tags {
        if !(1..=128).contains(&length(key)) || length(value) > 256 || key.starts_with("aws:") {
            return fault("a tag's key has 1 to 128 characters and does not start with aws:, and its value has up to 256".to_owned());
        }
    }
    Ok(tags)
}

pub fn tags_in_xml(tagging: Tagging, count_max: usize) -> Result<Pairs> {
    let pair = |tag: s3s::dto::Tag| (tag.key.unwrap_or_default(), tag.value.unwrap_or_default());
    checked_tags(tagging.tag_set.into_iter().map(pair).collect(), count_max)
}

pub fn tags(headers: &HeaderMap) -> Result<Pairs> {
    let tags = serde_urlencoded::from_str(headers.text("x-amz-tagging").unwrap_or_default());
    checked_tags(
        tags.map_err(|_| invalid_argument("x-amz-tagging must be encoded as a URL's query"))?,
        OBJECT_TAGS_MAX,
    )
}

pub fn mode_name(mode: Mode) -> &'static str {
    if mode == Mode::Governance { "GOVERNANCE" } else { "COMPLIANCE" }
}

pub fn parse_mode(text: &str) -> Option<Mode> {
    [Mode::Governance, Mode::Compliance].into_iter().find(|mode| mode_name(*mode) == text)
}

pub fn hold_name(is_on: bool) -> &'static str {
    if is_on { "ON" } else { "OFF" }
}

pub fn parse_hold(text: &str) -> Option<bool> {
    [true, false].into_iter().find(|is_on| hold_name(*is_on) == text)
}

pub fn retention(mode: Mode, until: Time, now: Time) -> Result<Retention> {
    if until <= now {
        return Err(invalid_argument("The retain until date must be in the future!"));
    }
    // Clients are shown milliseconds.
    Ok(Retention { mode, until: Time(until.0 - until.0 % 1_000_000) })
}

pub fn lock(headers: &HeaderMap, now: Time) -> Result<Lock> {
    fn parsed<T>(
        headers: &HeaderMap,
        name: &str,
        parse: fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let invalid = |text| invalid_argument(format!("{name} cannot be {text}"));
        headers.text(name).map(|text| parse(text).ok_or_else(|| invalid(text))).transpose()
    }
    let mode = parsed(headers, "x-amz-object-lock-mode", parse_mode)?;
    let until = parsed(headers, "x-amz-object-lock-retain-until-date", text::parse_iso_date)?;
    if mode.is_some() != until.is_some() {
        return Err(invalid_argument(
            "x-amz-object-lock-retain-until-date and x-amz-object-lock-mode must both be supplied",
        ));
    }
    let retention = mode.zip(until).map(|(mode, until)| retention(mode, until, now)).transpose()?;
    Ok(Lock::new(retention, parsed(headers, "x-amz-object-lock-legal-hold", parse_hold)?))
}

pub fn details(headers: &HeaderMap, now: Time) -> Result<Details> {
    Ok(Details {
        headers: stored_headers(headers)?,
        tags: tags(headers)?,
        lock: lock(headers, now)?,
    })
}

/// Of a write.
pub fn conditions(headers: &HeaderMap) -> Conditions {
    Conditions {
        matches: headers.text("if-match").map(|list| text::etags(list, false)),
        matches_none: headers.text("if-none-match").map(|list| text::etags(list, true)),
        ..Conditions::default()
    }
}
