use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{self, Flock, FlockType, Pid, PidfdFlags, Signal};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::process::Child;

use crate::Error;
use crate::error::failed_to;
use crate::qemu::PID_FILE;

/// A QEMU process, held by a descriptor so that a reused pid is never mistaken for it.
pub(crate) struct Vmm {
    pid: Pid,
    handle: AsyncFd<OwnedFd>,
}

impl Vmm {
    pub fn of_child(mut child: Child) -> io::Result<Self> {
        let pid = child.id().and_then(|id| Pid::from_raw(id.cast_signed()));
        let vmm = pid.ok_or(io::ErrorKind::NotFound.into()).and_then(Self::open);
        if vmm.is_err() {
            child.start_kill()?;
        }
        tokio::spawn(async move { child.wait().await });
        vmm
    }

    /// The QEMU that works in `folder`, if one does. QEMU locks its pid file for life, so the
    /// kernel is asked who holds that lock, and the number in the file is not read.
    pub fn find(folder: &Path) -> io::Result<Option<Self>> {
        let file = match File::open(folder.join(PID_FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            result => result?,
        };
        let holder = || process::fcntl_getlk(&file, &Flock::from(FlockType::WriteLock));
        let Some(lock) = holder()? else { return Ok(None) };
        let hidden = || io::Error::other("its QEMU runs in another pid namespace");
        let vmm = Self::open(lock.pid.ok_or_else(hidden)?);
        // Had the holder died since, the descriptor could be a stranger's.
        if holder()?.is_some() { vmm.map(Some) } else { Ok(None) }
    }

    fn open(pid: Pid) -> io::Result<Self> {
        let handle = process::pidfd_open(pid, PidfdFlags::empty())?;
        // SAFETY: an `OwnedFd` keeps one descriptor open until it is dropped.
        let handle = unsafe { AsyncFd::register_with_interest(handle, Interest::READABLE) }?;
        Ok(Self { pid, handle })
    }

    pub fn pid(&self) -> u32 {
        self.pid.as_raw_pid().cast_unsigned()
    }

    /// The guest's memory, which QEMU holds as its standard input.
    pub fn memory(&self) -> Result<File, Error> {
        let memory = File::open(format!("/proc/{}/fd/0", self.pid()));
        // Had QEMU ended, the file could be a stranger's.
        if self.has_ended() {
            return Err(Error::Disconnected);
        }
        memory.map_err(failed_to("open the guest's memory"))
    }

    pub fn has_ended(&self) -> bool {
        let mut handle = [PollFd::new(self.handle.get_ref(), PollFlags::IN)];
        poll(&mut handle, Some(&Timespec::default())) == Ok(1)
    }

    pub async fn ended(&self) {
        // It fails only when the runtime shuts down, which says nothing of the process.
        if self.handle.readable().await.is_err() {
            std::future::pending().await
        }
    }

    pub async fn kill(&self) {
        // It fails only if the process has ended already.
        let _ = process::pidfd_send_signal(self.handle.get_ref(), Signal::KILL);
        self.ended().await;
    }
}
