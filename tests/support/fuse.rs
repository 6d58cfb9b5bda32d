use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use super::{Host, output};

/// A `coppice mount --foreground` process. It is killed and unmounted on drop.
pub struct Mount {
    process: Child,
    directory: PathBuf,
}

impl Host {
    /// On the scratch directory `name`.
    #[track_caller]
    pub fn mount(&self, reference: &str, name: &str, options: &[&str]) -> Mount {
        Mount::start(self.command(&["mount", reference]).args(options), self.path(name))
    }

    /// Makes the file volume `vol`, and mounts it on each of `names`.
    #[track_caller]
    pub fn mounted<const COUNT: usize>(&self, names: [&str; COUNT]) -> [Mount; COUNT] {
        self.run(&["create", "vol", "--files"]);
        names.map(|name| self.mount("vol", name, &[]))
    }

    /// Runs a Python program that must succeed, in the scratch directory.
    #[track_caller]
    pub fn python(&self, program: &str) -> String {
        super::run(self.tool("python3").env("COPPICE", super::BINARY).args(["-c", program]))
    }
}

impl Mount {
    /// `command` is a `coppice mount` that lacks its directory.
    #[track_caller]
    pub fn start(command: &mut Command, directory: PathBuf) -> Self {
        // It may be there, as a dead mount.
        _ = fs::create_dir(&directory);
        let log = File::create(directory.with_extension("log")).unwrap();
        command.arg(&directory).arg("--foreground").stdout(Stdio::piped()).stderr(log);
        let mut mount = Self { process: command.spawn().unwrap(), directory };
        let mut line = String::new();
        BufReader::new(mount.process.stdout.take().unwrap()).read_line(&mut line).unwrap();
        assert!(line.starts_with("ready"), "the mount did not start:\n{}", mount.log());
        mount
    }

    pub fn path(&self) -> &Path {
        &self.directory
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.directory.with_extension("log")).unwrap_or_default()
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    /// Returns once every thread has stopped. SIGCONT wakes it.
    pub fn freeze(&self) {
        self.signal(Signal::STOP);
        waitid(WaitId::Pid(Pid::from_child(&self.process)), WaitIdOptions::STOPPED).unwrap();
    }

    pub fn end_with(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        super::wait_until("the mount's process ends", || {
            self.process.try_wait().unwrap().is_some()
        });
        self.process.wait().unwrap()
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
        output(Command::new("umount").args(["--lazy", "--no-canonicalize"]).arg(&self.directory));
        if std::thread::panicking() {
            eprintln!("the log of {}:\n{}", self.directory.display(), self.log());
        }
    }
}
