//! How `unmount` asks the process that serves a mount whether all is durable.
//!
//! The socket is abstract and its name random. Whoever learns it can only ask for a sync.

use std::io::{self, BufRead, BufReader, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use coppice_mount::MountError;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Question {
    Sync = 0,
    /// The directory is unmounted: say how the session has ended.
    Finish = 1,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Verdict {
    Durable,
    Offline(String),
    Failed(String),
}

impl From<Result<(), MountError>> for Verdict {
    fn from(outcome: Result<(), MountError>) -> Self {
        match outcome {
            Ok(()) => Self::Durable,
            Err(MountError::Offline(cause)) => Self::Offline(cause),
            Err(error) => Self::Failed(error.to_string()),
        }
    }
}

pub fn listen(name: &str) -> io::Result<tokio::net::UnixListener> {
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    listener.set_nonblocking(true)?;
    tokio::net::UnixListener::from_std(listener)
}

/// Returns after the last question.
pub async fn answer<F: Future<Output = Verdict>>(
    mut stream: tokio::net::UnixStream,
    judge: impl Fn(Question) -> F,
) -> io::Result<()> {
    loop {
        let question = if stream.read_u8().await? == Question::Sync as u8 {
            Question::Sync
        } else {
            Question::Finish
        };
        stream
            .write_all(format!("{}\n", serde_json::json!(judge(question).await)).as_bytes())
            .await?;
        if question == Question::Finish {
            return Ok(());
        }
    }
}

pub struct Control(BufReader<UnixStream>);

impl Control {
    pub fn connect(name: &[u8]) -> io::Result<Self> {
        Ok(Self(BufReader::new(UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?)))
    }

    pub fn ask(&mut self, question: Question, time_max: Duration) -> Verdict {
        let mut ask = || {
            let mut line = String::new();
            self.0.get_ref().set_read_timeout(Some(time_max))?;
            self.0.get_ref().write_all(&[question as u8])?;
            self.0.read_line(&mut line)?;
            io::Result::Ok(serde_json::from_str(&line)?)
        };
        ask().unwrap_or_else(|error| match error.kind() {
            io::ErrorKind::WouldBlock => Verdict::Offline("the host does not answer".into()),
            _ => Verdict::Failed("the mount's process has ended".into()),
        })
    }
}
