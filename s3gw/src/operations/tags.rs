//! The tags of objects and buckets.

use coppice_objects::request::{Amend, Amendment, Setting};
use coppice_objects::{Document, Pairs};
use hyper::StatusCode;
use s3s::dto::{Tag, Tagging};

use super::{get, settings};
use crate::call::{Bucket, Call, empty};
use crate::details::{OBJECT_TAGS_MAX, tags_in_xml};
use crate::text::Headers;
use crate::{Response, Result, xml};

const BUCKET_TAGS_MAX: usize = 50;

fn document(tags: Pairs) -> Result<String> {
    let tag = |(key, value)| Tag { key: Some(key), value: Some(value) };
    xml::document(&Tagging { tag_set: tags.into_iter().map(tag).collect() })
}

pub async fn amend(
    call: &Call,
    bucket: &Bucket,
    amendment: Amendment,
    status: StatusCode,
) -> Result<Response> {
    let mut response = empty(status);
    response.headers_mut().set_version(bucket.ask(Amend { name: call.name()?, amendment }).await?);
    Ok(response)
}

pub async fn of_object(call: &Call, bucket: &Bucket) -> Result<Response> {
    let got = get::describe(bucket, call.name()?).await?;
    let mut response = xml::respond(document(got.object.details.tags)?);
    response.headers_mut().set_version(got.version);
    Ok(response)
}

pub async fn set_on_object(call: &mut Call, bucket: &Bucket, has_tags: bool) -> Result<Response> {
    let tags =
        if has_tags { tags_in_xml(call.xml().await?, OBJECT_TAGS_MAX)? } else { Pairs::new() };
    let status = if has_tags { StatusCode::OK } else { StatusCode::NO_CONTENT };
    amend(call, bucket, Amendment::Tags(tags), status).await
}

pub fn of_bucket(tagging: Tagging) -> Result<Setting> {
    let tags = tags_in_xml(tagging, BUCKET_TAGS_MAX)?;
    Ok(Setting::Document(Document::Tags, (!tags.is_empty()).then(|| document(tags)).transpose()?))
}

pub async fn set_on_bucket(call: &mut Call, bucket: &Bucket) -> Result<Response> {
    settings::configure(bucket, of_bucket(call.xml().await?)?, StatusCode::NO_CONTENT).await
}
