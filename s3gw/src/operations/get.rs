//! GetObject, HeadObject and GetObjectAttributes.

use bytes::Bytes;
use coppice_objects::request::{Get, Got, ListPieces, Name, Selection};
use coppice_objects::{ObjectError, PARTS_MAX, Summary};
use hyper::header::HeaderName;
use hyper::{HeaderMap, StatusCode};
use s3s::dto::Range;

use crate::call::{Bucket, Call, empty};
use crate::details::{CONTENT_HEADERS, METADATA_PREFIX, hold_name, mode_name};
use crate::download::Download;
use crate::error::{invalid_argument, invalid_request, of_object};
use crate::text::{self, Headers};
use crate::xml::Xml;
use crate::{Response, Result, checksum};

pub async fn describe(bucket: &Bucket, name: Name) -> Result<Got> {
    bucket.ask(Get { name, selection: Selection::All, reads: false }).await
}

pub async fn open(
    bucket: &Bucket,
    name: Name,
    selection: Selection,
    reads: bool,
) -> Result<(Got, Download)> {
    let (got, first) = bucket.send(Get { name, selection, reads }, Bytes::new()).await?;
    let bytes = got.selected.as_ref().map_or(0..0, |piece| piece.bytes.clone());
    let download = Download::new(bucket, bytes, first, got.rest);
    Ok((got, download))
}

/// Whether the client lacks the object, by the four conditional headers that start with `prefix`.
/// A date that cannot be read is no condition.
pub fn is_wanted(headers: &HeaderMap, prefix: &str, summary: &Summary) -> Result<bool> {
    let header = |name| headers.text(&[prefix, name].concat());
    let lists = |name, allows_weak| {
        Some(
            text::etags(header(name)?, allows_weak)
                .iter()
                .any(|it| it == "*" || *it == summary.etag),
        )
    };
    let is_newer =
        |name| Some(summary.modified.seconds() > text::parse_http_date(header(name)?)?.seconds());
    if lists("if-match", false).or_else(|| Some(!is_newer("if-unmodified-since")?)) == Some(false) {
        return Err(of_object(ObjectError::PreconditionFailed));
    }
    Ok(lists("if-none-match", true).map(|it| !it).or_else(|| is_newer("if-modified-since"))
        != Some(false))
}

pub fn part_number(call: &Call) -> Result<Option<u32>> {
    match text::parse_number("partNumber", call.parameter("partNumber"))? {
        Some(number) if !(1..=PARTS_MAX).contains(&number) => {
            Err(invalid_argument("Part number must be an integer between 1 and 10000, inclusive"))
        }
        number => Ok(number),
    }
}

/// S3 ignores a range that it cannot read, and several ranges.
fn selection(call: &Call) -> Result<Selection> {
    Ok(
        match (call.headers.text("range").and_then(|it| Range::parse(it).ok()), part_number(call)?)
        {
            (None, None) => Selection::All,
            (None, Some(number)) => Selection::Part(number),
            (Some(Range::Int { first, last }), None) => {
                Selection::Bytes(first..last.map_or(u64::MAX, |it| it + 1))
            }
            (Some(Range::Suffix { length }), None) => Selection::Last(length),
            (Some(_), Some(_)) => {
                return Err(invalid_request(
                    "Cannot specify both Range header and partNumber query parameter",
                ));
            }
        },
    )
}

pub async fn object(call: &Call, bucket: &Bucket, reads: bool) -> Result<Response> {
    if call.headers.contains_key("x-amz-server-side-encryption") {
        return Err(invalid_argument("x-amz-server-side-encryption is not for reads"));
    }
    let mut selection = selection(call)?;
    let (mut got, mut download) = open(bucket, call.name()?, selection.clone(), reads).await?;
    let Summary { etag, modified, .. } = &got.object.summary;
    let is_outdated =
        |known: &str| known != text::quoted(etag) && known != text::http_date(*modified);
    if call.headers.contains_key("range") && call.headers.text("if-range").is_some_and(is_outdated)
    {
        selection = Selection::All;
        (got, download) = open(bucket, call.name()?, Selection::All, reads).await?;
    }
    let (summary, details) = (&got.object.summary, &got.object.details);
    let mut response = empty(StatusCode::NOT_MODIFIED);
    let headers = response.headers_mut();
    headers.reserve(16);
    headers.set("etag", text::quoted(&summary.etag));
    headers.set("last-modified", text::http_date(summary.modified));
    headers.set_version(got.version);
    let is_wanted = is_wanted(&call.headers, "", summary)?;
    if is_wanted {
        headers.set("content-type", "binary/octet-stream");
    }
    for (name, value) in &details.headers {
        if let Ok(name) = HeaderName::try_from(name)
            && (is_wanted || name == "cache-control" || name == "expires")
        {
            match name.as_str().starts_with(METADATA_PREFIX) {
                true => headers.set(name, text::metadata(value)),
                false => headers.set(name, value),
            }
        }
    }
    if !is_wanted {
        return Ok(response);
    }
    let piece = got.selected.map_err(of_object)?;
    for (name, value) in &call.address.parameters {
        if let Some(name) =
            CONTENT_HEADERS.iter().find(|it| name.strip_prefix("response-") == Some(it))
        {
            headers.set(*name, value);
        }
    }
    headers.set("accept-ranges", "bytes");
    headers.insert("content-length", (piece.bytes.end - piece.bytes.start).into());
    headers.set_encrypted();
    headers.set_expiry(got.expiry.as_ref());
    if !details.tags.is_empty() {
        headers.insert("x-amz-tagging-count", details.tags.len().into());
    }
    if let Some(retention) = details.lock.retention {
        headers.set("x-amz-object-lock-mode", mode_name(retention.mode));
        headers.set("x-amz-object-lock-retain-until-date", text::iso_date(retention.until));
    }
    if let Some(is_on) = details.lock.legal_hold {
        headers.set("x-amz-object-lock-legal-hold", hold_name(is_on));
    }
    if matches!(selection, Selection::Part(_)) && summary.parts > 0 {
        headers.insert("x-amz-mp-parts-count", summary.parts.into());
    }
    if call
        .headers
        .text("x-amz-checksum-mode")
        .is_some_and(|mode| mode.eq_ignore_ascii_case("ENABLED"))
        && let Some((whole, own)) = summary.checksum.as_ref().zip(piece.checksum.as_ref())
    {
        checksum::set_header(headers, Some(own), summary.parts);
        headers.set("x-amz-checksum-type", checksum::type_name(whole.is_composite));
    }
    let is_partial = selection != Selection::All && !piece.bytes.is_empty();
    if is_partial {
        let (first, last) = (piece.bytes.start, piece.bytes.end - 1);
        headers.set("content-range", format!("bytes {first}-{last}/{}", summary.size));
    }
    *response.status_mut() = if is_partial { StatusCode::PARTIAL_CONTENT } else { StatusCode::OK };
    *response.body_mut() = download.into_body().await?;
    Ok(response)
}

pub async fn attributes(call: &Call, bucket: &Bucket) -> Result<Response> {
    let lists =
        call.headers.get_all("x-amz-object-attributes").iter().filter_map(|it| it.to_str().ok());
    let asked = Vec::from_iter(lists.flat_map(|list| list.split(',')).map(str::trim));
    let known = ["ETag", "Checksum", "ObjectParts", "StorageClass", "ObjectSize"];
    if asked.is_empty() || !asked.iter().all(|name| known.contains(name)) {
        return Err(invalid_argument(format!(
            "x-amz-object-attributes must list some of {}",
            known.join(", ")
        )));
    }
    let Got { object, version, .. } = describe(bucket, call.name()?).await?;
    let (summary, mut xml) = (object.summary, Xml::new("GetObjectAttributesResponse"));
    if !is_wanted(&call.headers, "", &summary)? {
        return Ok(empty(StatusCode::NOT_MODIFIED));
    }
    xml.optional("ETag", asked.contains(&"ETag").then_some(&summary.etag));
    if let Some(sum) = summary.checksum.as_ref().filter(|_| asked.contains(&"Checksum")) {
        xml.nest("Checksum", |xml| {
            checksum::write_type(checksum::write(xml, Some(sum), 0), Some(sum))
        });
    }
    if asked.contains(&"ObjectParts") && summary.parts > 0 {
        let number = |name| text::parse_number::<u32>(name, call.headers.text(name));
        let after = number("x-amz-part-number-marker")?.unwrap_or(0);
        let count = number("x-amz-max-parts")?.unwrap_or(1000).min(1000) as usize;
        let name = Name { key: call.key(), version };
        let mut pieces = bucket.ask(ListPieces { name, after, count: count + 1 }).await?;
        let is_truncated = pieces.len() > count;
        pieces.truncate(count);
        xml.nest("ObjectParts", |xml| {
            xml.value("PartsCount", summary.parts).value("PartNumberMarker", after);
            xml.value("NextPartNumberMarker", pieces.last().map_or(after, |piece| piece.number));
            xml.value("MaxParts", count).value("IsTruncated", is_truncated);
            pieces.iter().fold(xml, |xml, piece| {
                xml.nest("Part", |xml| {
                    xml.value("PartNumber", piece.number)
                        .value("Size", piece.bytes.end - piece.bytes.start);
                    checksum::write(xml, piece.checksum.as_ref(), 0)
                })
            })
        });
    }
    xml.optional("StorageClass", asked.contains(&"StorageClass").then_some("STANDARD"));
    xml.optional("ObjectSize", asked.contains(&"ObjectSize").then(|| summary.size.to_string()));
    let mut response = xml.respond();
    response.headers_mut().set("last-modified", text::http_date(summary.modified));
    response.headers_mut().set_version(version);
    Ok(response)
}
