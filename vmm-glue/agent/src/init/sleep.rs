//! What lets a guest be stopped, saved and copied without its processes noticing.

use std::fs::{self, File};
use std::io::{self, Write};

use coppice_agent::Wake;

use crate::{doing, sys};

/// In the initramfs, where no command can reach it.
const GROUPS: &str = "/cgroup";
const GROUP: &str = "/cgroup/commands";

/// The control group of all commands. Freezing it, unlike SIGSTOP, shows in no `wait`.
pub struct Freezer {
    members: File,
    switch: File,
}

impl Freezer {
    pub fn create() -> io::Result<Self> {
        fs::create_dir_all(GROUPS)?;
        sys::mount("cgroup2", GROUPS, "cgroup2", 0)?;
        fs::create_dir(GROUP)?;
        let open = |name| File::options().write(true).open(format!("{GROUP}/{name}"));
        Ok(Self { members: open("cgroup.procs")?, switch: open("cgroup.freeze")? })
    }

    /// Moves the calling process in for good. It may be called between fork and exec.
    pub fn enter(&self) -> io::Result<()> {
        (&self.members).write_all(b"0")?;
        sys::confine_control_groups()
    }

    /// A frozen process may finish a system call, but runs no more of its own code.
    pub fn set_frozen(&self, is_frozen: bool) {
        if let Err(error) = (&self.switch).write_all(if is_frozen { b"1" } else { b"0" }) {
            eprintln!("cannot freeze or thaw the commands: {error}");
        }
    }
}

pub struct Waker {
    /// Opened at boot, since a command could remove it.
    random: File,
    /// As the host last gave it. A name that a command has set lasts until this changes.
    host_name: String,
}

impl Waker {
    pub fn new() -> io::Result<Self> {
        Ok(Self { random: File::open("/dev/urandom")?, host_name: String::new() })
    }

    pub fn apply(&mut self, wake: Wake) -> io::Result<()> {
        sys::set_clock(wake.since_epoch).map_err(doing("set the clock"))?;
        sys::reseed(&self.random, wake.seed).map_err(doing("renew the kernel's randomness"))?;
        if wake.host_name != self.host_name {
            sys::set_host_name(&wake.host_name).map_err(doing("set the host name"))?;
            self.host_name = wake.host_name;
        }
        Ok(())
    }
}
