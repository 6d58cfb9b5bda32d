//! One command and its streams.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{self, ExitStatus};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex};

use coppice_agent::{CHUNK_BYTES, Command, Frame, Kind, WINDOW_FRAMES, Window};

use crate::children::Children;
use crate::port::Port;
use crate::streams::{End, Streams};
use crate::user::User;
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
    /// `None` once it is disowned.
    credits: Option<SyncSender<()>>,
    terminal: Option<File>,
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
        let (children, credits) = (children.clone(), Some(credits));
        let mut job = Self { channel, children, input, credits, terminal: None };
        let client = Arc::new(Client { channel, port: port.clone(), credits: granted.into() });
        let Err(error) = job.run(command, chunks, client.clone()) else { return Some(job) };
        let missing = error.kind() == io::ErrorKind::NotFound;
        let line_end = if command.terminal.is_some() { "\r\n" } else { "\n" };
        client.send(Kind::ErrorOutput, format!("coppice: {error}{line_end}").into_bytes());
        client.send(Kind::Exit, vec![if missing { STATUS_NOT_FOUND } else { STATUS_CANNOT_RUN }]);
        None
    }

    /// Takes a frame from the client. Input beyond the window cannot be kept, so it ends the command.
    pub fn accept(&self, Frame { kind, payload, .. }: Frame) {
        match (kind, payload.as_slice()) {
            (Kind::Credit, _) => drop(self.credits.as_ref().map(|credits| credits.try_send(()))),
            (Kind::Signal, &[signal]) => self.children.signal(self.channel, signal.into()),
            (Kind::Resize, window) => {
                if let (Some(terminal), Some(window)) = (&self.terminal, Window::decode(window)) {
                    // It fails only once the terminal has been hung up.
                    let _ = sys::resize_terminal(terminal, window);
                }
            }
            (Kind::Input, _) => {
                if let Err(mpsc::TrySendError::Full(_)) = self.input.try_send(payload) {
                    self.children.signal(self.channel, sys::SIGKILL);
                }
            }
            _ => {}
        }
    }

    /// Lets the command run on without a client. Its input stays open and its output is discarded.
    pub fn disown(&mut self) {
        self.credits = None;
    }

    pub fn is_running(&self) -> bool {
        self.children.is_running(self.channel)
    }

    fn run(
        &mut self,
        command: &Command,
        chunks: Receiver<Vec<u8>>,
        client: Arc<Client>,
    ) -> io::Result<()> {
        let user = User::find(&command.user.to_string_lossy())?;
        let Streams { theirs: [stdin, stdout, stderr], input, outputs, terminal } =
            Streams::open(command.terminal, &user)
                .map_err(|error| io::Error::other(doing("open the command's streams")(error)))?;
        self.terminal = terminal;
        let mut process = describe(command, &user)?;
        process.stdin(stdin).stdout(stdout).stderr(stderr);
        let (freezer, has_terminal) = (self.children.freezer.clone(), self.terminal.is_some());
        let prepare = move || {
            freezer.enter()?;
            sys::new_session(has_terminal)?;
            sys::become_user(user.id, user.group, &user.more_groups)
        };
        // SAFETY: `prepare` makes only system calls, and allocates nothing.
        unsafe { process.pre_exec(prepare) };
        let what = format!("run {} in the sandbox", process.get_program().display());
        let exit = self.children.spawn(self.channel, process).map_err(doing(what))?;

        let (exited, running) = io::pipe()?;
        let (forwarding, forwarded) = mpsc::channel::<()>();
        for (kind, mut output) in outputs {
            let (client, exited) = (client.clone(), exited.try_clone()?);
            let forwarding = forwarding.clone();
            spawn(move || {
                // It fails once the client has gone, or no process has the terminal open.
                let _ = client.forward(kind, &output, &exited);
                drop((forwarding, exited, client));
                // Processes left in the background may write on, and must not die of SIGPIPE.
                let _ = io::copy(&mut output.file, &mut io::sink());
            })?;
        }
        let feeder = client.clone();
        spawn(move || feeder.feed(chunks, input))?;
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
        self.children.signal(self.channel, sys::SIGKILL);
    }
}

impl Client {
    fn send(&self, kind: Kind, payload: Vec<u8>) {
        self.port.send(&Frame { kind, channel: self.channel, payload });
    }

    fn feed(&self, chunks: Receiver<Vec<u8>>, mut input: End) {
        let mut is_mid_line = false;
        for chunk in chunks {
            let Some(&last) = chunk.last() else { return input.finish(is_mid_line) };
            is_mid_line = last != b'\n';
            if input.file.write_all(&chunk).is_err() {
                return;
            }
            self.send(Kind::Credit, Vec::new());
        }
    }

    /// Sends what was written up to the command's exit. The stream's end is not awaited, because a
    /// process in the background may hold it open for ever.
    fn forward(&self, kind: Kind, output: &End, exited: &PipeReader) -> io::Result<()> {
        let (file, mut buffer) = (&output.file, vec![0; CHUNK_BYTES]);
        while !sys::wait_readable([file, exited])?[1] {
            if !self.forward_chunk(kind, file, &mut buffer)? {
                return Ok(());
            }
        }
        let mut rest = file.take(output.backlog_bytes()?);
        while sys::wait_readable([file, exited])?[0]
            && self.forward_chunk(kind, &mut rest, &mut buffer)?
        {}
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

fn describe(command: &Command, user: &User) -> io::Result<process::Command> {
    let (program, arguments) =
        command.arguments.split_first().ok_or_else(|| io::Error::other("no command was given"))?;
    let directory = Path::new("/").join(&command.directory);
    if !directory.is_dir() {
        let message = format!("the sandbox has no directory {}", directory.display());
        return Err(io::Error::other(message));
    }
    let mut process = process::Command::new(program);
    process.args(arguments).current_dir(directory);
    process.env_clear().env("PATH", PATH).env("HOME", &user.home);
    for entry in &command.environment {
        let mut parts = entry.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
        process.env(parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    }
    Ok(process)
}

fn shell_status(status: ExitStatus) -> u8 {
    status.code().unwrap_or_else(|| STATUS_SIGNAL_BASE + status.signal().unwrap_or(0)) as u8
}
