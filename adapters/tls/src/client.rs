//! The calling end: kept-alive connections that carry one call at a time.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use coppice_network::{Message, Network, Role};
use coppice_runtime::Runtime;
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, BufReader, ReadBuf};
use tokio::net::{TcpStream, lookup_host};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio_rustls::TlsConnector;

use crate::frame::{self, Frame};
use crate::secrets::role_name;
use crate::{SOCKET_BUFFER_BYTES, Secrets};

type Connection = Box<tokio_rustls::client::TlsStream<BufReader<TcpStream>>>;
type Pools = Mutex<BTreeMap<(Role, String), Arc<Pool>>>;

#[derive(Clone, Copy, Debug)]
pub struct PoolLimits {
    /// For each address. Further calls wait their turn.
    pub connections_max: usize,
    /// An unused connection is closed after between one and two of these.
    pub idle_time: Duration,
}

impl Default for PoolLimits {
    fn default() -> Self {
        Self { connections_max: 128, idle_time: Duration::from_secs(20) }
    }
}

/// Makes calls as a host. They may be polled on any thread.
pub struct Client {
    connector: TlsConnector,
    runtime: Runtime,
    connections_max: usize,
    pools: Arc<Pools>,
}

struct Pool {
    turns: Arc<Semaphore>,
    /// The most recently used is last, so that those which a burst left behind grow old.
    idle: Mutex<Vec<(Connection, Instant)>>,
}

impl Client {
    pub fn new(secrets: &Secrets, runtime: Runtime, limits: PoolLimits) -> Self {
        let pools = Arc::default();
        runtime.spawn(close_idle(Arc::downgrade(&pools), limits.idle_time));
        let connector = TlsConnector::from(secrets.client.clone());
        Self { connector, runtime, connections_max: limits.connections_max, pools }
    }

    fn pool(&self, role: Role, address: &str) -> Arc<Pool> {
        let turns = || Arc::new(Semaphore::new(self.connections_max));
        let new = || Arc::new(Pool { turns: turns(), idle: Mutex::default() });
        self.pools.lock().entry((role, address.to_owned())).or_insert_with(new).clone()
    }

    /// Connects on the runtime, because a socket lives no longer than the executor that made it.
    async fn connect(
        &self,
        role: Role,
        address: &str,
        turn: OwnedSemaphorePermit,
    ) -> io::Result<(Connection, OwnedSemaphorePermit)> {
        let (connector, address) = (self.connector.clone(), address.to_owned());
        let (mut caller, outcome) = oneshot::channel();
        self.runtime.spawn(async move {
            // A look-up cannot be cancelled, so it keeps its turn even if the caller has gone.
            let found = lookup_host(address).await;
            let handshake = async {
                let socket = TcpStream::connect(&Vec::from_iter(found?)[..]).await?;
                socket.set_nodelay(true)?;
                // Otherwise the kernel keeps a dropped call's bytes for as long as a peer is frozen.
                socket.set_zero_linger()?;
                let name = ServerName::try_from(role_name(role)).map_err(io::Error::other)?;
                connector.connect(name, BufReader::with_capacity(SOCKET_BUFFER_BYTES, socket)).await
            };
            tokio::select! {
                made = handshake => drop(caller.send(made.map(|made| (Box::new(made), turn)))),
                () = caller.closed() => {}
            }
        });
        outcome.await.map_err(io::Error::other)?
    }

    async fn send(&self, role: Role, address: &str, request: &Message) -> io::Result<Message> {
        let request = Frame::new(request)?;
        let pool = self.pool(role, address);
        let turn = pool.turns.clone().acquire_owned().await.map_err(io::Error::other)?;
        if let Some(connection) = pool.take() {
            match pool.exchange(connection, &request).await {
                // The peer may have closed it just now, or restarted without a word.
                Err(error) if error.kind() != ErrorKind::InvalidData => {}
                outcome => return outcome,
            }
        }
        let (connection, _turn) = self.connect(role, address, turn).await?;
        pool.exchange(connection, &request).await
    }
}

#[async_trait]
impl Network for Client {
    async fn call(&self, role: Role, address: &str, request: Message) -> io::Result<Message> {
        let outcome = self.send(role, address, &request).await;
        outcome.map_err(|error| io::Error::new(error.kind(), format!("{address}: {error}")))
    }
}

impl Pool {
    fn take(&self) -> Option<Connection> {
        loop {
            let (mut connection, _) = self.idle.lock().pop()?;
            // Between calls a peer sends nothing but the end of the connection.
            let mut context = Context::from_waker(Waker::noop());
            let read =
                Pin::new(&mut connection).poll_read(&mut context, &mut ReadBuf::new(&mut [0]));
            if read.is_pending() {
                return Some(connection);
            }
        }
    }

    /// The connection comes back to the pool only with its call finished.
    async fn exchange(
        &self,
        mut connection: Connection,
        request: &Frame<'_>,
    ) -> io::Result<Message> {
        request.write(&mut connection).await?;
        let reply = frame::read(&mut connection).await?;
        self.idle.lock().push((connection, Instant::now()));
        Ok(reply)
    }
}

async fn close_idle(pools: Weak<Pools>, idle_time: Duration) {
    loop {
        tokio::time::sleep(idle_time).await;
        let Some(pools) = pools.upgrade() else { return };
        pools.lock().retain(|_, pool| {
            let in_use = Arc::strong_count(pool) > 1 || Arc::strong_count(&pool.turns) > 1;
            let mut idle = pool.idle.lock();
            idle.retain(|(_, since)| since.elapsed() < idle_time);
            in_use || !idle.is_empty()
        });
    }
}
