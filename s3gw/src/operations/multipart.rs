//! Starting, listing, completing and aborting an upload in parts.

use coppice_objects::request::{
    AbortUpload, CompleteUpload, CreateUpload, Flush, ListParts, Name, Stored,
};
use coppice_objects::{Algorithm, Checksum, ObjectError, PARTS_MAX, Part, Upload};
use hyper::{HeaderMap, StatusCode};
use s3s::S3ErrorCode;
use s3s::dto::{CompletedMultipartUpload, CompletedPart};

use super::get;
use super::put::{set_stored, upload_id};
use crate::call::{Bucket, Call, empty};
use crate::error::{fault, invalid_argument, invalid_request, malformed_xml, of_object};
use crate::text::{self, Headers};
use crate::xml::{self, Xml};
use crate::{Response, Result, checksum, details, upload};

/// Of every part but the last.
const PART_BYTES_MIN: u64 = 5 << 20;

fn is_composite(headers: &HeaderMap) -> Result<Option<bool>> {
    let parse = |text| [true, false].into_iter().find(|it| checksum::type_name(*it) == text);
    let invalid = || invalid_request("x-amz-checksum-type must be COMPOSITE or FULL_OBJECT");
    headers.text("x-amz-checksum-type").map(|text| parse(text).ok_or_else(invalid)).transpose()
}

fn set_abortion(headers: &mut HeaderMap, upload: &Upload) {
    if let Some(due) = &upload.expiry {
        headers.set("x-amz-abort-date", text::http_date(due.time));
        headers.set("x-amz-abort-rule-id", &due.rule);
    }
}

pub fn write_upload<'a>(xml: &'a mut Xml, upload: &Upload) -> &'a mut Xml {
    xml.owner("Initiator").owner("Owner").text("StorageClass", "STANDARD");
    xml.optional(
        "ChecksumAlgorithm",
        upload.algorithm.map(|(algorithm, _)| checksum::name(algorithm)),
    );
    xml.optional(
        "ChecksumType",
        upload.algorithm.map(|(_, is_composite)| checksum::type_name(is_composite)),
    )
}

pub async fn create(call: &Call, bucket: &Bucket) -> Result<Response> {
    let named = checksum::parse_algorithm(call.headers.text("x-amz-checksum-algorithm"))?;
    let algorithm = match (named, is_composite(&call.headers)?) {
        (None, None) => None,
        (Some(Algorithm::Crc64Nvme), None | Some(false)) => Some((Algorithm::Crc64Nvme, false)),
        (Some(crc @ (Algorithm::Crc32 | Algorithm::Crc32c)), Some(false)) => Some((crc, false)),
        (Some(other), None | Some(true)) if other != Algorithm::Crc64Nvme => Some((other, true)),
        _ => {
            return Err(invalid_request(
                "x-amz-checksum-type does not go with x-amz-checksum-algorithm",
            ));
        }
    };
    let upload = Upload {
        details: details::details(&call.headers, call.context.now())?,
        algorithm,
        ..Upload::default()
    };
    let upload = bucket.ask(CreateUpload { key: call.key(), upload }).await?;
    let mut xml = Xml::new("InitiateMultipartUploadResult");
    xml.text("Bucket", &call.address.bucket).text("Key", call.key());
    let mut response = xml.text("UploadId", text::upload(upload.id)).respond();
    let headers = response.headers_mut();
    headers.set_encrypted();
    set_abortion(headers, &upload);
    if let Some((algorithm, is_composite)) = algorithm {
        headers.set("x-amz-checksum-algorithm", checksum::name(algorithm));
        headers.set("x-amz-checksum-type", checksum::type_name(is_composite));
    }
    Ok(response)
}

pub async fn list_parts(call: &Call, bucket: &Bucket) -> Result<Response> {
    let number = |name| text::parse_number::<u32>(name, call.parameter(name));
    let (after, count) = (
        number("part-number-marker")?.unwrap_or(0),
        number("max-parts")?.unwrap_or(1000).min(1000) as usize,
    );
    let (upload, mut parts) = bucket
        .ask(ListParts { key: call.key(), upload: upload_id(call)?, after, count: count + 1 })
        .await?;
    let mut xml = Xml::new("ListPartsResult");
    xml.text("Bucket", &call.address.bucket)
        .text("Key", call.key())
        .text("UploadId", text::upload(upload.id));
    write_upload(&mut xml, &upload)
        .value("MaxParts", count)
        .value("IsTruncated", count > 0 && parts.len() > count);
    parts.truncate(count);
    xml.value("PartNumberMarker", after)
        .value("NextPartNumberMarker", parts.last().map_or(after, |it| it.number));
    for part in &parts {
        xml.nest("Part", |xml| {
            xml.value("PartNumber", part.number)
                .text("LastModified", text::modified(part.modified));
            xml.text("ETag", text::quoted(&hex::encode(part.md5))).value("Size", part.size);
            checksum::write(xml, upload.algorithm.and(part.checksum.as_ref()), 0)
        });
    }
    let mut response = xml.respond();
    set_abortion(response.headers_mut(), &upload);
    Ok(response)
}

pub async fn abort(call: &Call, bucket: &Bucket) -> Result<Response> {
    let date = |text| {
        text::parse_http_date(text)
            .ok_or_else(|| invalid_argument("the time to match is malformed"))
    };
    let initiated = call.headers.text("x-amz-if-match-initiated-time").map(date).transpose()?;
    bucket.ask(AbortUpload { key: call.key(), upload: upload_id(call)?, initiated }).await?;
    Ok(empty(StatusCode::NO_CONTENT))
}

/// The stored parts that the request names.
fn choose(named: &[CompletedPart], stored: &[Part], upload: &Upload) -> Result<Vec<Part>> {
    if !named.is_sorted_by(|first, second| first.part_number < second.part_number) {
        return Err(fault(
            400,
            "InvalidPartOrder",
            "The list of parts was not in ascending order.",
        ));
    }
    let find = |named: &CompletedPart| {
        let (number, etag) = named
            .part_number
            .zip(named.e_tag.as_ref())
            .ok_or_else(|| malformed_xml("a part needs its number and ETag"))?;
        let index = stored.binary_search_by_key(&i64::from(number), |part| part.number.into());
        let part = index
            .ok()
            .map(|index| &stored[index])
            .filter(|part| hex::encode(part.md5) == etag.value());
        let part = part.ok_or_else(|| of_object(ObjectError::BadPart))?;
        let sums = [
            &named.checksum_crc32,
            &named.checksum_crc32c,
            &named.checksum_crc64nvme,
            &named.checksum_sha1,
            &named.checksum_sha256,
        ];
        for (algorithm, given) in checksum::ALGORITHMS.into_iter().zip(sums) {
            let own = part
                .checksum
                .as_ref()
                .filter(|it| it.algorithm == algorithm)
                .map(|it| checksum::spell(it, 0));
            if given.as_ref().is_some_and(|given| !given.is_empty() && Some(given) != own.as_ref())
            {
                return Err(of_object(ObjectError::BadPart));
            }
            if given.is_none() && upload.algorithm == Some((algorithm, true)) {
                return Err(invalid_request(format!(
                    "part {number} lacks its {} checksum",
                    checksum::name(algorithm)
                )));
            }
        }
        Ok(part.clone())
    };
    let parts: Vec<Part> = named.iter().map(find).collect::<Result<_>>()?;
    if parts.iter().rev().skip(1).any(|part| part.size < PART_BYTES_MIN) {
        return Err(fault(400, "EntityTooSmall", "every part but the last must have 5 MiB"));
    }
    Ok(parts)
}

/// The object's checksum, checked against what the request says of the whole.
fn whole_checksum(
    headers: &HeaderMap,
    upload: &Upload,
    parts: &[Part],
) -> Result<Option<Checksum>> {
    let (given, asked_type) = (checksum::given(headers)?, is_composite(headers)?);
    let implied = given.as_ref().map_or(checksum::DEFAULT, |(algorithm, _)| *algorithm);
    let (algorithm, is_composite) = upload.algorithm.unwrap_or((implied, asked_type == Some(true)));
    if asked_type.is_some_and(|asked| asked != is_composite) {
        return Err(invalid_request(
            "x-amz-checksum-type is not the one that the upload began with",
        ));
    }
    let whole = checksum::of_parts(parts, algorithm, is_composite);
    if let Some((named, given)) = given {
        let fits = |whole: &Checksum| {
            [0, parts.len() as u32].iter().any(|count| checksum::spell(whole, *count) == given)
        };
        if named != algorithm || !whole.as_ref().is_some_and(fits) {
            return Err(checksum::mismatch(checksum::name(named)));
        }
    }
    let size =
        text::parse_number::<u64>("x-amz-mp-object-size", headers.text("x-amz-mp-object-size"))?;
    if size.is_some_and(|size| size != parts.iter().map(|part| part.size).sum::<u64>()) {
        return Err(invalid_request("x-amz-mp-object-size is not the size of the parts together"));
    }
    Ok(whole)
}

/// The ETag of an object that is made of these parts.
fn etag_of_named(named: &[CompletedPart]) -> Option<String> {
    let part = |named: &CompletedPart| {
        let mut md5 = [0; 16];
        hex::decode_to_slice(named.e_tag.as_ref()?.value(), &mut md5).ok()?;
        Some(Part::new(0, 0, md5, None))
    };
    Some(checksum::etag_of_parts(&named.iter().map(part).collect::<Option<Vec<_>>>()?))
}

pub async fn complete(call: &mut Call, bucket: &Bucket) -> Result<Response> {
    let named: CompletedMultipartUpload = xml::parse(&upload::whole_body(call, false).await?)?;
    let named = named
        .parts
        .filter(|it| !it.is_empty())
        .ok_or_else(|| malformed_xml("an upload needs a part"))?;
    let (call, id) = (&*call, upload_id(call)?);
    let completed = async {
        let (upload, stored) = bucket
            .ask(ListParts { key: call.key(), upload: id, after: 0, count: PARTS_MAX as usize })
            .await?;
        let parts = choose(&named, &stored, &upload)?;
        let (etag, checksum) =
            (checksum::etag_of_parts(&parts), whole_checksum(&call.headers, &upload, &parts)?);
        let conditions = details::conditions(&call.headers);
        let ask = CompleteUpload {
            key: call.key(),
            upload: id,
            parts,
            etag: etag.clone(),
            checksum: checksum.clone(),
            conditions,
        };
        Result::Ok((bucket.ask(ask).await?, etag, checksum))
    };
    let (stored, etag, sum) = match completed.await {
        // The client may have missed the first reply.
        Err(error) if *error.code() == S3ErrorCode::NoSuchUpload => {
            let got = get::describe(bucket, Name { key: call.key(), version: None }).await.ok();
            let got = got.filter(|it| {
                it.object.upload == Some(id)
                    && etag_of_named(&named).is_some_and(|etag| etag == it.object.summary.etag)
            });
            let got = got.ok_or(error)?;
            bucket.ask(Flush {}).await?;
            let summary = got.object.summary;
            (
                Stored { version: got.version, modified: summary.modified, expiry: got.expiry },
                summary.etag,
                summary.checksum,
            )
        }
        other => other?,
    };
    let (mut xml, address) = (Xml::new("CompleteMultipartUploadResult"), &call.address);
    xml.text("Location", format!("/{}/{}", address.bucket, text::url_encoded(&address.key)));
    xml.text("Bucket", &address.bucket).text("Key", &address.key).text("ETag", text::quoted(&etag));
    checksum::write_type(checksum::write(&mut xml, sum.as_ref(), named.len() as u32), sum.as_ref());
    let mut response = xml.respond();
    set_stored(response.headers_mut(), &stored);
    Ok(response)
}
