//! Access control lists, of which there is one: the owner has full control.

use coppice_objects::VersionId;
use coppice_objects::request::GetSettings;
use hyper::StatusCode;
use s3s::dto::{AccessControlPolicy, Grant};

use super::get;
use crate::call::{Bucket, Call, empty, require_owner};
use crate::error::{fault, not_implemented};
use crate::text::Headers;
use crate::xml::{self, OWNER, Xml};
use crate::{Response, Result, upload};

const GRANTEE: &str =
    r#"Grantee xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance" xsi:type="CanonicalUser""#;

/// Returns the version that the request is about, if there is one.
async fn require_subject(call: &Call, bucket: &Bucket) -> Result<Option<VersionId>> {
    if call.address.key.is_empty() {
        bucket.ask(GetSettings {}).await.map(|_| None)
    } else {
        Ok(get::describe(bucket, call.name()?).await?.version)
    }
}

pub async fn get(call: &Call, bucket: &Bucket) -> Result<Response> {
    let version = require_subject(call, bucket).await?;
    let mut xml = Xml::new("AccessControlPolicy");
    xml.owner("Owner").nest("AccessControlList", |xml| {
        xml.nest("Grant", |xml| xml.owner(GRANTEE).text("Permission", "FULL_CONTROL"))
    });
    let mut response = xml.respond();
    response.headers_mut().set_version(version);
    Ok(response)
}

/// Headers that ask for another list have been refused by now.
pub async fn put(call: &mut Call, bucket: &Bucket) -> Result<Response> {
    require_subject(call, bucket).await?;
    let body = upload::whole_body(call, true).await?;
    if body.is_empty() {
        let is_given = ["x-amz-acl", "x-amz-grant-full-control"]
            .iter()
            .any(|name| call.headers.contains_key(*name));
        let missing =
            || fault(400, "MissingSecurityHeader", "the request has no access control list");
        return is_given.then(|| empty(StatusCode::OK)).ok_or_else(missing);
    }
    let policy: AccessControlPolicy = xml::parse(&body)
        .map_err(|error| fault(400, "MalformedACLError", error.message().unwrap_or_default()))?;
    require_owner(policy.owner.as_ref().and_then(|owner| owner.id.as_deref()))?;
    let is_the_owners = |grant: &Grant| {
        grant.grantee.as_ref().is_some_and(|grantee| grantee.id.as_deref() == Some(OWNER))
            && grant
                .permission
                .as_ref()
                .is_some_and(|permission| permission.as_str() == "FULL_CONTROL")
    };
    match policy.grants {
        Some(grants) if !grants.is_empty() && grants.iter().all(is_the_owners) => {
            Ok(empty(StatusCode::OK))
        }
        _ => Err(not_implemented("grants other than the owner's full control: use tokens")),
    }
}
