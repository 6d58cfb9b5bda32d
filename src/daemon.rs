//! What hosts, nodes and mounts have in common.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, ValueEnum};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use serde_json::{Map, Value};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::api::ApiError;
use crate::socket::BindError;

const EXIT_TIME_MAX: Duration = Duration::from_secs(30);

#[derive(Args, Clone, Copy)]
pub struct LogOptions {
    /// How much to log: off, error, warn, info, debug or trace
    #[arg(long = "log", env = "COPPICE_LOG", value_name = "LEVEL", default_value = "info")]
    level: LevelFilter,
    /// The form of each line of the log
    #[arg(
        long,
        env = "COPPICE_LOG_FORMAT",
        value_name = "FORMAT",
        default_value = "text",
        ignore_case = true
    )]
    log_format: LogFormat,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

impl LogOptions {
    pub const WARNINGS: Self = Self { level: LevelFilter::WARN, log_format: LogFormat::Text };

    fn start_logging(self) {
        let audit = if self.level == LevelFilter::OFF { self.level } else { LevelFilter::INFO };
        let filter = Targets::new().with_default(self.level);
        // s3s logs each refused request as an error, and signatures at the lower levels.
        let filter = filter.with_target("audit", audit).with_target("s3s", LevelFilter::OFF);
        // Reporting a failed log write would panic when standard error is closed or its disk is full.
        let lines =
            tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
        let lines = match self.log_format {
            LogFormat::Text => lines.boxed(),
            LogFormat::Json => lines.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry().with(lines).with(filter).init();
    }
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
    #[error(
        "{0} holds no token of at least {1} printable characters: `openssl rand -hex 32` makes one"
    )]
    MonitorToken(PathBuf, usize),
    #[error("cannot read {0}: {1}")]
    Read(PathBuf, io::Error),
    #[error("cannot run: {0}")]
    Io(#[from] io::Error),
}

/// Sets the process up, and runs `life` to its end.
pub fn run<E: From<io::Error>>(
    log: LogOptions,
    life: impl Future<Output = Result<(), E>>,
) -> Result<(), E> {
    log.start_logging();
    // Every attachment, connection and open segment takes a descriptor.
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }
    let runtime = tokio::runtime::Runtime::new()?;
    #[cfg(target_env = "gnu")]
    crate::allocator::tune(&runtime);
    let outcome = runtime.block_on(life);
    // RocksDB aborts if the process exits while another thread is still closing it.
    runtime.shutdown_timeout(EXIT_TIME_MAX);
    outcome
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
    tell_service_manager(NotifyState::Ready);
}

/// Does nothing unless systemd asks to be told.
pub fn tell_service_manager(state: NotifyState) {
    if let Err(error) = sd_notify::notify(false, &[state]) {
        tracing::warn!(%error, "cannot reach the service manager at NOTIFY_SOCKET");
    }
}

/// A file of one line, without what editors put around that.
pub fn read_secret(path: &Path) -> Result<String, ServeError> {
    let text = std::fs::read_to_string(path);
    let text = text.map_err(|error| ServeError::Read(path.to_owned(), error))?;
    Ok(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned())
}
