//! A file volume as a FUSE mount.
//!
//! It translates the kernel's requests for a [`Session`], and keeps the kernel's caches within that
//! session's lease. The kernel's write-back cache stays off, so a write that has returned is the
//! session's.

mod caches;
mod contents;
mod directories;
mod dispatch;
mod guest;
mod locks;
mod names;
mod place;
mod requests;
mod translate;

use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use coppice_mount::{MountError, Session, Stamp, Trust};
use coppice_posix::{FileKind, ROOT, query};
use fuser::{Config, MountOption, SessionACL, SessionUnmounter};
pub use guest::serve_guest;
pub use place::{Occupant, occupant, prepare, unmount};
use tokio::sync::watch;

use crate::caches::Caches;
use crate::dispatch::Dispatcher;
use crate::translate::Numbering;

/// Reading this attribute of the mount's root gives [`Options::control`].
pub const CONTROL_ATTRIBUTE: &str = "system.coppice.control";
const SUBTYPE: &str = "coppice";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Volume(#[from] MountError),
    #[error("the volume has no directory {0}: make it through a mount of the whole volume")]
    NoSubtree(PathBuf),
    #[error("cannot mount on {0}: {1}; give a directory that you own")]
    Place(PathBuf, #[source] io::Error),
    #[error("a volume is mounted on {0} already: unmount it, or choose another directory")]
    Taken(PathBuf),
    #[error(
        "cannot mount on {0}: {1}; it takes /dev/fuse, fusermount3 unless you are root, and for \
         --allow-other the line `user_allow_other` in /etc/fuse.conf"
    )]
    Mount(PathBuf, #[source] io::Error),
    #[error("cannot unmount {0}: {1}; close its files and leave its directories, or add --force")]
    Unmount(PathBuf, #[source] io::Error),
    #[error("cannot serve a guest: {0}")]
    Guest(#[source] io::Error),
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// What the list of mounts shows as the source.
    pub source: String,
    /// The directory of the volume that becomes the mount's root.
    pub subtree: PathBuf,
    pub read_only: bool,
    /// A checkpoint, which never changes.
    pub is_frozen: bool,
    pub allows_others: bool,
    /// How to reach the process that serves the mount.
    pub control: String,
}

/// What the handlers of all requests share.
struct FileSystem {
    session: Session,
    caches: Arc<Caches>,
    numbering: Numbering,
    options: Options,
    direct_writes_drop_pages: AtomicBool,
    is_in_guest: bool,
}

pub struct Mounted {
    unmounter: SessionUnmounter,
    has_ended: watch::Receiver<bool>,
}

impl FileSystem {
    /// Starts the session.
    async fn new(
        session: Session,
        options: Options,
        is_in_guest: bool,
    ) -> Result<Arc<Self>, Error> {
        let caches = Arc::new(Caches::new(options.read_only));
        session.start(caches.clone());
        let path = options.subtree.as_os_str().as_encoded_bytes();
        let root = match query::walk(&session, ROOT, path).await.map_err(MountError::from) {
            Ok(Some((root, FileKind::Directory))) => root,
            Ok(_) | Err(MountError::Refused(_)) => return Err(Error::NoSubtree(options.subtree)),
            Err(error) => return Err(error.into()),
        };
        caches.keep_root(root);
        let numbering = Numbering::new(root, is_in_guest);
        Ok(Arc::new(Self {
            direct_writes_drop_pages: false.into(),
            session,
            caches,
            numbering,
            options,
            is_in_guest,
        }))
    }

    /// A guest's kernel may keep nothing that can change: it hears of changes late, and its clock
    /// stands still while it is paused.
    fn trust(&self, stamp: Stamp) -> Trust {
        let is_barred = self.is_in_guest && !self.options.is_frozen;
        if is_barred { Trust::default() } else { self.session.trust(stamp) }
    }
}

/// Starts the session, and returns when the directory answers. Call [`prepare`] first.
pub async fn mount(session: Session, directory: &Path, options: Options) -> Result<Mounted, Error> {
    let mut config = Config::default();
    config.acl = if options.allows_others { SessionACL::All } else { SessionACL::Owner };
    config.mount_options = vec![
        MountOption::FSName(options.source.clone()),
        MountOption::Subtype(SUBTYPE.to_owned()),
        MountOption::DefaultPermissions,
        MountOption::NoAtime,
        // Whoever holds a token could otherwise plant a way to root on every machine that mounts.
        MountOption::NoSuid,
        MountOption::NoDev,
        if options.read_only { MountOption::RO } else { MountOption::RW },
    ];
    let file_system = FileSystem::new(session, options, false).await?;
    let start = || {
        let dispatcher = Dispatcher::new(file_system.clone())?;
        let device = dispatcher.device();
        let mut fuse = fuser::Session::new(dispatcher, directory, &config)?;
        _ = device.set(fuse.as_fd().try_clone_to_owned()?);
        file_system.caches.connect(fuse.notifier(), file_system.numbering);
        let (unmounter, (ended, has_ended)) = (fuse.unmount_callable(), watch::channel(false));
        std::thread::Builder::new().name("mount".into()).spawn(move || {
            if let Err(error) = fuse.run() {
                tracing::error!(%error, "the kernel's connection failed");
            }
            ended.send_replace(true);
        })?;
        place::widen_read_ahead(directory);
        Ok(Mounted { unmounter, has_ended })
    };
    start().map_err(|error| Error::Mount(directory.to_owned(), error))
}

impl Mounted {
    /// Returns when it is unmounted, and nobody has a file of it open.
    pub fn ended(&self) -> impl Future<Output = ()> + use<> {
        let mut has_ended = self.has_ended.clone();
        async move { _ = has_ended.wait_for(|has_ended| *has_ended).await }
    }

    /// Takes it off its directory. Files that are open go on until they are closed.
    pub fn detach(&mut self) -> io::Result<()> {
        self.unmounter.unmount()
    }
}
