//! Process 1 of a sandbox. It is linked statically and lives in the initramfs, so it needs nothing
//! from the root disk. What it prints goes to the console, which the host shows if a boot fails.

mod boot;
mod children;
mod job;
mod port;
mod shutdown;
mod sys;

use std::collections::HashMap;
use std::io::{self, BufReader};
use std::process::ExitCode;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use coppice_agent::{CHUNK_BYTES, Command, Frame, Kind, NAME_PARAMETER, PROBE_REPLY};

use crate::children::Children;
use crate::job::Job;
use crate::port::Port;

/// The port cannot be waited on while no host is connected.
const RECONNECT_INTERVAL: Duration = Duration::from_millis(50);
/// The host ends the VMM when it hears of a clean shutdown. A reset before that could lose the news.
const FAREWELL_WAIT: Duration = Duration::from_secs(5);

fn main() -> ExitCode {
    if std::process::id() != 1 {
        eprintln!("coppice-agent runs only as process 1 of a sandbox: use `coppice vm start`");
        return ExitCode::FAILURE;
    }
    match std::env::var(NAME_PARAMETER) {
        Ok(name) => match boot::prepare(&name).and_then(|port| serve(Arc::new(port))) {
            Ok(()) => thread::sleep(FAREWELL_WAIT),
            Err(error) => eprintln!("{error}"),
        },
        Err(_) => eprintln!("{PROBE_REPLY}"),
    }
    sys::end_machine();
    ExitCode::FAILURE
}

/// Answers the host until it asks for a shutdown. Nothing here waits for a command.
fn serve(port: Arc<Port>) -> io::Result<()> {
    let children = Children::start()?;
    let mut jobs = HashMap::<u64, Job>::new();
    let mut reader = BufReader::with_capacity(CHUNK_BYTES, port.file());
    loop {
        let Ok(frame) = Frame::read(&mut reader) else {
            // The host has gone, and with it every command's client.
            jobs.clear();
            thread::sleep(RECONNECT_INTERVAL);
            continue;
        };
        let channel = frame.channel;
        match frame.kind {
            Kind::Hello => {
                jobs.clear();
                port.send(&frame);
            }
            Kind::Run => {
                let command = Command::decode(&frame.payload);
                let job = Job::start(&command, channel, &port, &children);
                jobs.extend(job.map(|job| (channel, job)));
            }
            Kind::Input | Kind::Credit => {
                if let Some(job) = jobs.get(&channel) {
                    job.accept(frame);
                }
            }
            Kind::Kill => drop(jobs.remove(&channel)),
            Kind::Sync => {
                let port = port.clone();
                // Without a thread there is no answer, and the host's wait is bounded.
                let _ = spawn(move || {
                    sys::sync();
                    port.send(&frame);
                });
            }
            Kind::Shutdown => {
                shutdown::leave_root_clean(&children)?;
                port.send(&frame);
                return Ok(());
            }
            Kind::Output | Kind::ErrorOutput | Kind::Exit => {}
        }
    }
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
