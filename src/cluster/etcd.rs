//! The way to the catalog. Doc comments on options are help text.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use coppice_engine::Engine;
use coppice_etcd::Etcd;
use coppice_runtime::Runtime;

use crate::daemon::ServeError;

/// The namespaces of the two stores.
pub const CATALOG: &str = "catalog";
pub const PRESENCE: &str = "presence";

/// Never an option, which every user of the machine could read.
const PASSWORD_VARIABLE: &str = "COPPICE_ETCD_PASSWORD";
const COMPACTION_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Args)]
pub struct EtcdOptions {
    /// The members of the cluster's etcd; repeat it, or separate them with commas
    #[arg(long = "etcd", value_name = "URL", value_delimiter = ',')]
    endpoints: Vec<String>,
    /// The authority that signed etcd's certificate [default: the system's]
    #[arg(long, value_name = "FILE", requires = "endpoints")]
    etcd_ca: Option<PathBuf>,
    /// The certificate to show to etcd
    #[arg(long, value_name = "FILE", requires_all = ["endpoints", "etcd_key"])]
    etcd_cert: Option<PathBuf>,
    /// The key of that certificate
    #[arg(long, value_name = "FILE", requires = "etcd_cert")]
    etcd_key: Option<PathBuf>,
    /// Log in to etcd as this user
    #[arg(long, value_name = "NAME", requires = "endpoints")]
    etcd_user: Option<String>,
    /// The user's password [default: $COPPICE_ETCD_PASSWORD]
    #[arg(long, value_name = "FILE", requires = "etcd_user")]
    etcd_password_file: Option<PathBuf>,
}

impl EtcdOptions {
    pub fn is_given(&self) -> bool {
        !self.endpoints.is_empty()
    }

    pub async fn connect(&self) -> Result<Etcd, ServeError> {
        let mut options = coppice_etcd::EtcdOptions::new(self.endpoints.clone());
        options.ca = self.etcd_ca.clone();
        options.certificate_and_key = self.etcd_cert.clone().zip(self.etcd_key.clone());
        if let Some(user) = &self.etcd_user {
            options.user_and_password = Some((user.clone(), self.password()?));
        }
        Ok(Etcd::connect(options, Runtime::system()).await?)
    }

    fn password(&self) -> Result<String, ServeError> {
        let Some(path) = &self.etcd_password_file else {
            return std::env::var(PASSWORD_VARIABLE).map_err(|_| ServeError::NoPassword);
        };
        crate::daemon::read_secret(path)
    }
}

/// Left alone, etcd keeps every old value until it is full.
pub async fn keep_compacting(etcd: Etcd, engine: Engine) {
    loop {
        tokio::time::sleep(COMPACTION_INTERVAL).await;
        if engine.is_leader()
            && let Err(error) = etcd.compact_history().await
        {
            tracing::warn!(%error, "cannot compact etcd's history");
        }
    }
}
