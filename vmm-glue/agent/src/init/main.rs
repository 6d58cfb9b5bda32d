//! Process 1 of a sandbox. It is linked statically and lives in the initramfs, so it needs nothing
//! from the root disk. What it prints goes to the console, which the host shows if a boot fails.

mod boot;
mod children;
mod job;
mod mount;
mod port;
mod serve;
mod shutdown;
mod sleep;
mod streams;
mod sys;
mod user;

use std::process::ExitCode;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, thread};

use coppice_agent::{PROBE_PARAMETER, PROBE_REPLY};

/// The host ends the VMM when it hears of a clean shutdown. A reset before that could lose the news.
const FAREWELL_WAIT: Duration = Duration::from_secs(5);

fn main() -> ExitCode {
    if std::process::id() != 1 {
        eprintln!("coppice-agent runs only as process 1 of a sandbox: use `coppice vm start`");
        return ExitCode::FAILURE;
    }
    if std::env::var_os(PROBE_PARAMETER).is_some() {
        eprintln!("{PROBE_REPLY}");
    } else {
        match boot::prepare().and_then(serve::serve) {
            Ok(()) => thread::sleep(FAREWELL_WAIT),
            Err(error) => eprintln!("{error}"),
        }
    }
    sys::end_machine();
    ExitCode::FAILURE
}

/// Starts a thread, and reports a guest that has run out of them in place of a panic.
fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().spawn(work).map(drop)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Puts what was being done in front of an error.
fn doing(what: impl std::fmt::Display) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("cannot {what}: {error}"))
}
