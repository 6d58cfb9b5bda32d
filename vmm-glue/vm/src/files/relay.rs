//! A server's side of its port: it makes the guest's kernel look like a local `/dev/fuse`.

use std::collections::HashSet;
use std::io::{self, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use coppice_agent::files::{Offer, Request, TRANSFER_BYTES_MAX, serial_of};
use coppice_agent::{Frame, Kind, PAYLOAD_BYTES_MAX};
use parking_lot::{Condvar, Mutex};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

/// Far more than an honest guest has under way.
const REQUESTS_MAX: usize = 1 << 16;
/// Where a reply to INIT has `max_write`.
const MAX_WRITE_OFFSET: usize = 36;

pub struct Relay {
    port: UnixStream,
    /// The other end of the file system's device.
    device: OwnedFd,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    unanswered: HashSet<u64>,
    init_serial: Option<u64>,
    is_awake: bool,
    has_failed: bool,
}

impl Relay {
    /// Also gives the device for the file system to serve.
    pub fn new(port: UnixStream) -> io::Result<(Arc<Self>, OwnedFd)> {
        let (device, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let (state, changed) = Default::default();
        Ok((Arc::new(Self { port, device, state, changed }), theirs))
    }

    /// Returns when the guest has gone or the file system has ended. `sync` makes durable all that
    /// the file system has answered.
    pub fn run(
        self: Arc<Self>,
        offer: &Offer,
        mut sync: impl FnMut() -> io::Result<()>,
    ) -> io::Result<()> {
        let replies = self.clone();
        std::thread::Builder::new().spawn(move || {
            let _ = replies.pass_replies();
            replies.state.lock().has_failed = true;
            replies.changed.notify_all();
            let _ = replies.port.shutdown(std::net::Shutdown::Both);
        })?;
        let mut reader = BufReader::with_capacity(PAYLOAD_BYTES_MAX, &self.port);
        while let Ok(Frame { kind, payload, .. }) = Frame::read(&mut reader) {
            match kind {
                Kind::Input if !self.state.lock().is_awake => {
                    return Err(io::Error::other("the guest sent a request during a hold"));
                }
                Kind::Input => self.pass_request(&payload)?,
                Kind::Hold => {
                    let is_busy =
                        |state: &mut State| !state.unanswered.is_empty() && !state.has_failed;
                    self.changed.wait_while(&mut self.state.lock(), is_busy);
                    sync()?;
                    self.announce(Kind::Hold, Vec::new())?;
                }
                _ => self.announce(Kind::Hello, offer.encode())?,
            }
        }
        Ok(())
    }

    fn announce(&self, kind: Kind, payload: Vec<u8>) -> io::Result<()> {
        let mut state = self.state.lock();
        state.is_awake = kind == Kind::Hello;
        self.changed.notify_all();
        (&self.port).write_all(&Frame { kind, channel: 0, payload }.encode())
    }

    fn pass_request(&self, message: &[u8]) -> io::Result<()> {
        let (request, serial) = (Request::of(message), serial_of(message));
        if matches!(request, Request::Init | Request::Other) {
            let mut state = self.state.lock();
            if state.unanswered.len() == REQUESTS_MAX {
                return Err(io::Error::other("the guest has too many requests under way"));
            }
            state.unanswered.insert(serial);
            state.init_serial = state.init_serial.or((request == Request::Init).then_some(serial));
        }
        Ok(rustix::io::write(&self.device, message).map(drop)?)
    }

    fn pass_replies(&self) -> io::Result<()> {
        let mut buffer = vec![0; PAYLOAD_BYTES_MAX];
        loop {
            let length = rustix::io::retry_on_intr(|| rustix::io::read(&self.device, &mut buffer))?;
            if length == 0 {
                return Ok(());
            }
            let (mut payload, mut state) = (buffer[..length].to_vec(), self.state.lock());
            self.changed.wait_while(&mut state, |state| !state.is_awake);
            let serial = serial_of(&payload);
            if state.init_serial == Some(serial)
                && let Some(field) = payload.get_mut(MAX_WRITE_OFFSET..MAX_WRITE_OFFSET + 4)
            {
                field.copy_from_slice(&TRANSFER_BYTES_MAX.to_le_bytes());
            }
            (&self.port).write_all(&Frame { kind: Kind::Output, channel: 0, payload }.encode())?;
            state.unanswered.remove(&serial);
            self.changed.notify_all();
        }
    }
}
