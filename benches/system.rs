//! Processes and files, as the operating system sees them.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Advice, fadvise, syncfs};
use rustix::process::{Pid, Signal, kill_process};

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Ctrl-C ends the servers and so fails the running case, whose files are then removed.
pub fn defer_interrupts() {
    extern "C" fn note(_signal: libc::c_int) {
        INTERRUPTED.store(true, Ordering::Relaxed);
    }
    // SAFETY: the handler only stores to an atomic.
    unsafe { libc::signal(libc::SIGINT, note as *const () as libc::sighandler_t) };
}

pub fn was_interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

pub fn run(command: &mut Command) -> Result<()> {
    output(command).map(drop)
}

/// The standard output of a command that must succeed.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?}: {}: {complaint}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}

/// A child that is killed on drop.
pub struct Process(pub Child);

impl Process {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let child = command.stdin(Stdio::null()).spawn();
        child.map(Self).with_context(|| format!("cannot run {command:?}"))
    }

    pub fn check_running(&mut self) -> Result<()> {
        ensure!(self.0.try_wait()?.is_none(), "process {} ended early", self.0.id());
        Ok(())
    }

    pub fn wait_until(&mut self, mut is_ready: impl FnMut() -> Result<bool>) -> Result<()> {
        let start = Instant::now();
        while !is_ready()? {
            self.check_running()?;
            ensure!(start.elapsed().as_secs() < 60, "process {} never got ready", self.0.id());
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    /// Sends `signal` and waits for the end.
    pub fn end(&mut self, signal: Signal) -> Result<()> {
        self.check_running()?;
        kill_process(Pid::from_child(&self.0), signal)?;
        self.0.wait()?;
        Ok(())
    }

    pub fn peak_resident_bytes(&self) -> Result<u64> {
        peak_resident_bytes(self.0.id())
    }

    /// Bytes that did not come from the page cache.
    pub fn disk_read_bytes(&self) -> Result<u64> {
        counter(self.0.id(), "io", "read_bytes:")
    }

    pub fn disk_written_bytes(&self) -> Result<u64> {
        counter(self.0.id(), "io", "write_bytes:")
    }
}

pub fn peak_resident_bytes(process: u32) -> Result<u64> {
    Ok(counter(process, "status", "VmHWM:")? * 1024)
}

fn counter(process: u32, file: &str, key: &str) -> Result<u64> {
    let text = fs::read_to_string(format!("/proc/{process}/{file}"))?;
    let value = text.split_whitespace().skip_while(|&word| word != key).nth(1);
    Ok(value.with_context(|| format!("the kernel does not report {key}"))?.parse()?)
}

impl Drop for Process {
    fn drop(&mut self) {
        // It may have ended already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Writes out what earlier work left dirty, so that the next sample does not pay for it.
pub fn settle(directory: &Path) -> Result<()> {
    Ok(syncfs(File::open(directory)?)?)
}

/// The space that a tree takes on disk, preallocated blocks included.
pub fn stored_bytes(directory: &Path) -> Result<u64> {
    let mut total = 0;
    visit_files(directory, &mut |path| path.metadata().map(|it| total += it.blocks() * 512))?;
    Ok(total)
}

/// Drops a tree from the page cache.
pub fn evict(directory: &Path) -> Result<()> {
    settle(directory)?;
    let drop_pages = |file: File| Ok(fadvise(file, 0, None, Advice::DontNeed)?);
    Ok(visit_files(directory, &mut |path| File::open(path).and_then(drop_pages))?)
}

fn visit_files(
    directory: &Path,
    visit: &mut impl FnMut(&Path) -> io::Result<()>,
) -> io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let outcome = match entry.file_type()? {
            kind if kind.is_dir() => visit_files(&entry.path(), visit),
            kind if kind.is_file() => visit(&entry.path()),
            _ => Ok(()),
        };
        // A running host deletes files at any time.
        outcome.or_else(
            |error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) },
        )?;
    }
    Ok(())
}

/// Removing a file of many small extents keeps a disk that discards them busy for a long time, which
/// would disturb the next case. So such files are left in `later` until the run ends.
pub fn set_aside_sparse_files(directory: &Path, later: &Path) -> Result<()> {
    for entry in std::fs::read_dir(directory)? {
        let (path, metadata) = entry.and_then(|entry| Ok((entry.path(), entry.metadata()?)))?;
        if metadata.is_file() && metadata.blocks() * 512 < metadata.len() / 2 {
            std::fs::rename(path, later.join(format!("sparse-{}", metadata.ino())))?;
        }
    }
    Ok(())
}
