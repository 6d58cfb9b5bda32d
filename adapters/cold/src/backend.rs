//! Turns a URL and the environment into a client. Nothing here makes a request.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{BackoffConfig, ClientOptions, ObjectStore, RetryConfig};
use url::Url;

use crate::ColdError;

/// Set to 1, it allows asking the cloud's metadata service for the machine's credentials.
pub const MACHINE_ROLE_SWITCH: &str = "COPPICE_COLD_STORE_MACHINE_ROLE";

/// Environment variables, by name.
pub type Environment = BTreeMap<String, String>;

type Objects = Arc<dyn ObjectStore>;

/// The client, and the path in it that the URL names.
pub(crate) fn open(url: &str, environment: &Environment) -> Result<(Objects, Path), ColdError> {
    let url = Url::parse(url).map_err(|_| ColdError::InvalidUrl)?;
    let has_extras = url.authority() != url.host_str().unwrap_or_default();
    if has_extras || url.query().is_some() || url.fragment().is_some() {
        return Err(ColdError::InvalidUrl);
    }
    let objects = match (url.scheme(), url.host_str()) {
        ("file", None) => return Ok((directory(&url)?, Path::default())),
        ("s3", Some(bucket)) => amazon(bucket, environment)?,
        ("gs", Some(bucket)) => google(bucket, environment)?,
        ("az", Some(container)) => azure(container, environment)?,
        _ => return Err(ColdError::InvalidUrl),
    };
    Ok((objects, Path::from_url_path(url.path()).map_err(|_| ColdError::InvalidUrl)?))
}

fn directory(url: &Url) -> Result<Objects, ColdError> {
    let path = url.to_file_path().map_err(|()| ColdError::InvalidUrl)?;
    // Making it would hide a mount that is missing.
    if !path.is_dir() {
        return Err(ColdError::NoDirectory(path));
    }
    Ok(Arc::new(LocalFileSystem::new_with_prefix(path)?.with_fsync(true)))
}

fn amazon(bucket: &str, environment: &Environment) -> Result<Objects, ColdError> {
    use AmazonS3ConfigKey::{AccessKeyId, DisableBulkDelete, RoleArn, WebIdentityTokenFile};
    let builder = AmazonS3Builder::new().with_client_options(client()).with_retry(retries());
    // Not every server that speaks S3 has the bulk request.
    let builder = builder.with_config(DisableBulkDelete, "true");
    let builder = configure(builder, AmazonS3Builder::with_config, "AWS_", environment);
    let has = |key| builder.get_config_value(&key).is_some();
    let found = has(AccessKeyId) || has(WebIdentityTokenFile) && has(RoleArn);
    require_credentials(found, environment, "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")?;
    Ok(Arc::new(builder.with_bucket_name(bucket).build()?))
}

fn google(bucket: &str, environment: &Environment) -> Result<Objects, ColdError> {
    use GoogleCloudStorageBuilder as Builder;
    use GoogleConfigKey::{ApplicationCredentials, BearerToken, ServiceAccount, ServiceAccountKey};
    let builder = Builder::new().with_client_options(client()).with_retry(retries());
    let builder = configure(builder, Builder::with_config, "GOOGLE_", environment);
    let keys = [ApplicationCredentials, BearerToken, ServiceAccount, ServiceAccountKey];
    let found = keys.iter().any(|key| builder.get_config_value(key).is_some());
    require_credentials(found, environment, "GOOGLE_APPLICATION_CREDENTIALS")?;
    Ok(Arc::new(builder.with_bucket_name(bucket).build()?))
}

fn azure(container: &str, environment: &Environment) -> Result<Objects, ColdError> {
    use AzureConfigKey::{
        AccessKey, AuthorityId, ClientId, ClientSecret, FederatedTokenFile, SasKey, Token,
    };
    let builder = MicrosoftAzureBuilder::new().with_client_options(client()).with_retry(retries());
    let builder = configure(builder, MicrosoftAzureBuilder::with_config, "AZURE_", environment);
    let has = |key| builder.get_config_value(&key).is_some();
    let application =
        has(ClientId) && has(AuthorityId) && (has(ClientSecret) || has(FederatedTokenFile));
    let found = has(AccessKey) || has(SasKey) || has(Token) || application;
    let usual = "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY";
    require_credentials(found, environment, usual)?;
    Ok(Arc::new(builder.with_container_name(container).build()?))
}

/// An empty variable counts as unset.
fn configure<B, K: FromStr>(
    builder: B,
    set: fn(B, K, String) -> B,
    prefix: &str,
    environment: &Environment,
) -> B {
    let variables = environment.iter().map(|(name, value)| (name, value.trim()));
    variables
        .filter(|(name, value)| name.starts_with(prefix) && !value.is_empty())
        .filter_map(|(name, value)| Some((name.to_ascii_lowercase().parse().ok()?, value)))
        .fold(builder, |builder, (key, value)| set(builder, key, value.to_owned()))
}

/// Without credentials, each client would ask the metadata service.
fn require_credentials(
    found: bool,
    environment: &Environment,
    usual_variables: &'static str,
) -> Result<(), ColdError> {
    let switch = environment.get(MACHINE_ROLE_SWITCH).map(|value| value.trim());
    if found || matches!(switch, Some("1" | "true")) {
        return Ok(());
    }
    Err(ColdError::NoCredentials(usual_variables))
}

fn client() -> ClientOptions {
    ClientOptions::new()
        // It applies only to an endpoint that the user wrote with http://.
        .with_allow_http(true)
        .with_connect_timeout(Duration::from_secs(5))
        // The wait for a reply includes the sending of a whole part.
        .with_read_timeout(Duration::from_secs(15))
        .with_timeout(Duration::from_secs(60))
}

fn retries() -> RetryConfig {
    let backoff = BackoffConfig { max_backoff: Duration::from_secs(2), ..BackoffConfig::default() };
    RetryConfig { backoff, max_retries: 4, retry_timeout: Duration::from_secs(30) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error(url: &str, variables: &[(&str, &str)]) -> Option<ColdError> {
        let variables = variables.iter().map(|&(name, value)| (name.into(), value.into()));
        open(url, &variables.collect()).err()
    }

    #[test]
    fn no_client_is_made_without_credentials() {
        let incomplete = [
            ("AWS_ACCESS_KEY_ID", " "),
            ("AWS_ROLE_ARN", "role"),
            ("AZURE_STORAGE_ACCOUNT_NAME", "account"),
            ("AZURE_CLIENT_ID", "client"),
            (MACHINE_ROLE_SWITCH, "0"),
        ];
        let complete = [
            ("AWS_ACCESS_KEY_ID", "id"),
            ("AWS_SECRET_ACCESS_KEY", "key"),
            ("GOOGLE_BEARER_TOKEN", "token"),
            ("AZURE_STORAGE_ACCOUNT_NAME", "account"),
            ("AZURE_STORAGE_ACCOUNT_KEY", "a2V5"),
        ];
        for url in ["s3://bucket", "gs://bucket/a/", "az://container/a/b"] {
            assert!(matches!(error(url, &incomplete), Some(ColdError::NoCredentials(_))), "{url}");
            assert!(error(url, &complete).is_none(), "{url}");
        }
        assert!(error("s3://bucket", &[(MACHINE_ROLE_SWITCH, "1")]).is_none());
    }

    #[test]
    fn other_urls_are_refused() {
        for url in ["", "bucket", "s3://", "s3://id:key@bucket", "az://c?sig=1", "file://a/b"] {
            assert!(matches!(error(url, &[]), Some(ColdError::InvalidUrl)), "{url}");
        }
        assert!(matches!(error("file:///dev/null", &[]), Some(ColdError::NoDirectory(_))));
    }
}
