//! What hosts, nodes and mounts have in common.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Map, Value};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::api::ApiError;
use crate::socket::BindError;

const EXIT_TIME_MAX: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct LogOptions {
    /// How much to log: off, error, warn, info, debug or trace
    #[arg(long = "log", env = "COPPICE_LOG", value_name = "LEVEL", default_value = "info")]
    pub level: LevelFilter,
}

#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    #[error(transparent)]
    Engine(#[from] coppice_engine::Error),
    #[error(transparent)]
    Recovery(#[from] ApiError),
    #[error(transparent)]
    Socket(#[from] BindError),
    #[error(transparent)]
    Secrets(#[from] coppice_tls::SecretsError),
    #[error(transparent)]
    Etcd(#[from] coppice_etcd::EtcdError),
    #[error(transparent)]
    ColdStore(#[from] coppice_cold::ColdError),
    #[error("cannot listen on {0} ({1}): give a free address of this machine, as HOST:PORT")]
    Listen(String, io::Error),
    #[error(
        "{0} is not on loopback, so it needs TLS: give --tls-cert and --tls-key, or --secrets with \
         a directory from `coppice cluster init`"
    )]
    NeedsCertificate(String),
    #[error("cannot use {0} with that --tls-key ({1}): give a chain, leaf first, and its own key")]
    Certificate(PathBuf, rustls::Error),
    #[error(transparent)]
    Pem(#[from] crate::access::pem::PemError),
    #[error("others cannot connect to {0}: name this machine's address with --advertise")]
    Wildcard(String),
    #[error("{0:?} is no address to advertise: give HOST or HOST:PORT")]
    Advertise(String),
    #[error("--etcd needs --listen and --secrets")]
    IncompleteCluster,
    #[error("--etcd-user needs a password: give --etcd-password-file or set COPPICE_ETCD_PASSWORD")]
    NoPassword,
    #[error("cannot read {0}: {1}")]
    Read(PathBuf, io::Error),
    #[error("cannot run: {0}")]
    Io(#[from] io::Error),
}

/// Sets the process up, and runs `life` to its end.
pub fn run<E: From<io::Error>>(
    log_level: LevelFilter,
    life: impl Future<Output = Result<(), E>>,
) -> Result<(), E> {
    let logger = tracing_subscriber::fmt().with_writer(io::stderr).with_max_level(log_level);
    // Reporting a failed log write would panic when standard error is closed or its disk is full.
    let logger = logger.log_internal_errors(false).finish();
    // s3s logs each refused request as an error, and signatures at the lower levels.
    logger.with(Targets::new().with_default(log_level).with_target("s3s", LevelFilter::OFF)).init();
    // Every attachment, connection and open segment takes a descriptor.
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }
    keep_freed_buffers();
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(life);
    // RocksDB aborts if the process exits while another thread is still closing it.
    runtime.shutdown_timeout(EXIT_TIME_MAX);
    outcome
}

/// By default the allocator gives large buffers back at once, and the next one costs a page fault
/// for each 4 KiB: more than filling it.
fn keep_freed_buffers() {
    #[cfg(target_env = "gnu")]
    for (setting, bytes) in [(libc::M_MMAP_THRESHOLD, 16 << 20), (libc::M_TRIM_THRESHOLD, 24 << 20)]
    {
        // SAFETY: it only sets a number, under the allocator's own lock.
        unsafe { libc::mallopt(setting, bytes) };
    }
}

/// Prints the `ready` line, with the places where the process answers.
pub fn announce(places: &[(&str, String)], json: bool) {
    let text = Vec::from_iter(places.iter().map(|(_, place)| place.as_str())).join(" ");
    tracing::info!("serving at {text}");
    let line = if json {
        let fields = places.iter().map(|(name, place)| (name.to_string(), place.as_str().into()));
        Value::from(Map::from_iter(fields.chain([("ready".to_owned(), true.into())]))).to_string()
    } else {
        format!("ready {text}")
    };
    if let Err(error) = writeln!(io::stdout(), "{line}") {
        tracing::warn!(%error, "cannot write to standard output");
    }
}
