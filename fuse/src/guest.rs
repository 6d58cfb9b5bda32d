//! A mount in a virtual machine, whose kernel is reached through a relay.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering;

use coppice_mount::Session;
use fuser::{Config, SessionACL};
use tokio::runtime::Handle;

use crate::contents::NEXT_HANDLE;
use crate::dispatch::Dispatcher;
use crate::{Error, FileSystem, Options};

/// Starts the session, and serves `device` as if it were /dev/fuse until its other end closes. The
/// kernel may have had the volume from an earlier session.
pub async fn serve_guest(session: Session, device: OwnedFd, options: Options) -> Result<(), Error> {
    // The handles that are still open from that session must not be given again.
    NEXT_HANDLE.store(u64::from_le_bytes(session.runtime().random_bytes()), Ordering::Relaxed);
    let (file_system, runtime) =
        (FileSystem::new(session, options, true).await?, Handle::current());
    let serve = move || {
        let _runtime = runtime.enter();
        let dispatcher = Dispatcher::new(file_system.clone())?;
        // It waits for the kernel's first request.
        let fuse = fuser::Session::from_fd(dispatcher, device, SessionACL::All, Config::default())?;
        file_system.caches.connect(fuse.notifier(), file_system.numbering);
        fuse.run()
    };
    // It ends with an error when the relay closes, and the relay knows why.
    let started = std::thread::Builder::new().name("mount".into()).spawn(serve);
    started.map(drop).map_err(Error::Guest)
}
