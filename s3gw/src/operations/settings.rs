//! A bucket's versioning, CORS rules and encryption.

use coppice_objects::request::{Configure, GetDocument, GetSettings, Setting};
use coppice_objects::{Document, Versioning};
use hyper::{Method, StatusCode};
use s3s::dto::{CORSConfiguration, ServerSideEncryptionConfiguration, VersioningConfiguration};

use crate::call::{Bucket, Call, empty};
use crate::error::{fault, invalid_argument, malformed_xml, not_implemented};
use crate::xml::{self, Xml};
use crate::{Response, Result, cors};

pub async fn configure(bucket: &Bucket, setting: Setting, status: StatusCode) -> Result<Response> {
    bucket.ask(Configure { setting }).await?;
    Ok(empty(status))
}

fn status_name(versioning: Versioning) -> &'static str {
    if versioning == Versioning::Enabled { "Enabled" } else { "Suspended" }
}

pub async fn versioning(bucket: &Bucket) -> Result<Response> {
    let status = bucket.ask(GetSettings {}).await?.versioning.map(status_name);
    Ok(Xml::new("VersioningConfiguration").optional("Status", status).respond())
}

pub async fn set_versioning(call: &mut Call, bucket: &Bucket) -> Result<Response> {
    let VersioningConfiguration { mfa_delete, status } = call.xml().await?;
    if mfa_delete.is_some_and(|mfa| mfa.as_str() != "Disabled") {
        return Err(not_implemented("MFA delete"));
    }
    let missing = || fault(400, "IllegalVersioningConfigurationException", "Status is missing");
    let status = status.ok_or_else(missing)?;
    let is_named = |it: &Versioning| status.as_str() == status_name(*it);
    let versioning = [Versioning::Enabled, Versioning::Suspended].into_iter().find(is_named);
    let versioning =
        versioning.ok_or_else(|| malformed_xml("Status must be Enabled or Suspended"))?;
    configure(bucket, Setting::Versioning(versioning), StatusCode::OK).await
}

/// With the code for its absence.
fn document_of(subresource: &str) -> (Document, &'static str) {
    match subresource {
        "cors" => (Document::Cors, "NoSuchCORSConfiguration"),
        "tagging" => (Document::Tags, "NoSuchTagSet"),
        _ => (Document::Lifecycle, "NoSuchLifecycleConfiguration"),
    }
}

pub async fn document(bucket: &Bucket, subresource: &str) -> Result<Response> {
    let (document, code) = document_of(subresource);
    let absent = || fault(404, code, format!("the bucket has no {subresource} configuration"));
    bucket.ask(GetDocument { document }).await?.map(xml::respond).ok_or_else(absent)
}

pub async fn remove(bucket: &Bucket, subresource: &str) -> Result<Response> {
    let setting = match document_of(subresource).0 {
        Document::Lifecycle => Setting::Lifecycle(Vec::new(), None),
        document => Setting::Document(document, None),
    };
    configure(bucket, setting, StatusCode::NO_CONTENT).await
}

pub async fn set_cors(call: &mut Call, bucket: &Bucket) -> Result<Response> {
    let configuration: CORSConfiguration = call.xml().await?;
    cors::check(&configuration)?;
    configure(
        bucket,
        Setting::Document(Document::Cors, Some(xml::document(&configuration)?)),
        StatusCode::OK,
    )
    .await
}

/// As in S3, every bucket is encrypted with AES256, and deleting that configuration brings it back.
pub async fn encryption(call: &mut Call, bucket: &Bucket, method: &Method) -> Result<Response> {
    bucket.ask(GetSettings {}).await?;
    if method == Method::DELETE {
        return Ok(empty(StatusCode::NO_CONTENT));
    }
    if method == Method::GET {
        let mut xml = Xml::new("ServerSideEncryptionConfiguration");
        xml.nest("Rule", |xml| {
            xml.nest("ApplyServerSideEncryptionByDefault", |xml| {
                xml.text("SSEAlgorithm", "AES256")
            });
            xml.value("BucketKeyEnabled", false)
        });
        return Ok(xml.respond());
    }
    let ServerSideEncryptionConfiguration { rules } = call.xml().await?;
    for default in rules.into_iter().filter_map(|rule| rule.apply_server_side_encryption_by_default)
    {
        match (default.sse_algorithm.as_str(), default.kms_master_key_id) {
            ("AES256", None) => {}
            ("AES256", Some(_)) => return Err(invalid_argument("AES256 takes no KMSMasterKeyID")),
            ("aws:kms" | "aws:kms:dsse", _) => return Err(not_implemented("encryption with KMS")),
            _ => return Err(malformed_xml("SSEAlgorithm must be AES256")),
        }
    }
    Ok(empty(StatusCode::OK))
}
