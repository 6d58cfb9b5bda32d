//! One command and its three streams.

use std::ffi::OsStr;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{self, ExitStatus};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex};

use coppice_agent::{CHUNK_BYTES, Command, Frame, Kind, WINDOW_FRAMES};

use crate::children::Children;
use crate::port::Port;
use crate::{doing, lock, spawn, sys};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const STATUS_CANNOT_RUN: u8 = 126;
const STATUS_NOT_FOUND: u8 = 127;
const STATUS_SIGNAL_BASE: i32 = 128;

/// Dropping it kills the command, if that still runs.
pub struct Job {
    channel: u64,
    children: Arc<Children>,
    input: SyncSender<Vec<u8>>,
    credits: SyncSender<()>,
}

/// The way back to a command's client.
struct Client {
    channel: u64,
    port: Arc<Port>,
    credits: Mutex<Receiver<()>>,
}

impl Job {
    /// If the command cannot start, its client is told as a shell would tell it.
    pub fn start(
        command: &Command,
        channel: u64,
        port: &Arc<Port>,
        children: &Arc<Children>,
    ) -> Option<Self> {
        let (input, chunks) = mpsc::sync_channel(WINDOW_FRAMES + 1);
        let (credits, granted) = mpsc::sync_channel(WINDOW_FRAMES);
        for _ in 0..WINDOW_FRAMES {
            let _ = credits.try_send(());
        }
        let job = Self { channel, children: children.clone(), input, credits };
        let client = Arc::new(Client { channel, port: port.clone(), credits: granted.into() });
        let Err(error) = job.run(command, chunks, client.clone()) else { return Some(job) };
        let missing = error.kind() == io::ErrorKind::NotFound;
        client.send(Kind::ErrorOutput, format!("coppice: {error}\n").into_bytes());
        client.send(Kind::Exit, vec![if missing { STATUS_NOT_FOUND } else { STATUS_CANNOT_RUN }]);
        None
    }

    /// Takes input or a credit. Input beyond the window cannot be kept, so it ends the command.
    pub fn accept(&self, frame: Frame) {
        if frame.kind == Kind::Credit {
            let _ = self.credits.try_send(());
        } else if let Err(mpsc::TrySendError::Full(_)) = self.input.try_send(frame.payload) {
            self.children.kill(self.channel);
        }
    }

    fn run(
        &self,
        command: &Command,
        chunks: Receiver<Vec<u8>>,
        client: Arc<Client>,
    ) -> io::Result<()> {
        let (stdin, stdout, stderr) = (io::pipe()?, io::pipe()?, io::pipe()?);
        let mut process = describe(command)?;
        process.stdin(stdin.0).stdout(stdout.1).stderr(stderr.1);
        let what = format!("run {} in the sandbox", process.get_program().display());
        let exit = self.children.spawn(self.channel, process).map_err(doing(what))?;

        let (exited, running) = io::pipe()?;
        let (forwarding, forwarded) = mpsc::channel::<()>();
        for (kind, mut pipe) in [(Kind::Output, stdout.0), (Kind::ErrorOutput, stderr.0)] {
            let (client, exited) = (client.clone(), exited.try_clone()?);
            let forwarding = forwarding.clone();
            spawn(move || {
                // It fails only once the client has gone.
                let _ = client.forward(kind, &pipe, &exited);
                drop((forwarding, exited, client));
                // Processes left in the background may write on, and must not die of SIGPIPE.
                let _ = io::copy(&mut pipe, &mut io::sink());
            })?;
        }
        let feeder = client.clone();
        spawn(move || feeder.feed(chunks, stdin.1))?;
        spawn(move || {
            let Ok(status) = exit.recv() else { return };
            drop(running);
            let _ = forwarded.recv();
            client.send(Kind::Exit, vec![shell_status(status)]);
        })
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.children.kill(self.channel);
    }
}

impl Client {
    fn send(&self, kind: Kind, payload: Vec<u8>) {
        self.port.send(&Frame { kind, channel: self.channel, payload });
    }

    fn feed(&self, chunks: Receiver<Vec<u8>>, mut stdin: PipeWriter) {
        for chunk in chunks {
            if chunk.is_empty() || stdin.write_all(&chunk).is_err() {
                return;
            }
            self.send(Kind::Credit, Vec::new());
        }
    }

    /// Sends what was written up to the command's exit. The pipe's end is not awaited, because a
    /// process in the background may hold it open for ever.
    fn forward(&self, kind: Kind, pipe: &PipeReader, exited: &PipeReader) -> io::Result<()> {
        let mut buffer = vec![0; CHUNK_BYTES];
        while !sys::wait_readable(pipe, exited)? {
            if !self.forward_chunk(kind, pipe, &mut buffer)? {
                return Ok(());
            }
        }
        let mut rest = pipe.take(sys::unread_bytes(pipe)?);
        while self.forward_chunk(kind, &mut rest, &mut buffer)? {}
        Ok(())
    }

    /// Returns false at the end of `source`.
    fn forward_chunk(
        &self,
        kind: Kind,
        mut source: impl Read,
        buffer: &mut [u8],
    ) -> io::Result<bool> {
        let length = source.read(buffer)?;
        if length > 0 {
            lock(&self.credits).recv().map_err(io::Error::other)?;
            self.send(kind, buffer[..length].to_vec());
        }
        Ok(length > 0)
    }
}

fn describe(command: &Command) -> io::Result<process::Command> {
    let (program, arguments) =
        command.arguments.split_first().ok_or_else(|| io::Error::other("no command was given"))?;
    let directory = Path::new("/").join(&command.directory);
    if !directory.is_dir() {
        let message = format!("the sandbox has no directory {}", directory.display());
        return Err(io::Error::other(message));
    }
    let mut process = process::Command::new(program);
    process.args(arguments).current_dir(directory);
    process.env_clear().env("PATH", PATH).env("HOME", "/root");
    for entry in &command.environment {
        let mut parts = entry.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
        process.env(parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    }
    Ok(process)
}

fn shell_status(status: ExitStatus) -> u8 {
    status.code().unwrap_or_else(|| STATUS_SIGNAL_BASE + status.signal().unwrap_or(0)) as u8
}
