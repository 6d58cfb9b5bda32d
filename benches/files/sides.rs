//! The file systems that are compared, each with its default settings.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::Result;
use tempfile::TempDir;

use crate::bench::{Bench, milliseconds};
use crate::support::{Host, Mount};
use crate::system::{self, Process};

pub const NAMES: [&str; 4] = ["Coppice", "JuiceFS", "bindfs", "the disk's own"];
pub const JUICEFS: usize = 1;
pub const NATIVE: usize = 3;

/// Runs a script in a directory, and returns the seconds that it took.
pub fn shell(directory: &Path, script: &str) -> Result<f64> {
    let mut bash = Command::new("bash");
    bash.args(["-euo", "pipefail", "-c", script])
        .current_dir(directory)
        .env("GIT_CONFIG_GLOBAL", "/dev/null");
    Ok(milliseconds(|| system::run(&mut bash))? / 1e3)
}

/// No distribution packages it, so it is compared only where someone has installed it.
pub fn has_juicefs() -> bool {
    Command::new("juicefs").arg("version").output().is_ok()
}

pub struct Side {
    index: usize,
    directory: PathBuf,
    mount: Option<Mount>,
    peer: Option<Process>,
    host: Option<Host>,
    home: TempDir,
}

impl Side {
    /// An empty file system of the kind that [`NAMES`] has at `index`.
    pub fn new(bench: &Bench, index: usize) -> Result<Self> {
        // Removing ten thousand files would disturb the next sample, so that is left to the end.
        let home = tempfile::Builder::new().disable_cleanup(true).tempdir_in(bench.scratch)?;
        let directory = home.path().join("mount");
        shell(home.path(), "mkdir mount store")?;
        let host = (index == 0).then(|| Host::start_at(home.path().join("store"), &[]));
        if let Some(host) = &host {
            host.run(&["create", "vol", "--files"]);
        } else if index == JUICEFS {
            shell(
                home.path(),
                "juicefs format --trash-days 0 --bucket $PWD/store badger://$PWD/meta bench",
            )?;
        }
        let mut side = Self { index, directory, mount: None, peer: None, host, home };
        side.mount()?;
        Ok(side)
    }

    fn mount(&mut self) -> Result<()> {
        let mut command = match (&self.host, self.index) {
            (Some(host), _) => {
                self.mount = Some(Mount::start(
                    &mut host.command(&["mount", "vol"]),
                    self.directory.clone(),
                ));
                return Ok(());
            }
            (None, NATIVE) => return Ok(()),
            (None, JUICEFS) => {
                let mut juicefs = Command::new("juicefs");
                juicefs.args([
                    "--no-agent",
                    "mount",
                    "--no-usage-report",
                    "--metrics=127.0.0.1:0",
                    "--cache-dir=cache",
                ]);
                juicefs.arg(format!("badger://{}/meta", self.home.path().display()));
                juicefs
            }
            (None, _) => {
                let mut bindfs = Command::new("bindfs");
                bindfs.args(["-f", "store"]);
                bindfs
            }
        };
        command
            .arg(&self.directory)
            .current_dir(&self.home)
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let device = fs::metadata(&self.home)?.dev();
        let peer = self.peer.insert(Process::spawn(&mut command)?);
        peer.wait_until(|| Ok(fs::metadata(&self.directory)?.dev() != device))
    }

    fn unmount(&mut self) -> Result<()> {
        if let Some(host) = &self.host {
            system::run(host.command(&["unmount"]).arg(&self.directory))?;
            self.mount = None;
        } else if let Some(mut peer) = self.peer.take() {
            system::run(Command::new("umount").arg("--lazy").arg(&self.directory))?;
            peer.0.wait()?;
        }
        Ok(())
    }

    /// Empties the kernel's and the mount's caches. What lies under the mount stays cached.
    pub fn remount(&mut self) -> Result<()> {
        self.unmount()?;
        self.mount()
    }

    pub fn time(&self, script: &str) -> Result<f64> {
        system::settle(self.home.path())?;
        shell(&self.directory, script)
    }
}

impl Drop for Side {
    fn drop(&mut self) {
        _ = self.unmount();
    }
}
