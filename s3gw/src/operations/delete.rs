//! DeleteObject and DeleteObjects.

use coppice_objects::request::{Conditions, Delete, Name, Removal};
use hyper::StatusCode;
use s3s::dto::{self, ObjectIdentifier};

use crate::call::{Bucket, Call, empty};
use crate::error::{invalid_argument, malformed_xml, of_object};
use crate::text::{self, Headers};
use crate::xml::Xml;
use crate::{Response, Result, details};

const KEYS_MAX: usize = 1000;

pub async fn object(call: &Call, bucket: &Bucket) -> Result<Response> {
    let (name, headers) = (call.name()?, &call.headers);
    let date = |text| {
        text::parse_http_date(text)
            .ok_or_else(|| invalid_argument("the time to match is malformed"))
    };
    let conditions = Conditions {
        size: text::parse_number("x-amz-if-match-size", headers.text("x-amz-if-match-size"))?,
        modified: headers.text("x-amz-if-match-last-modified-time").map(date).transpose()?,
        ..details::conditions(headers)
    };
    let (version, removals) = (name.version, vec![Removal { name, conditions }]);
    let mut response = empty(StatusCode::NO_CONTENT);
    for outcome in
        bucket.ask(Delete { removals, bypasses_governance: call.bypasses_governance() }).await?
    {
        let marker = outcome.map_err(of_object)?.marker;
        response.headers_mut().set_version(version.or(marker));
        if marker.is_some() {
            response.headers_mut().set("x-amz-delete-marker", "true");
        }
    }
    Ok(response)
}

fn removal(object: &ObjectIdentifier) -> Result<Removal> {
    let version = object
        .version_id
        .as_deref()
        .filter(|id| !id.is_empty())
        .map(text::parse_version)
        .transpose()?;
    let conditions = Conditions {
        matches: object.e_tag.as_ref().map(|etag| vec![etag.value().to_owned()]),
        matches_none: None,
        size: object.size.map(i64::cast_unsigned),
        modified: object.last_modified_time.clone().map(text::time_of),
    };
    Ok(Removal { name: Name { key: object.key.clone(), version }, conditions })
}

pub async fn objects(call: &mut Call, bucket: &Bucket) -> Result<Response> {
    let dto::Delete { objects, quiet } = call.xml().await?;
    if !(1..=KEYS_MAX).contains(&objects.len()) {
        return Err(malformed_xml("one request may delete 1 to 1000 keys"));
    }
    let removals = objects.iter().flat_map(removal).collect();
    let outcomes =
        bucket.ask(Delete { removals, bypasses_governance: call.bypasses_governance() }).await?;
    let (mut outcomes, mut xml) = (outcomes.into_iter(), Xml::new("DeleteResult"));
    for object in &objects {
        let outcome = removal(object).and_then(|_| outcomes.next().transpose().map_err(of_object));
        let (key, version) = (&object.key, object.version_id.as_ref());
        match outcome.map(|removed| removed.and_then(|removed| removed.marker)) {
            Ok(_) if quiet == Some(true) => &mut xml,
            Ok(marker) => xml.nest("Deleted", |xml| {
                xml.text("Key", key).optional("VersionId", version);
                xml.optional("DeleteMarker", marker.map(|_| "true"));
                xml.optional("DeleteMarkerVersionId", marker.map(text::version))
            }),
            Err(error) => xml.nest("Error", |xml| {
                xml.text("Key", key).optional("VersionId", version);
                xml.text("Code", error.code().as_str()).optional("Message", error.message())
            }),
        };
    }
    Ok(xml.respond())
}
