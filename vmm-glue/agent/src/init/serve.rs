//! The loop that answers the host. Nothing here waits for a command.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use coppice_agent::{CHUNK_BYTES, Command, Frame, IMAGE_FILE, Kind, PAYLOAD_BYTES_MAX, Wake};

use crate::boot::System;
use crate::children::Children;
use crate::job::Job;
use crate::mount::Mount;
use crate::{shutdown, spawn, sys};

/// The port cannot be waited on while no host is connected. After a resume one is about to be.
const RECONNECT_INTERVALS: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(50)];

/// Returns when the host has asked for a shutdown.
pub fn serve(System { port, freezer, mut waker, mut mounts }: System) -> io::Result<()> {
    let (port, children) = (Arc::new(port), Children::start(freezer)?);
    let image = image_description();
    let mut jobs = HashMap::<u64, Job>::new();
    let mut disowned = Vec::<Job>::new();
    let mut reader = BufReader::with_capacity(CHUNK_BYTES, port.file());
    let [shortest_wait, longest_wait] = RECONNECT_INTERVALS;
    let (mut wait, mut hold, mut is_booting) = (shortest_wait, None, true);
    loop {
        let next = Frame::read(&mut reader);
        if hold.take().is_some() && !next.as_ref().is_ok_and(|frame| frame.kind == Kind::Wake) {
            // This is a resumed guest or a copy. Its commands' clients are of another life.
            jobs.values_mut().for_each(Job::disown);
            disowned.extend(jobs.drain().map(|(_, job)| job));
        }
        let Ok(frame) = next else {
            // The host has gone, and with it every command's client.
            jobs.clear();
            thread::sleep(wait);
            wait = longest_wait.min(2 * wait);
            continue;
        };
        wait = shortest_wait;
        let channel = frame.channel;
        match frame.kind {
            Kind::Hello => {
                jobs.clear();
                port.send(&frame);
            }
            Kind::Hold => {
                children.freezer.set_frozen(true);
                let payload = vec![u8::from(hold_mounts(&mut mounts).is_err())];
                hold = Some(port.send_and_hold(&Frame { payload, ..frame }));
            }
            Kind::Wake => {
                waker.apply(Wake::decode(&frame.payload).ok_or(io::ErrorKind::InvalidData)?)?;
                wake_mounts(&mut mounts, std::mem::take(&mut is_booting))?;
                children.freezer.set_frozen(false);
                port.send(&Frame { payload: image.clone(), ..frame });
            }
            Kind::Run => {
                disowned.retain(Job::is_running);
                let command = Command::decode(&frame.payload);
                let job = Job::start(&command, channel, &port, &children);
                jobs.extend(job.map(|job| (channel, job)));
            }
            Kind::Input | Kind::Credit | Kind::Signal | Kind::Resize => {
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
                hold_mounts(&mut mounts)?;
                port.send(&frame);
                return Ok(());
            }
            Kind::Output | Kind::ErrorOutput | Kind::Exit => {}
        }
    }
}

/// One that fails does not keep the others from it.
fn hold_mounts(mounts: &mut [Mount]) -> io::Result<()> {
    Vec::from_iter(mounts.iter_mut().map(Mount::hold)).into_iter().collect()
}

/// A failure ends a boot. Later it only costs that mount.
fn wake_mounts(mounts: &mut [Mount], is_booting: bool) -> io::Result<()> {
    for mount in mounts {
        match mount.wake() {
            Err(error) if !is_booting => eprintln!("{error}"),
            outcome => outcome?,
        }
    }
    Ok(())
}

/// Empty if the root came from no image.
fn image_description() -> Vec<u8> {
    let mut bytes = Vec::new();
    let limit = PAYLOAD_BYTES_MAX as u64;
    let _ = File::open(IMAGE_FILE).and_then(|file| file.take(limit).read_to_end(&mut bytes));
    bytes
}
