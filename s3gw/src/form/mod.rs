//! PostObject: an upload from a browser's form.

mod parser;
mod policy;

use std::sync::Arc;

use coppice_access::Visitor;
use hyper::header::HeaderName;
use hyper::{HeaderMap, StatusCode};
use parser::Form;
use policy::Fields;
use s3s::Body;

use crate::address::Address;
use crate::call::{Call, Right};
use crate::checksum::{self, Claims};
use crate::error::{fault, invalid_argument, invalid_request, of_access};
use crate::gateway::Context;
use crate::operations::put;
use crate::text::{self, Headers};
use crate::upload::{self, BODY_BYTES_MAX, Sink};
use crate::xml::{self, Xml};
use crate::{Response, Result, details};

/// It also bounds what `${filename}` can expand to.
const FILE_NAME_BYTES_MAX: usize = 255;

/// Only the fields count: no signature covers the request's own headers.
fn as_headers(fields: &Fields) -> HeaderMap {
    let mut headers = HeaderMap::new();
    for (name, value) in fields {
        if let Ok(name) = HeaderName::try_from(if name == "acl" { "x-amz-acl" } else { name }) {
            headers.set(name, value);
        }
    }
    headers
}

pub async fn post(
    context: &Arc<Context>,
    address: Address,
    headers: &HeaderMap,
    body: Body,
    visitor: &Visitor,
) -> Result<Response> {
    if !address.key.is_empty() {
        return Err(invalid_request("a form must be posted to its bucket"));
    }
    let mut form = Form::new(headers.text("content-type").unwrap_or_default(), body)?;
    let start = tokio::time::timeout(upload::CHUNK_TIME_MAX, form.fields()).await;
    let ((given, file_name), mut fields) = (start.map_err(|_| upload::too_slow())??, Fields::new());
    if file_name.len() > FILE_NAME_BYTES_MAX {
        return Err(invalid_argument("the file's name may have 255 bytes"));
    }
    for (name, value) in given {
        if fields.insert(name.clone(), value.replace("${filename}", &file_name)).is_some() {
            return Err(invalid_argument(format!("the field {name} is given twice")));
        }
    }
    fields.insert("bucket".to_owned(), address.bucket.clone());
    let key = policy::required(&fields, "key")?.to_owned();
    let grant = policy::authenticate(&context.tokens, &fields).await?;
    let sizes = policy::check(&fields, context.now())?;
    visitor.seat(&grant).await.map_err(of_access)?;

    let length =
        text::parse_number("content-length", headers.text("content-length"))?.unwrap_or(u64::MAX);
    let (context, headers) = (context.clone(), as_headers(&fields));
    let call = Call {
        context,
        grant,
        address: Address { key, ..address },
        headers,
        body: Body::empty(),
        trailers: None,
    };
    let bucket = call.open(&call.address.bucket, Right::Change).await?;
    details::refuse_unsupported(&call.headers)?;
    let (mut details, claims) =
        (details::details(&call.headers, call.context.now())?, Claims::of(&call.headers)?);
    if let Some(tags) = fields.get("tagging") {
        details.tags =
            details::tags_in_xml(xml::parse(tags.as_bytes())?, details::OBJECT_TAGS_MAX)?;
    }
    let mut sink =
        Sink::new(&bucket, call.key(), claims.algorithm.unwrap_or(checksum::DEFAULT), length)
            .await?;
    while let Some(piece) = form.next().await? {
        match sink.length + piece.len() as u64 {
            length if length > BODY_BYTES_MAX => return Err(upload::too_large()),
            length if length > *sizes.end() => {
                return Err(fault(400, "EntityTooLarge", "the policy allows no file this large"));
            }
            _ => sink.push(&piece).await?,
        }
    }
    if sink.length < *sizes.start() {
        return Err(fault(400, "EntityTooSmall", "the policy allows no file this small"));
    }
    let mut received = sink.finish().await?;
    claims.verify(&received.digests, None)?;
    let stored =
        put::store(&bucket, call.key(), &mut received, details, details::conditions(&call.headers))
            .await?;
    Ok(as_the_form_asks(put::acknowledge(&received, Some(&stored), true), &fields, &call.address))
}

fn as_the_form_asks(
    mut response: Response,
    fields: &Fields,
    Address { bucket, key, .. }: &Address,
) -> Response {
    let etag = response.headers().text("etag").unwrap_or_default().to_owned();
    let mut location = format!("/{bucket}/{}", text::url_encoded(key));
    let redirect = fields
        .get("success_action_redirect")
        .or(fields.get("redirect"))
        .filter(|url| url.contains("://"));
    *response.status_mut() =
        match (redirect, fields.get("success_action_status").map(String::as_str)) {
            (Some(url), _) => {
                let query = serde_urlencoded::to_string([
                    ("bucket", bucket),
                    ("key", key),
                    ("etag", &etag),
                ]);
                location = [
                    url.as_str(),
                    if url.contains('?') { "&" } else { "?" },
                    &query.unwrap_or_default(),
                ]
                .concat();
                StatusCode::SEE_OTHER
            }
            (None, Some("200")) => StatusCode::OK,
            (None, Some("201")) => {
                let mut xml = Xml::bare("PostResponse");
                xml.text("Location", &location)
                    .text("Bucket", bucket)
                    .text("Key", key)
                    .text("ETag", etag);
                let (parts, body) = xml.respond().into_parts();
                response.headers_mut().extend(parts.headers);
                *response.body_mut() = body;
                StatusCode::CREATED
            }
            _ => StatusCode::NO_CONTENT,
        };
    response.headers_mut().set("location", location);
    response
}
