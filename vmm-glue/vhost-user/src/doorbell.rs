//! A ring's two eventfds. The front end may send any kind of file in their place.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{OFlags, fcntl_getfl};

use crate::fault::Fault;

/// The driver's signal that there are new requests.
pub(crate) struct Kick(File);

impl Kick {
    pub fn new(file: File) -> Result<Self, Fault> {
        rustix::io::ioctl_fionbio(&file, true)?;
        Ok(Self(file))
    }

    pub fn watch(&self) -> PollFd<'_> {
        PollFd::new(&self.0, PollFlags::IN)
    }

    pub fn clear(&self) -> Result<(), Fault> {
        match (&self.0).read(&mut [0; 8]) {
            Ok(0) => Err(Fault::KickClosed),
            Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error.into()),
            _ => Ok(()),
        }
    }
}

/// Our signal that there are new completions.
pub(crate) struct Call {
    file: File,
    /// The flag is shared with the front end, which may count on its reads blocking.
    may_block: bool,
}

impl Call {
    pub fn new(file: File) -> Result<Self, Fault> {
        Ok(Self { may_block: !fcntl_getfl(&file)?.contains(OFlags::NONBLOCK), file })
    }

    /// A file that is full has a signal pending already, and one that fails has no listener.
    pub fn ring(&self) {
        let has_room = || {
            let mut watched = [PollFd::new(&self.file, PollFlags::OUT)];
            rustix::io::retry_on_intr(|| poll(&mut watched, Some(&Timespec::default()))) == Ok(1)
        };
        if !self.may_block || has_room() {
            let _ = (&self.file).write(&1u64.to_ne_bytes());
        }
    }
}
