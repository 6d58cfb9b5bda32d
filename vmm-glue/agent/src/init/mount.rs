//! A file volume: a FUSE mount whose requests go to a server on the host. The guest holds no
//! credential, and the mount lasts through a pause.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufReader, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex};

use coppice_agent::files::{Offer, Request, TRANSFER_BYTES_MAX, serial_of};
use coppice_agent::{Frame, Kind, PAYLOAD_BYTES_MAX};

use crate::port::Port;
use crate::{doing, lock, spawn, sys};

const NOTICES_MAX: usize = 1 << 16;

pub struct Mount {
    port: Arc<Port>,
    /// The last one that was taken up.
    offer: Option<Offer>,
    /// Kept here only during a hold.
    connection: Option<Arc<Connection>>,
    relay: Option<Relay>,
}

/// The kernel's side of a mount. Dropping it makes every use of the mount fail.
struct Connection {
    device: Arc<File>,
    /// The kernel may take a notice only after a reply that follows it, so they have a thread.
    notices: SyncSender<Vec<u8>>,
    /// What a new server must be told, by serial.
    standing: Mutex<BTreeMap<u64, Vec<u8>>>,
}

/// The threads that pass messages on.
struct Relay {
    /// Closing it asks for a hold.
    running: PipeWriter,
    /// Gives the connection back once it is held. If the server has died, it just closes.
    held: Receiver<Arc<Connection>>,
}

impl Mount {
    pub fn new(port: Port) -> Self {
        Self { port: Arc::new(port), offer: None, connection: None, relay: None }
    }

    /// Returns when every request so far is answered and durable, and the port has fallen silent.
    /// Fails, once, if the server has died.
    pub fn hold(&mut self) -> io::Result<()> {
        if let Some(Relay { running, held }) = self.relay.take() {
            drop(running);
            let lost =
                |_| io::Error::other("a mount has failed, and may have lost unsynced writes");
            self.connection = Some(held.recv().map_err(lost)?);
        }
        Ok(())
    }

    /// Mounts the volume, or goes on after a hold, with whichever server is there now.
    pub fn wake(&mut self) -> io::Result<()> {
        if self.relay.is_some() {
            return Ok(());
        }
        let held = self.connection.take();
        let offer = self.ask_for_offer().map_err(doing("reach a file volume's server"))?;
        let last = self.offer.replace(offer.clone());
        let (Some(connection), Some(last)) =
            (held, last.clone().filter(|last| last.identity == offer.identity))
        else {
            if let Some(last) = last {
                // It fails if a command has unmounted it.
                let _ = sys::unmount(&last.path, sys::MNT_DETACH);
            }
            let connection = Connection::mount(&offer);
            return self.start_relay(connection.map_err(doing(format!("mount {}", offer.path)))?);
        };
        if last.server != offer.server {
            for payload in lock(&connection.standing).values().cloned() {
                self.port.send_unless_closed(&Frame { kind: Kind::Input, channel: 0, payload })?;
            }
        }
        self.start_relay(connection)
    }

    fn ask_for_offer(&self) -> io::Result<Offer> {
        self.port.send_unless_closed(&Frame::empty(Kind::Wake, 0))?;
        // Unbuffered, since what follows is the relay's.
        let hello = Frame::read(&mut BufReader::with_capacity(1, self.port.file()))?;
        Offer::decode(&hello.payload).ok_or(io::ErrorKind::InvalidData.into())
    }

    fn start_relay(&mut self, connection: Arc<Connection>) -> io::Result<()> {
        let ((stop, running), (give_back, held)) = (io::pipe()?, mpsc::channel());
        // Closed when the replies end, which ends the requests too.
        let (lost, replying) = io::pipe()?;
        let (port, requests) = (self.port.clone(), connection.clone());
        spawn(move || drop(requests.pass_requests(&port, &stop, &lost)))?;
        let port = self.port.clone();
        spawn(move || {
            if connection.pass_replies(&port).is_ok() {
                let _ = give_back.send(connection);
            }
            drop(replying);
        })?;
        self.relay = Some(Relay { running, held });
        Ok(())
    }
}

impl Connection {
    fn mount(offer: &Offer) -> io::Result<Arc<Self>> {
        let mut options = File::options();
        let device =
            options.read(true).write(true).custom_flags(sys::O_NONBLOCK).open("/dev/fuse")?;
        let options = format!(
            "fd={},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions,\
             max_read={TRANSFER_BYTES_MAX}",
            device.as_raw_fd()
        );
        fs::create_dir_all(&offer.path)?;
        // As on any machine, whoever can write to the volume must not be able to plant a way to root.
        let flags = sys::MS_NOSUID_NODEV | if offer.read_only { sys::MS_RDONLY } else { 0 };
        sys::mount_with(&offer.volume, &offer.path, "fuse.coppice", flags, &options)?;
        let (device, (notices, queued)) = (Arc::new(device), mpsc::sync_channel(NOTICES_MAX));
        let kernel = device.clone();
        spawn(move || queued.into_iter().for_each(|notice: Vec<u8>| give(&kernel, &notice)))?;
        Ok(Arc::new(Self { device, notices, standing: Mutex::default() }))
    }

    /// Ends with a hold once `stop` closes, or without one once `lost` does.
    fn pass_requests(&self, port: &Port, stop: &PipeReader, lost: &PipeReader) -> io::Result<()> {
        let mut buffer = vec![0; PAYLOAD_BYTES_MAX];
        while let [true, false, false] = sys::wait_readable([&*self.device, stop, lost])? {
            let payload = match (&*self.device).read(&mut buffer) {
                Ok(length) => buffer[..length].to_vec(),
                // It has been unmounted.
                Err(error) if error.raw_os_error() == Some(sys::ENODEV) => break,
                // The request was withdrawn.
                Err(_) => continue,
            };
            if matches!(Request::of(&payload), Request::Init | Request::AwaitLock) {
                lock(&self.standing).insert(serial_of(&payload), payload.clone());
            }
            port.send_unless_closed(&Frame { kind: Kind::Input, channel: 0, payload })?;
        }
        if sys::wait_readable([stop, lost])? == [true, false] {
            port.send_unless_closed(&Frame::empty(Kind::Hold, 0))?;
        }
        Ok(())
    }

    /// Succeeds at the echo of a hold.
    fn pass_replies(&self, port: &Port) -> io::Result<()> {
        let mut reader = BufReader::with_capacity(PAYLOAD_BYTES_MAX, port.file());
        while let Frame { kind: Kind::Output, payload, .. } = Frame::read(&mut reader)? {
            let serial = serial_of(&payload);
            if serial == 0 {
                self.notices.send(payload).map_err(io::Error::other)?;
                continue;
            }
            let is_init = |request: &mut Vec<u8>| Request::of(request) == Request::Init;
            lock(&self.standing).retain(|other, request| *other != serial || is_init(request));
            give(&self.device, &payload);
        }
        Ok(())
    }
}

/// The kernel refuses what it no longer has a use for, such as the reply to a repeated request.
fn give(mut device: &File, message: &[u8]) {
    let _ = device.write(message);
}
