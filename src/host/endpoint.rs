//! Where an attachment listens, and the front end that answers there.

use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use coppice_engine::{Attachment, BlockVolume, BootDisk, Engine, HostId};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::api::{self, ApiError, AttachmentState, Code, Protocol, Reference};
use crate::monitor::Metered;
use crate::socket::{self, Bound};

/// The catalog keeps it as `PROTOCOL:PATH`. On TCP, `VOLUME/TOKEN-ID` stands for the path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub protocol: Protocol,
    pub socket: PathBuf,
}

impl Endpoint {
    pub fn parse(stored: &str) -> Result<Self, ApiError> {
        let known = stored.split_once(':').and_then(|(name, socket)| {
            let protocol = Protocol::ALL.into_iter().find(|protocol| protocol.name() == name)?;
            Some(Self { protocol, socket: socket.into() })
        });
        known.ok_or_else(|| {
            let message = format!("a newer version made the attachment {stored}: upgrade coppice");
            ApiError::new(Code::Invalid, message)
        })
    }

    /// Fails, having changed nothing, if a front end cannot be put here.
    pub fn claim(&self) -> Result<Place, ApiError> {
        let path = &self.socket;
        Ok(match self.protocol {
            Protocol::Nbd => Place::Nbd(Bound::new(path)?),
            Protocol::VhostUser => Place::VhostUser(Bound::new(path)?),
            Protocol::File => {
                coppice_disk_file::check_place(path).map(|()| Place::File(path.clone()))?
            }
            Protocol::NbdTcp => Place::Tcp,
        })
    }

    /// Removes what a front end has left here. Whatever else is at the path by now is not ours.
    pub fn remove_stale(&self) {
        match self.protocol {
            Protocol::Nbd | Protocol::VhostUser => drop(socket::remove_stale(&self.socket)),
            Protocol::File => drop(coppice_disk_file::remove_stale(&self.socket)),
            Protocol::NbdTcp => {}
        }
    }

    pub fn describe(&self, record: &Attachment, state: AttachmentState) -> api::Attachment {
        api::Attachment {
            reference: record.reference.clone(),
            host: Some(record.host).filter(|host| *host != HostId::SOLE),
            protocol: self.protocol,
            socket: self.socket.clone(),
            read_only: record.read_only,
            state,
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.protocol.name(), self.socket.display())
    }
}

/// The one spelling of a socket's path, so that two attachments cannot share it by an alias.
pub fn resolve_socket(socket: &Path) -> Result<PathBuf, ApiError> {
    let invalid = |cause: &dyn fmt::Display| {
        ApiError::new(Code::Invalid, format!("cannot attach at {}: {cause}", socket.display()))
    };
    let names_a_file = socket.is_absolute() && !socket.as_os_str().as_bytes().ends_with(b"/");
    let parts = socket.parent().zip(socket.file_name()).filter(|_| names_a_file);
    let (parent, name) =
        parts.ok_or_else(|| invalid(&"give an absolute path that ends in a name"))?;
    let parent = parent.canonicalize();
    let parent = parent.map_err(|error| invalid(&format!("{error}; make its directory first")))?;
    let resolved = parent.join(name);
    resolved.to_str().ok_or_else(|| invalid(&"choose a path that is valid UTF-8"))?;
    Ok(resolved)
}

/// Where a front end is about to start.
pub enum Place {
    Nbd((UnixListener, Bound)),
    VhostUser((UnixListener, Bound)),
    File(PathBuf),
    Tcp,
}

pub struct FrontEnd {
    socket: Option<Bound>,
    pub volume: BlockVolume,
    /// The same, as the server sees it.
    pub disk: Arc<BootDisk>,
    server: Server,
}

enum Server {
    Nbd(coppice_nbd::Server),
    VhostUser(coppice_vhost_user::Server),
    File(coppice_disk_file::Server<Metered<BootDisk>>),
    Tcp(TcpClients),
}

/// The connections to `--nbd` that share an attachment.
#[derive(Default)]
pub struct TcpClients {
    pub recall: CancellationToken,
    pub present: TaskTracker,
}

impl FrontEnd {
    pub fn start(
        engine: &Engine,
        reference: &Reference,
        place: Place,
        volume: BlockVolume,
    ) -> Result<Self, ApiError> {
        let disk = Arc::new(BootDisk::new(volume.clone()));
        let account = volume.account();
        let buffers = engine.buffers().for_tenant(Some(account.founder())).paced(account.clone());
        let (name, device) = (reference.to_string(), |kind| Metered::new(kind, disk.clone()));
        let (socket, server) = match place {
            Place::Nbd((listener, socket)) => {
                let server = coppice_nbd::Server::start(listener, &name, device("nbd"), buffers);
                (Some(socket), server.map(Server::Nbd))
            }
            Place::VhostUser((listener, socket)) => {
                let server = coppice_vhost_user::Server::start(
                    listener,
                    &name,
                    device("vhost-user"),
                    buffers,
                );
                (Some(socket), server.map(Server::VhostUser))
            }
            Place::File(path) => {
                let server =
                    coppice_disk_file::Server::start(&path, &name, device("file"), buffers)?;
                (None, Ok(Server::File(server)))
            }
            Place::Tcp => return Ok(Self::for_tcp(volume)),
        };
        let server = server.map_err(|error| {
            let message = format!("cannot serve {name}: {error}; detach other volumes first");
            ApiError::new(Code::Unavailable, message)
        })?;
        Ok(Self { socket, volume, disk, server })
    }

    /// Whether its path still leads to it.
    pub fn is_in_place(&self) -> bool {
        match &self.server {
            Server::File(server) => server.is_in_place(),
            _ => self.socket.as_ref().is_some_and(Bound::is_in_place),
        }
    }

    pub fn for_tcp(volume: BlockVolume) -> Self {
        let disk = Arc::new(BootDisk::new(volume.clone()));
        Self { socket: None, volume, disk, server: Server::Tcp(TcpClients::default()) }
    }

    pub fn tcp_clients(&self) -> Option<&TcpClients> {
        if let Server::Tcp(clients) = &self.server { Some(clients) } else { None }
    }

    /// Returns when no request is running.
    pub async fn stop(self) {
        // While the listener is open, no other file can be given the inode that `Bound` looks for.
        drop(self.socket);
        match self.server {
            Server::Nbd(server) => server.stop().await,
            Server::VhostUser(server) => server.stop().await,
            Server::File(server) => server.stop().await,
            Server::Tcp(clients) => {
                clients.recall.cancel();
                clients.present.close();
                clients.present.wait().await;
            }
        }
        self.disk.end_boot().await;
    }
}
