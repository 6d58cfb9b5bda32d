//! A command's standard streams: three pipes, or one terminal.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::fchown;

use coppice_agent::{Kind, Window};

use crate::sys;
use crate::user::User;

/// More than the kernel buffers between the two sides of a terminal.
const TERMINAL_BUFFER_BYTES: u64 = 128 * 1024;
const END_OF_FILE: u8 = 4;

/// The agent's side of a stream.
pub struct End {
    pub file: File,
    is_terminal: bool,
}

pub struct Streams {
    /// The command's standard input, output and error.
    pub theirs: [OwnedFd; 3],
    pub input: End,
    pub outputs: Vec<(Kind, End)>,
    pub terminal: Option<File>,
}

impl Streams {
    /// They belong to `user`, who could not otherwise open /dev/stdout.
    pub fn open(terminal: Option<Window>, user: &User) -> io::Result<Self> {
        let streams = terminal.map_or_else(Self::pipes, Self::terminal)?;
        streams.theirs.iter().try_for_each(|stream| fchown(stream, Some(user.id), None))?;
        Ok(streams)
    }

    fn pipes() -> io::Result<Self> {
        let (stdin, stdout, stderr) = (io::pipe()?, io::pipe()?, io::pipe()?);
        let end = |pipe: OwnedFd| End { file: pipe.into(), is_terminal: false };
        Ok(Self {
            theirs: [stdin.0.into(), stdout.1.into(), stderr.1.into()],
            input: end(stdin.1.into()),
            outputs: vec![
                (Kind::Output, end(stdout.0.into())),
                (Kind::ErrorOutput, end(stderr.0.into())),
            ],
            terminal: None,
        })
    }

    fn terminal(window: Window) -> io::Result<Self> {
        let ours = File::options().read(true).write(true).open("/dev/ptmx")?;
        sys::resize_terminal(&ours, window)?;
        let theirs = sys::terminal_peer(&ours)?;
        let end = || ours.try_clone().map(|file| End { file, is_terminal: true });
        Ok(Self {
            theirs: [theirs.try_clone()?, theirs.try_clone()?, theirs],
            input: end()?,
            outputs: vec![(Kind::Output, end()?)],
            terminal: Some(ours),
        })
    }
}

impl End {
    /// At least as much as has been written to an output and not yet read.
    pub fn backlog_bytes(&self) -> io::Result<u64> {
        if self.is_terminal { Ok(TERMINAL_BUFFER_BYTES) } else { sys::unread_bytes(&self.file) }
    }

    /// Ends an input. On a terminal that is a key, whose first press only ends an unfinished line.
    pub fn finish(mut self, is_mid_line: bool) {
        if self.is_terminal {
            // It fails if nobody is left to read it.
            let _ = self.file.write_all(&[END_OF_FILE; 2][..1 + usize::from(is_mid_line)]);
        }
    }
}
