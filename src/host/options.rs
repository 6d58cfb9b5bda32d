//! The options of `coppice serve`, and the engine that they describe. Doc comments are help text.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::Args;
use coppice_cold::ColdStore;
use coppice_engine::{ClusterOptions, ColdDisk, EmbeddedOptions, Engine, MASTER_KEY_FILE};
use coppice_network::Role;
use coppice_runtime::Runtime;
use coppice_tls::{Client, PoolLimits, Secrets};

use crate::access::TlsOptions;
use crate::cli::size;
use crate::cluster::{self, CATALOG, EtcdOptions, PRESENCE};
use crate::config;
use crate::daemon::{LogOptions, ServeError};
use crate::monitor::MonitorOptions;

#[derive(Args)]
#[command(arg = config::argument(), after_help = config::HELP)]
#[command(mut_arg("endpoints", |etcd| etcd.requires("listen").requires("secrets")))]
pub struct ServeOptions {
    /// The budget for caches and queues
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = size::parse)]
    memory: u64,
    /// The key that encrypts the data [default: master.key in the data directory, made at the first
    /// start; with --etcd, in the secrets]
    #[arg(long, value_name = "FILE")]
    master_key: Option<PathBuf>,
    /// Move sealed segments to s3://, gs:// or az:// BUCKET/PREFIX, or to file:///PATH
    #[arg(long, value_name = "URL")]
    cold_store: Option<String>,
    /// The most disk space for copies of what is on nodes, in the cold store or in buckets
    #[arg(long, value_name = "SIZE", default_value = "10G", value_parser = size::parse)]
    cache: u64,
    /// Let admins link buckets with this machine's own role, as `create --host-role` asks
    #[arg(long)]
    pub lend_role: bool,
    /// Answer the API, and other hosts, on this TCP address, as HOST:PORT
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<String>,
    /// Serve NBD on this TCP address, with exports named REF/TOKEN
    #[arg(long, value_name = "ADDR")]
    pub nbd: Option<String>,
    /// Serve file volumes as S3 buckets on this TCP address
    #[arg(long, value_name = "ADDR")]
    pub s3: Option<String>,
    /// Also take BUCKET.DOMAIN as a bucket's address. Repeat it for several
    #[arg(long, value_name = "DOMAIN", requires = "s3")]
    s3_domain: Vec<String>,
    /// Where other hosts reach this one, as HOST or HOST:PORT [default: the --listen address]
    #[arg(long, value_name = "ADDR", requires = "endpoints")]
    advertise: Option<String>,
    /// The directory with ca.crt, host.crt and host.key from `coppice cluster init`
    #[arg(long, value_name = "DIR")]
    pub secrets: Option<PathBuf>,
    #[command(flatten)]
    pub monitor: MonitorOptions,
    #[command(flatten)]
    pub tls: TlsOptions,
    #[command(flatten)]
    pub log: LogOptions,
    #[command(flatten)]
    etcd: EtcdOptions,
}

impl ServeOptions {
    pub(super) fn gateway(&self) -> coppice_s3gw::Options {
        coppice_s3gw::Options { domains: self.s3_domain.clone(), buffer_bytes: self.memory / 4 }
    }

    /// `bound` is where `--listen` has come to listen.
    pub(super) async fn open_engine(
        &self,
        directory: &Path,
        bound: Option<SocketAddr>,
    ) -> Result<Engine, ServeError> {
        let (memory_bytes, cache_bytes) = (self.memory, self.cache);
        let (master_key, cold) = (self.master_key.clone(), self.cold_disk().await?);
        if !self.etcd.is_given() {
            let options = EmbeddedOptions { memory_bytes, cache_bytes, master_key, cold };
            return Ok(Engine::open_embedded(directory, options).await?);
        }
        let (bound, secrets) =
            bound.zip(self.secrets.as_deref()).ok_or(ServeError::IncompleteCluster)?;
        let address = cluster::advertised(bound, self.advertise.as_deref())?;
        let identity = Secrets::load(secrets, Role::Host)?;
        let etcd = self.etcd.connect().await?;
        let options = ClusterOptions {
            memory_bytes,
            cache_bytes,
            master_key: master_key.unwrap_or_else(|| secrets.join(MASTER_KEY_FILE)),
            catalog: Arc::new(etcd.store(CATALOG)),
            presence: Arc::new(etcd.store(PRESENCE)),
            network: Arc::new(Client::new(&identity, Runtime::system(), PoolLimits::default())),
            address,
            cold,
        };
        let engine = Engine::open_cluster(directory, options).await?;
        tokio::spawn(cluster::keep_compacting(etcd, engine.clone()));
        Ok(engine)
    }

    async fn cold_disk(&self) -> Result<Option<ColdDisk>, ServeError> {
        let Some(url) = &self.cold_store else { return Ok(None) };
        let store = ColdStore::connect(url, Runtime::system()).await?;
        Ok(Some(Box::new(move |installation| Arc::new(store.disk(&hex::encode(installation))))))
    }
}
