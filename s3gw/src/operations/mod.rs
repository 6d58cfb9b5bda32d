//! Which operation a request is, and what right it needs.

mod acl;
mod buckets;
mod copy;
mod delete;
mod get;
mod lifecycle;
mod list;
mod locks;
mod multipart;
pub mod put;
mod settings;
mod tags;

use futures::FutureExt;
use hyper::Method;

use crate::call::{Call, Right};
use crate::error::{fault, invalid_request, not_implemented};
use crate::signature::Scheme;
use crate::{Response, Result, details};

/// The parameters that choose an operation, whether or not it is implemented.
pub const SUBRESOURCES: &str = "abac accelerate acl analytics attributes cors delete encryption events \
    intelligent-tiering inventory legal-hold lifecycle location logging metadataConfiguration \
    metadataInventoryTable metadataJournalTable metadataTable metrics notification object-lock \
    ownershipControls policy policyStatus publicAccessBlock renameObject replication requestPayment \
    restore retention select session tagging torrent uploadId uploads versioning versions website";

/// Empty if there is none.
fn subresource(call: &Call, only_reads: bool) -> Result<&str> {
    // A change with a flag that S3 has added since must not be taken for a plain PUT or DELETE.
    let chooses = |(name, value): &&(String, String)| {
        SUBRESOURCES.split(' ').any(|known| known == name)
            || !only_reads
                && value.is_empty()
                && !name.to_ascii_lowercase().starts_with("x-")
                && name != "versionId"
    };
    let mut found = call.address.parameters.iter().filter(chooses).map(|(name, _)| name.as_str());
    match (found.next(), found.next()) {
        (Some(first), Some(second)) => {
            Err(not_implemented(&format!("?{first} together with ?{second}")))
        }
        (first, _) => Ok(first.unwrap_or_default()),
    }
}

pub async fn perform(mut call: Call, method: &Method, scheme: Scheme) -> Result<Response> {
    let only_reads = matches!(*method, Method::GET | Method::HEAD);
    let subresource = subresource(&call, only_reads)?.to_owned();
    let (operation, has_key) =
        ((method.as_str(), subresource.as_str()), !call.address.key.is_empty());
    // Such a signature does not cover the parameters of the other operations.
    if scheme == Scheme::PresignedV2
        && !(has_key && matches!(operation.1, "" | "uploadId" | "uploads" | "tagging" | "acl"))
    {
        return Err(invalid_request(
            "this operation needs a URL that is signed with AWS4-HMAC-SHA256",
        ));
    }
    details::refuse_unsupported(&call.headers)?;
    let dates = ["if-modified-since", "if-unmodified-since"];
    if !only_reads && dates.iter().any(|name| call.headers.contains_key(*name)) {
        return Err(not_implemented("conditions on dates for a change, nor does S3: use If-Match"));
    }
    match operation {
        ("GET", "") if call.address.bucket.is_empty() => return buckets::list(&call).boxed().await,
        _ if call.address.bucket.is_empty() => return Err(unknown(operation)),
        ("PUT", "") if !has_key => return buckets::create(&mut call).boxed().await,
        _ => {}
    }
    let right = if only_reads { Right::Read } else { Right::Change };
    let (bucket, call) = (&call.open(&call.address.bucket, right).await?, &mut call);
    let is_copy = call.headers.contains_key("x-amz-copy-source");
    let work = if has_key {
        match operation {
            ("GET" | "HEAD", "") => get::object(call, bucket, method == Method::GET).boxed(),
            ("PUT", "") if call.parameter("partNumber").is_some() => {
                return Err(invalid_request("a part needs an uploadId"));
            }
            ("PUT", "") if is_copy => copy::object(call, bucket).boxed(),
            ("PUT", "") => put::object(call, bucket).boxed(),
            ("DELETE", "") => delete::object(call, bucket).boxed(),
            ("GET", "attributes") => get::attributes(call, bucket).boxed(),
            ("POST", "uploads") => multipart::create(call, bucket).boxed(),
            ("PUT", "uploadId") if is_copy => copy::part(call, bucket).boxed(),
            ("PUT", "uploadId") => put::part(call, bucket).boxed(),
            ("GET", "uploadId") => multipart::list_parts(call, bucket).boxed(),
            ("POST", "uploadId") => multipart::complete(call, bucket).boxed(),
            ("DELETE", "uploadId") => multipart::abort(call, bucket).boxed(),
            ("GET", "tagging") => tags::of_object(call, bucket).boxed(),
            ("PUT" | "DELETE", "tagging") => {
                tags::set_on_object(call, bucket, method == Method::PUT).boxed()
            }
            ("GET", "retention") => locks::retention(call, bucket).boxed(),
            ("PUT", "retention") => locks::set_retention(call, bucket).boxed(),
            ("GET", "legal-hold") => locks::legal_hold(call, bucket).boxed(),
            ("PUT", "legal-hold") => locks::set_legal_hold(call, bucket).boxed(),
            ("GET", "acl") => acl::get(call, bucket).boxed(),
            ("PUT", "acl") => acl::put(call, bucket).boxed(),
            _ => return Err(unknown(operation)),
        }
    } else {
        match operation {
            ("HEAD", "") => buckets::head(bucket).boxed(),
            ("DELETE", "") => buckets::delete(bucket).boxed(),
            ("GET", "") => list::objects(call, bucket).boxed(),
            ("GET", "versions") => list::versions(call, bucket).boxed(),
            ("GET", "uploads") => list::uploads(call, bucket).boxed(),
            ("POST", "delete") => delete::objects(call, bucket).boxed(),
            ("GET", "location") => buckets::location(bucket).boxed(),
            ("GET", "versioning") => settings::versioning(bucket).boxed(),
            ("PUT", "versioning") => settings::set_versioning(call, bucket).boxed(),
            ("GET", "object-lock") => locks::configuration(bucket).boxed(),
            ("PUT", "object-lock") => locks::configure(call, bucket).boxed(),
            ("GET", "lifecycle" | "cors" | "tagging") => {
                settings::document(bucket, operation.1).boxed()
            }
            ("DELETE", "lifecycle" | "cors" | "tagging") => {
                settings::remove(bucket, operation.1).boxed()
            }
            ("PUT", "lifecycle") => lifecycle::put(call, bucket).boxed(),
            ("PUT", "cors") => settings::set_cors(call, bucket).boxed(),
            ("PUT", "tagging") => tags::set_on_bucket(call, bucket).boxed(),
            ("GET" | "PUT" | "DELETE", "encryption") => {
                settings::encryption(call, bucket, method).boxed()
            }
            ("GET", "acl") => acl::get(call, bucket).boxed(),
            ("PUT", "acl") => acl::put(call, bucket).boxed(),
            _ => return Err(unknown(operation)),
        }
    };
    work.await
}

fn unknown((method, subresource): (&str, &str)) -> s3s::S3Error {
    match subresource {
        "" => fault(405, "MethodNotAllowed", format!("{method} is not allowed on this resource")),
        _ => not_implemented(&format!("{method} with ?{subresource}")),
    }
}
