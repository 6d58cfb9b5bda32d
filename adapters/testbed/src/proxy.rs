//! A TCP proxy that delays, stalls, cuts and refuses.
//!
//! It runs on plain threads, whose sleeps are far finer than an async timer's millisecond.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::num::NonZeroU64;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

const CHUNK_BYTES: usize = 64 << 10;
const CHUNKS_IN_FLIGHT_MAX: usize = 256;
const UNAVAILABLE: &[u8] =
    b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";

pub struct Proxy {
    address: SocketAddr,
    listener: Arc<TcpListener>,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    resumed: Condvar,
}

#[derive(Default)]
struct State {
    delay: Duration,
    stalled: bool,
    refusing: bool,
    bytes_before_cut: usize,
    cuts_left: usize,
    errors_left: usize,
    accepted_count: usize,
    request_count: usize,
    links: BTreeMap<usize, Arc<Link>>,
}

struct Link {
    client: TcpStream,
    server: TcpStream,
    /// Since the client last sent anything.
    replied_bytes: Mutex<usize>,
}

impl Proxy {
    pub fn start(target: SocketAddr) -> io::Result<Self> {
        Self::start_at(SocketAddr::from(([127, 0, 0, 1], 0)), target)
    }

    pub fn start_at(address: SocketAddr, target: SocketAddr) -> io::Result<Self> {
        let listener = Arc::new(TcpListener::bind(address)?);
        let proxy = Self { address: listener.local_addr()?, listener, shared: Arc::default() };
        let (listener, shared) = (proxy.listener.clone(), proxy.shared.clone());
        thread::spawn(move || {
            while let Ok((client, _)) = listener.accept() {
                let shared = shared.clone();
                thread::spawn(move || shared.serve(client, target));
            }
        });
        Ok(proxy)
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Holds bytes back for this long in each direction, without limiting their rate.
    pub fn set_delay(&self, one_way: Duration) {
        self.shared.state.lock().delay = one_way;
    }

    /// While stalled, connections stay open and deliver nothing. No byte is lost.
    pub fn set_stalled(&self, stalled: bool) {
        self.shared.state.lock().stalled = stalled;
        self.shared.resumed.notify_all();
    }

    /// While refusing, new connections are closed at once.
    pub fn set_refusing(&self, refusing: bool) {
        self.shared.state.lock().refusing = refusing;
    }

    /// Closes every open connection.
    pub fn cut(&self) {
        self.shared.state.lock().links.values().for_each(|link| link.close());
    }

    /// Closes the connection in each of the next `count` replies that run past `after_bytes`.
    pub fn cut_replies(&self, after_bytes: usize, count: usize) {
        let mut state = self.shared.state.lock();
        (state.bytes_before_cut, state.cuts_left) = (after_bytes, count);
    }

    /// Answers the next `count` requests itself, with HTTP status 503.
    pub fn fail_requests(&self, count: usize) {
        self.shared.state.lock().errors_left = count;
    }

    /// Connections that have been passed on to the target.
    pub fn accepted_count(&self) -> usize {
        self.shared.state.lock().accepted_count
    }

    /// HTTP requests that clients have sent.
    pub fn request_count(&self) -> usize {
        self.shared.state.lock().request_count
    }

    pub fn open_count(&self) -> usize {
        self.shared.state.lock().links.len()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.set_refusing(true);
        // This ends the thread that waits in `accept`.
        rustix::net::shutdown(&*self.listener, rustix::net::Shutdown::Both).ok();
        self.cut();
        self.set_stalled(false);
    }
}

impl Link {
    fn close(&self) {
        for socket in [&self.client, &self.server] {
            socket.shutdown(Shutdown::Both).ok();
        }
    }
}

impl Shared {
    fn serve(&self, client: TcpStream, target: SocketAddr) -> io::Result<()> {
        if self.state.lock().refusing {
            return Ok(());
        }
        let server = TcpStream::connect(target)?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let link = Arc::new(Link { client, server, replied_bytes: Mutex::new(0) });
        let id = {
            let mut state = self.state.lock();
            state.accepted_count += 1;
            let id = state.accepted_count;
            state.links.insert(id, link.clone());
            id
        };
        thread::scope(|scope| {
            scope.spawn(|| self.relay(&link, &link.client, &link.server, Self::pass_request));
            self.relay(&link, &link.server, &link.client, Self::pass_reply);
        });
        self.state.lock().links.remove(&id);
        Ok(())
    }

    /// `pass` says how much of a chunk goes on. Less than all ends this direction.
    fn relay(
        &self,
        link: &Link,
        mut from: &TcpStream,
        mut to: &TcpStream,
        pass: fn(&Self, &Link, usize) -> usize,
    ) {
        let (sender, chunks) = mpsc::sync_channel::<(Instant, Vec<u8>)>(CHUNKS_IN_FLIGHT_MAX);
        thread::scope(|scope| {
            scope.spawn(move || {
                // By default the kernel may lengthen each sleep by 50 microseconds.
                rustix::thread::set_current_timer_slack(NonZeroU64::new(1)).ok();
                for (due, chunk) in chunks {
                    thread::sleep(due.saturating_duration_since(Instant::now()));
                    self.resumed.wait_while(&mut self.state.lock(), |state| state.stalled);
                    if to.write_all(&chunk).is_err() {
                        return link.close();
                    }
                }
                to.shutdown(Shutdown::Write).ok();
            });
            let mut buffer = vec![0; CHUNK_BYTES];
            while let Ok(length @ 1..) = from.read(&mut buffer) {
                let due = Instant::now() + self.state.lock().delay;
                let methods: [&[u8]; 5] = [b"GET /", b"HEAD /", b"PUT /", b"POST /", b"DELETE /"];
                if methods.iter().any(|method| buffer[..length].starts_with(method)) {
                    self.state.lock().request_count += 1;
                }
                let passed = pass(self, link, length);
                if sender.send((due, buffer[..passed].to_vec())).is_err() || passed < length {
                    break;
                }
            }
            drop(sender);
        });
    }

    fn pass_request(&self, link: &Link, length: usize) -> usize {
        *link.replied_bytes.lock() = 0;
        if !take_one(&mut self.state.lock().errors_left) {
            return length;
        }
        let mut client = &link.client;
        // Closing with the rest of the request unread would reset the connection.
        client.write_all(UNAVAILABLE).and_then(|()| io::copy(&mut client, &mut io::sink())).ok();
        0
    }

    fn pass_reply(&self, link: &Link, length: usize) -> usize {
        let (mut state, mut replied_bytes) = (self.state.lock(), link.replied_bytes.lock());
        let room = state.bytes_before_cut.saturating_sub(*replied_bytes);
        *replied_bytes += length;
        if length > room && take_one(&mut state.cuts_left) { room } else { length }
    }
}

fn take_one(left: &mut usize) -> bool {
    left.checked_sub(1).map(|rest| *left = rest).is_some()
}
