//! Setting up the SDK, and making sense of its errors.

use std::time::{Duration, SystemTime};

use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, future};
use aws_sdk_s3::config::retry::RetryConfig;
use aws_sdk_s3::config::timeout::TimeoutConfig;
use aws_sdk_s3::config::{
    BehaviorVersion, Credentials, Region, RequestChecksumCalculation, ResponseChecksumValidation,
    StalledStreamProtectionConfig,
};
use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_s3::{Client, Config};
use coppice_bucket::Settings;
use coppice_bucket::store::StoreError;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey, AwsCredentialProvider};

use crate::environment::{S3_KEY_ID, S3_REGION, S3_SECRET, S3_SESSION};
use crate::{by_status, refused, rest, unavailable};

/// The SDK asks again after this time. The provider under it knows when they really end.
const ROLE_TRUST: Duration = Duration::from_secs(60);

#[derive(Debug)]
struct HostRole(AwsCredentialProvider);

impl HostRole {
    fn find() -> Result<Self, StoreError> {
        use AmazonS3ConfigKey::*;
        let builder = AmazonS3Builder::from_env();
        let others = [
            AccessKeyId,
            WebIdentityTokenFile,
            ContainerCredentialsRelativeUri,
            ContainerCredentialsFullUri,
            MetadataEndpoint,
        ];
        let is_off = std::env::var("AWS_EC2_METADATA_DISABLED")
            .is_ok_and(|it| it.eq_ignore_ascii_case("true"));
        if is_off && others.iter().all(|key| builder.get_config_value(key).is_none()) {
            return Err(refused(
                "the host has no role, as AWS_EC2_METADATA_DISABLED is set for it",
            ));
        }
        let store = builder.with_retry(rest::no_retries()).with_bucket_name("any").build();
        Ok(Self(store.map_err(refused)?.credentials().clone()))
    }
}

impl ProvideCredentials for HostRole {
    fn provide_credentials<'a>(&'a self) -> future::ProvideCredentials<'a>
    where
        Self: 'a,
    {
        future::ProvideCredentials::new(async {
            let found = self.0.get_credential().await.map_err(CredentialsError::provider_error)?;
            let expiry = Some(SystemTime::now() + ROLE_TRUST);
            Ok(Credentials::new(
                &found.key_id,
                &found.secret_key,
                found.token.clone(),
                expiry,
                "host",
            ))
        })
    }
}

pub(super) fn client(settings: &Settings) -> Result<Client, StoreError> {
    let variable = |name| settings.credentials.variables.get(name).cloned();
    let mut config = Config::builder()
        .behavior_version(BehaviorVersion::latest())
        .region(Region::new(variable(S3_REGION).unwrap_or_else(|| "us-east-1".into())))
        .retry_config(RetryConfig::disabled())
        .timeout_config(TimeoutConfig::builder().connect_timeout(Duration::from_secs(5)).build())
        .stalled_stream_protection(StalledStreamProtectionConfig::disabled())
        // Many compatible stores refuse the newer checksums. The signature covers the body.
        .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
        .response_checksum_validation(ResponseChecksumValidation::WhenRequired)
        .force_path_style(settings.endpoint.is_some());
    config.set_endpoint_url(settings.endpoint.clone());
    let config = match variable(S3_KEY_ID).zip(variable(S3_SECRET)) {
        _ if settings.credentials.uses_host_role => config.credentials_provider(HostRole::find()?),
        Some((id, secret)) => config.credentials_provider(Credentials::new(
            id,
            secret,
            variable(S3_SESSION),
            None,
            "user",
        )),
        None => {
            return Err(refused(format!("set {S3_KEY_ID} and {S3_SECRET}, or add --host-role")));
        }
    };
    Ok(Client::from_conf(config.build()))
}

pub(super) fn status<E>(error: &SdkError<E>) -> Option<u16> {
    error.raw_response().map(|response| response.status().as_u16())
}

pub(super) fn fault<E: ProvideErrorMetadata + std::error::Error + 'static>(
    error: SdkError<E>,
) -> StoreError {
    let (code, message) = (error.code().unwrap_or_default(), error.message().unwrap_or_default());
    let region = error.raw_response().and_then(|it| it.headers().get("x-amz-bucket-region"));
    match (status(&error), code, region) {
        // An upload that is gone may have been completed by an attempt whose answer was lost.
        (_, "NoSuchKey" | "NoSuchVersion" | "NoSuchUpload" | "PreconditionFailed", _) => {
            StoreError::Changed
        }
        (_, "RequestTimeout" | "IncompleteBody", _) => StoreError::Unavailable(message.into()),
        (Some(301), _, Some(region)) | (_, "AuthorizationHeaderMalformed", Some(region)) => {
            refused(format!("it is in another region: set {S3_REGION}={region}"))
        }
        (Some(status), ..) if matches!(error, SdkError::ServiceError(_)) && status != 206 => {
            by_status(status, &format!("{code} {message}"))
        }
        _ if matches!(error, SdkError::ConstructionFailure(_)) => refused(unavailable(&error)),
        _ => unavailable(&error),
    }
}
