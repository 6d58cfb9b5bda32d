//! The life of a `coppice serve` process.

use std::path::Path;
use std::time::Duration;

use axum::serve::ListenerExt;

use super::listener::Listener;
use super::{Host, ServeOptions};
use crate::access::{Certificates, Door};
use crate::api;
use crate::daemon::{self, ServeError};
use crate::monitor::{HostSubject, Monitor};
use crate::signals::StopSignals;
use crate::socket::{self, Bound};

/// How long a stopping host waits for clients to take the rest of their replies.
pub const REPLY_TIME_MAX: Duration = Duration::from_secs(2);
/// How long it then waits for changes that are under way.
const HANDLER_TIME_MAX: Duration = Duration::from_secs(30);

/// Runs a host until SIGTERM or SIGINT.
pub async fn serve(directory: &Path, options: &ServeOptions, json: bool) -> Result<(), ServeError> {
    let mut signals = StopSignals::listen()?;
    let certificates = Certificates::load(&options.tls, options.secrets.as_deref())?;
    let monitor = options.monitor.start(&certificates).await?;
    let listener = Listener::bind(options.listen.as_deref(), &certificates).await?;
    let nbd = Listener::bind(options.nbd.as_deref(), &certificates).await?;
    let s3 = Listener::bind(options.s3.as_deref(), &certificates).await?;
    let address = listener.as_ref().map(Listener::address);
    // This takes the directory's lock, so a second host never touches the first one's sockets.
    let engine = options.open_engine(&std::path::absolute(directory)?, address).await?;
    let clients = coppice_buckets::Clients { allows_host_role: options.lend_role };
    engine.connect_buckets(std::sync::Arc::new(clients));
    let served = async {
        let host = Host::open(engine.clone(), directory.canonicalize()?).await?;
        let served =
            answer_requests(&host, [listener, nbd, s3], &monitor, options, &mut signals, json)
                .await;
        host.0.attachments.stop().await;
        served
    };
    let served = served.await;
    let ended = engine.shutdown().await;
    monitor.note_stopped();
    ended?;
    tracing::info!("stopped");
    served
}

async fn answer_requests(
    host: &Host,
    [tcp, nbd, s3]: [Option<Listener>; 3],
    monitor: &Monitor,
    options: &ServeOptions,
    signals: &mut StopSignals,
    json: bool,
) -> Result<(), ServeError> {
    let path = host.directory().join(api::SOCKET_NAME);
    let (listener, socket) = Bound::new(&path)?;
    listener.set_nonblocking(true)?;
    let listener =
        tokio::net::UnixListener::from_std(listener)?.tap_io(|stream| socket::widen(stream));
    let server = axum::serve(
        listener,
        crate::server::router(host.clone(), Door::OwnersSocket).into_make_service(),
    );
    let server = server.with_graceful_shutdown(host.stopping().clone().cancelled_owned());
    let server = tokio::spawn(server.into_future());
    let mut places = vec![("socket", path.display().to_string())];
    if let Some(tcp) = tcp {
        places.push(("listen", tcp.address().to_string()));
        host.tasks().spawn(tcp.serve_api(host.clone()));
    }
    if let Some(nbd) = nbd {
        places.push(("nbd", nbd.address().to_string()));
        host.tasks().spawn(nbd.serve_nbd(host.clone()));
    }
    places.extend(monitor.place());
    if let Some(s3) = s3 {
        places.push(("s3", s3.address().to_string()));
        host.tasks().spawn(s3.serve_s3(host.clone(), options.gateway()));
    }
    // A host with no gateway of its own still owns buckets.
    let upkeep = tokio::spawn(host.engine().objects().clone().run());
    monitor.note_started(HostSubject::new(host.engine().clone(), host.directory().into()));
    daemon::announce(&places, json);

    signals.next().await;
    monitor.note_stopping();
    drop(socket);
    upkeep.abort();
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
