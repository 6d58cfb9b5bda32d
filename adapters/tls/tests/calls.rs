//! Calls over loopback, to a node's server and to a listener built as a host builds its own.
#![allow(clippy::unwrap_used)]

use std::future::pending;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use coppice_network::{MESSAGE_BYTES_MAX, Message, Network, Role, Service};
use coppice_runtime::{Runtime, blocking::inline_permitted};
use coppice_testbed::{Proxy, unused_address};
use coppice_tls::{Client, NodeServer, PEER_PROTOCOL, PoolLimits, Secrets, serve_calls};
use futures::future::join_all;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use tempfile::TempDir;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, mpsc};
use tokio_rustls::{TlsAcceptor, TlsConnector};

struct Echo {
    begun: AtomicUsize,
    /// Holds back requests whose head is "wait".
    gate: Semaphore,
}

#[async_trait]
impl Service for Echo {
    async fn handle(&self, mut request: Message) -> Message {
        self.begun.fetch_add(1, SeqCst);
        match &request.head[..] {
            b"wait" => drop(self.gate.acquire().await),
            b"inline?" => request.head = vec![inline_permitted().into()],
            _ => {}
        }
        request
    }
}

struct Cluster {
    directory: TempDir,
    echo: Arc<Echo>,
}

impl Cluster {
    fn new() -> Self {
        let directory = TempDir::new().unwrap();
        Secrets::init(directory.path(), &["Store.example.com".into()]).unwrap();
        Self { directory, echo: Arc::new(Echo { begun: 0.into(), gate: Semaphore::new(0) }) }
    }

    fn secrets(&self, role: Role) -> Secrets {
        Secrets::load(self.directory.path(), role).unwrap()
    }

    fn client(&self, role: Role) -> Client {
        Client::new(&self.secrets(role), Runtime::system(), PoolLimits::default())
    }

    async fn node_at(&self, address: SocketAddr) -> NodeServer {
        let listener = TcpListener::bind(address).await.unwrap();
        NodeServer::start(listener, &self.secrets(Role::Node), self.echo.clone())
    }

    async fn node(&self) -> (SocketAddr, NodeServer) {
        let address = unused_address().unwrap();
        (address, self.node_at(address).await)
    }

    /// Also tells how each connection ended.
    async fn host(&self) -> (SocketAddr, mpsc::UnboundedReceiver<io::Result<()>>) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let acceptor = TlsAcceptor::from(self.secrets(Role::Host).server_config());
        let (address, echo) = (listener.local_addr().unwrap(), self.echo.clone());
        let (ended, endings) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let served =
                    async { serve_calls(acceptor.accept(socket).await?, &*echo, pending()).await };
                ended.send(served.await).ok();
            }
        });
        (address, endings)
    }
}

async fn call(client: &Client, role: Role, to: SocketAddr, head: &str) -> io::Result<Vec<u8>> {
    let request = Message { head: head.into(), body: Vec::new() };
    Ok(client.call(role, &to.to_string(), request).await?.head)
}

async fn eventually(holds: impl Fn() -> bool) {
    let wait = async {
        while !holds() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), wait).await.unwrap();
}

#[tokio::test]
async fn messages_of_every_size_come_back_whole() {
    let cluster = Cluster::new();
    let ((node, _server), (host, _)) = (cluster.node().await, cluster.host().await);
    let client = cluster.client(Role::Host);
    let bytes = Bytes::from_iter((0..MESSAGE_BYTES_MAX).map(|index| (index % 251) as u8));
    for (role, address) in [(Role::Node, node.to_string()), (Role::Host, host.to_string())] {
        for size in [0, 1, 4096, 16384, 70_000, MESSAGE_BYTES_MAX] {
            let (head, body) = (bytes[..size / 9].to_vec(), bytes.slice(size / 9..size));
            let parts = body.chunks(3000).map(|part| body.slice_ref(part)).chain([Bytes::new()]);
            let request = Message { head: head.clone(), body: parts.collect() };
            let reply = client.call(role, &address, request).await.unwrap();
            assert!(reply.head == head && reply.body.concat() == body, "{role:?} {size}");
        }
        let oversized = Message { head: vec![0], body: vec![bytes.clone()] };
        let error = client.call(role, &address, oversized).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
    }
    assert_eq!(call(&client, Role::Node, node, "inline?").await.unwrap(), [1]);
}

#[tokio::test]
async fn only_this_clusters_hosts_call_and_only_the_role_asked_for_answers() {
    let cluster = Cluster::new();
    let ((node, _server), (host, _)) = (cluster.node().await, cluster.host().await);
    for client in [cluster.client(Role::Node), Cluster::new().client(Role::Host)] {
        call(&client, Role::Node, node, "").await.unwrap_err();
        call(&client, Role::Host, host, "").await.unwrap_err();
    }
    let client = cluster.client(Role::Host);
    call(&client, Role::Host, node, "").await.unwrap_err();
    call(&client, Role::Node, host, "").await.unwrap_err();
    assert_eq!(cluster.echo.begun.load(SeqCst), 0);
}

#[tokio::test]
async fn a_user_verifies_a_host_by_name_but_makes_no_calls() {
    let cluster = Cluster::new();
    let (host, mut endings) = cluster.host().await;
    let mut roots = rustls::RootCertStore::empty();
    let authority = CertificateDer::from_pem_file(cluster.directory.path().join("ca.crt"));
    roots.add(authority.unwrap()).unwrap();
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let config = rustls::ClientConfig::builder_with_provider(provider);
    let config =
        config.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
    for name in ["localhost", "127.0.0.1", "::1", "store.example.com"] {
        for protocols in [vec![], vec![b"http/1.1".to_vec()], vec![PEER_PROTOCOL.to_vec()]] {
            let mut config = config.clone().with_no_client_auth();
            config.alpn_protocols = protocols;
            let socket = TcpStream::connect(host).await.unwrap();
            let connector = TlsConnector::from(Arc::new(config));
            let _stream = connector.connect(name.try_into().unwrap(), socket).await.unwrap();
            let refusal = endings.recv().await.unwrap().unwrap_err();
            assert_eq!(refusal.kind(), ErrorKind::PermissionDenied);
        }
    }
}

#[tokio::test]
async fn connections_are_reused_bounded_and_closed_with_a_dropped_call() {
    let cluster = Cluster::new();
    let (node, _server) = cluster.node().await;
    let proxy = Proxy::start(node).unwrap();
    let limits = PoolLimits { connections_max: 3, ..PoolLimits::default() };
    let client = Client::new(&cluster.secrets(Role::Host), Runtime::system(), limits);
    let calls = |head| join_all((0..20).map(|_| call(&client, Role::Node, proxy.address(), head)));
    assert!(calls("a").await.into_iter().all(|reply| reply.unwrap() == b"a"));
    tokio::select! {
        _ = calls("wait") => unreachable!(),
        () = eventually(|| cluster.echo.begun.load(SeqCst) == 23) => {}
    }
    assert_eq!(proxy.accepted_count(), 3);
    cluster.echo.gate.close();
    eventually(|| proxy.open_count() == 0).await;
    assert_eq!(call(&client, Role::Node, proxy.address(), "b").await.unwrap(), b"b");
}

#[tokio::test]
async fn an_idle_connection_is_closed() {
    let cluster = Cluster::new();
    let (host, mut endings) = cluster.host().await;
    let limits = PoolLimits { idle_time: Duration::from_millis(20), ..PoolLimits::default() };
    let client = Client::new(&cluster.secrets(Role::Host), Runtime::system(), limits);
    call(&client, Role::Host, host, "").await.unwrap();
    endings.recv().await.unwrap().unwrap();
}

#[tokio::test]
async fn a_restart_or_a_cut_between_calls_fails_none() {
    let cluster = Cluster::new();
    let (node, server) = cluster.node().await;
    let (client, proxy) = (cluster.client(Role::Host), Proxy::start(node).unwrap());
    call(&client, Role::Node, proxy.address(), "").await.unwrap();
    server.stop().await;
    let _server = cluster.node_at(node).await;
    call(&client, Role::Node, proxy.address(), "").await.unwrap();
    proxy.cut_replies(5, 1);
    assert_eq!(call(&client, Role::Node, proxy.address(), "a").await.unwrap(), b"a");
    assert_eq!(proxy.accepted_count(), 3);
}

#[tokio::test]
async fn stopping_waits_for_requests_but_not_for_handshakes() {
    let cluster = Cluster::new();
    let ((node, server), client) = (cluster.node().await, cluster.client(Role::Host));
    let _silent = TcpStream::connect(node).await.unwrap();
    let caller = tokio::spawn(async move { call(&client, Role::Node, node, "wait").await });
    eventually(|| cluster.echo.begun.load(SeqCst) == 1).await;
    let stopping = tokio::spawn(server.stop());
    caller.await.unwrap().unwrap_err();
    assert!(!stopping.is_finished());
    cluster.echo.gate.close();
    stopping.await.unwrap();
    assert_eq!(Arc::strong_count(&cluster.echo), 1);
}

#[tokio::test]
async fn calls_work_on_a_thread_outside_tokio() {
    let cluster = Cluster::new();
    let ((node, _server), client) = (cluster.node().await, cluster.client(Role::Host));
    let reply = coppice_testbed::outside_runtime(async move {
        call(&client, Role::Node, node, "a").await.unwrap();
        call(&client, Role::Node, node, "b").await.unwrap()
    });
    assert_eq!(reply.await, b"b");
}
