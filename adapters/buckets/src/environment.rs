//! Credentials as a user's shell has them.

use coppice_bucket::{Credentials, Provider};

pub(crate) const S3_KEY_ID: &str = "AWS_ACCESS_KEY_ID";
pub(crate) const S3_SECRET: &str = "AWS_SECRET_ACCESS_KEY";
pub(crate) const S3_SESSION: &str = "AWS_SESSION_TOKEN";
pub(crate) const S3_REGION: &str = "AWS_REGION";
pub(crate) const GCS_KEY: &str = "GOOGLE_SERVICE_ACCOUNT_KEY";
pub(crate) const GCS_TOKEN: &str = "GOOGLE_BEARER_TOKEN";
pub(crate) const AZURE_ACCOUNT: &str = "AZURE_STORAGE_ACCOUNT_NAME";
const GCS_KEY_FILE: &str = "GOOGLE_APPLICATION_CREDENTIALS";
const AZURE_CONNECTION: &str = "AZURE_STORAGE_CONNECTION_STRING";
const ENDPOINT: &str = "endpoint";

/// Each setting with the names that it is read from, the best first.
type Names = &'static [(&'static str, &'static [&'static str])];

const S3: Names = &[
    (S3_KEY_ID, &[]),
    (S3_SECRET, &[]),
    (S3_SESSION, &[]),
    (S3_REGION, &["AWS_DEFAULT_REGION"]),
    (ENDPOINT, &["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"]),
];
const GCS: Names = &[(GCS_KEY, &[]), (GCS_TOKEN, &[]), (ENDPOINT, &["STORAGE_EMULATOR_HOST"])];
/// Those in mixed case are the fields of a connection string.
pub(crate) const AZURE: Names = &[
    (AZURE_ACCOUNT, &["AZURE_STORAGE_ACCOUNT", "AccountName"]),
    ("AZURE_STORAGE_ACCOUNT_KEY", &["AZURE_STORAGE_KEY", "AZURE_STORAGE_ACCESS_KEY", "AccountKey"]),
    ("AZURE_STORAGE_SAS_TOKEN", &["AZURE_STORAGE_SAS_KEY", "SharedAccessSignature"]),
    ("AZURE_CLIENT_ID", &[]),
    ("AZURE_CLIENT_SECRET", &[]),
    ("AZURE_TENANT_ID", &[]),
    (ENDPOINT, &["AZURE_STORAGE_ENDPOINT", "BlobEndpoint"]),
];

#[derive(Debug, thiserror::Error)]
#[error("cannot read {path}, which {GCS_KEY_FILE} names: {cause}")]
pub struct EnvironmentError {
    path: String,
    cause: std::io::Error,
}

/// The credentials, and the endpoint if the environment names one. For the host's role, no secret
/// is taken.
pub fn read_environment(
    provider: Provider,
    uses_host_role: bool,
) -> Result<(Credentials, Option<String>), EnvironmentError> {
    let connection = std::env::var(AZURE_CONNECTION).unwrap_or_default();
    let read = |name: &str| {
        let field =
            || connection.split(';').find_map(|it| it.trim().strip_prefix(name)?.strip_prefix('='));
        let value = std::env::var(name).ok().or_else(|| field().map(Into::into))?;
        Some(value.trim().to_owned()).filter(|value| !value.is_empty())
    };
    let names = match provider {
        Provider::S3 => S3,
        Provider::Gcs => GCS,
        Provider::Azure => AZURE,
    };
    let mut credentials = Credentials { uses_host_role, ..Credentials::default() };
    for (name, others) in names {
        let is_wanted = !uses_host_role || [S3_REGION, AZURE_ACCOUNT, ENDPOINT].contains(name);
        let mut sources = [name].into_iter().filter(|name| **name != ENDPOINT).chain(*others);
        let value = sources.find_map(|name| read(name)).filter(|_| is_wanted);
        credentials.variables.extend(value.map(|value| ((*name).to_owned(), value)));
    }
    if let Some(path) = read(GCS_KEY_FILE).filter(|_| provider == Provider::Gcs && !uses_host_role)
    {
        let key =
            std::fs::read_to_string(&path).map_err(|cause| EnvironmentError { path, cause })?;
        credentials.variables.insert(GCS_KEY.into(), key.trim_start_matches('\u{feff}').into());
    }
    let endpoint = credentials.variables.remove(ENDPOINT);
    Ok((credentials, endpoint))
}
