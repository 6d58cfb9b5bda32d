//! The life of a `coppice serve` process.

use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use axum::serve::ListenerExt;
use coppice_engine::{EmbeddedOptions, Engine};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing::level_filters::LevelFilter;

use super::Host;
use crate::api::{self, ApiError};
use crate::signals::StopSignals;
use crate::socket::{self, BindError, Bound};

/// How long a stopping host waits for clients to take the rest of their replies.
const REPLY_TIME_MAX: Duration = Duration::from_secs(2);
/// How long it then waits for changes that are under way.
const HANDLER_TIME_MAX: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    #[error(transparent)]
    Engine(#[from] coppice_engine::Error),
    #[error(transparent)]
    Recovery(#[from] ApiError),
    #[error(transparent)]
    Socket(#[from] BindError),
    #[error("cannot run the host: {0}")]
    Io(#[from] io::Error),
}

/// Runs a host until SIGTERM or SIGINT.
pub fn serve(
    directory: &Path,
    options: EmbeddedOptions,
    log_level: LevelFilter,
    json: bool,
) -> Result<(), ServeError> {
    let logger = tracing_subscriber::fmt().with_writer(io::stderr).with_max_level(log_level);
    // Reporting a failed log write would panic when standard error is closed or its disk is full.
    logger.log_internal_errors(false).init();
    // Every attachment, connection and open segment takes a descriptor.
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(run(directory, options, json));
    // RocksDB aborts if the process exits while another thread is still closing it.
    runtime.shutdown_timeout(HANDLER_TIME_MAX);
    outcome
}

async fn run(directory: &Path, options: EmbeddedOptions, json: bool) -> Result<(), ServeError> {
    let mut signals = StopSignals::listen()?;
    // This takes the directory's lock, so a second host never touches the first one's sockets.
    let engine = Engine::open_embedded(&std::path::absolute(directory)?, options).await?;
    let served = async {
        let host = Host::open(engine.clone(), directory.canonicalize()?).await?;
        let served = answer_requests(&host, &mut signals, json).await;
        host.0.attachments.stop().await;
        served
    };
    let served = served.await;
    engine.shutdown().await?;
    tracing::info!("stopped");
    served
}

async fn answer_requests(
    host: &Host,
    signals: &mut StopSignals,
    json: bool,
) -> Result<(), ServeError> {
    let path = host.directory().join(api::SOCKET_NAME);
    let (listener, socket) = Bound::new(&path)?;
    listener.set_nonblocking(true)?;
    let listener =
        tokio::net::UnixListener::from_std(listener)?.tap_io(|stream| socket::widen(stream));
    let server = axum::serve(listener, crate::server::router(host.clone()).into_make_service());
    let server = server.with_graceful_shutdown(host.stopping().clone().cancelled_owned());
    let server = tokio::spawn(server.into_future());
    announce(&path, json);

    signals.next().await;
    tracing::info!("stopping");
    drop(socket);
    host.stopping().cancel();
    if tokio::time::timeout(REPLY_TIME_MAX, server).await.is_err() {
        tracing::warn!("cutting off clients that have not finished");
    }
    host.tasks().close();
    if tokio::time::timeout(HANDLER_TIME_MAX, host.tasks().wait()).await.is_err() {
        tracing::warn!("abandoning requests that have not finished");
    }
    Ok(())
}

fn announce(socket: &Path, json: bool) {
    tracing::info!(socket = %socket.display(), "serving");
    let line = match json {
        true => {
            serde_json::json!({ "ready": true, "socket": socket.to_string_lossy() }).to_string()
        }
        false => format!("ready {}", socket.display()),
    };
    if let Err(error) = writeln!(io::stdout(), "{line}") {
        tracing::warn!(%error, "cannot write to standard output");
    }
}
