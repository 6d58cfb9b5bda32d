//! A server's process, and an address for it.

use std::fs::{self, File};
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

const START_TIME_MAX: Duration = Duration::from_secs(90);

/// An address that stays free while its server is down: each process has a loopback IP address of
/// its own, and the ports lie below those that the kernel hands out.
pub fn unused_address() -> io::Result<SocketAddr> {
    static NEXT_PORT: AtomicU16 = AtomicU16::new(20_000);
    let ip = Ipv4Addr::from_bits(0x7f40_0000 | std::process::id());
    loop {
        let address = SocketAddr::from((ip, NEXT_PORT.fetch_add(1, Ordering::Relaxed)));
        match TcpListener::bind(address) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            bound => return bound.map(|_| address),
        }
    }
}

/// Killed when dropped.
pub struct Process {
    command: Command,
    log: PathBuf,
    child: Child,
}

impl Process {
    /// Sends all its output to the file `log`.
    pub fn spawn(mut command: Command, log: PathBuf) -> io::Result<Self> {
        Ok(Self { child: spawn(&mut command, &log)?, command, log })
    }

    /// Fails, with the log, if the process ends first or takes too long.
    pub fn wait_until(&mut self, mut ready: impl FnMut(&str) -> bool) -> io::Result<()> {
        let start = Instant::now();
        loop {
            let log = String::from_utf8_lossy(&fs::read(&self.log)?).into_owned();
            if ready(&log) {
                return Ok(());
            }
            if self.child.try_wait()?.is_some() || start.elapsed() > START_TIME_MAX {
                let program = self.command.get_program();
                return Err(io::Error::other(format!("{program:?} did not start:\n{log}")));
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn kill(&mut self) -> io::Result<()> {
        self.child.kill()?;
        self.child.wait().map(drop)
    }

    /// Kills it and runs the same command again, with an empty log.
    pub fn respawn(&mut self) -> io::Result<()> {
        self.kill()?;
        self.child = spawn(&mut self.command, &self.log)?;
        Ok(())
    }

    /// Returns once every thread has stopped.
    pub fn freeze(&mut self) -> io::Result<()> {
        let pid = self.signal(Signal::STOP)?;
        Ok(waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED).map(drop)?)
    }

    pub fn thaw(&mut self) -> io::Result<()> {
        self.signal(Signal::CONT).map(drop)
    }

    fn signal(&mut self, signal: Signal) -> io::Result<Pid> {
        // Its id may belong to another process by now.
        if self.child.try_wait()?.is_some() {
            return Err(io::Error::other("the process has ended"));
        }
        let pid = Pid::from_child(&self.child);
        kill_process(pid, signal)?;
        Ok(pid)
    }
}

fn spawn(command: &mut Command, log: &std::path::Path) -> io::Result<Child> {
    let log = File::create(log)?;
    let child = command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn();
    child.map_err(|error| {
        io::Error::new(error.kind(), format!("cannot run {:?}: {error}", command.get_program()))
    })
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill().ok();
    }
}
