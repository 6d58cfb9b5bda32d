use coppice_agent::{CHUNK_BYTES, Command, Frame, Kind, PAYLOAD_BYTES_MAX, WINDOW_FRAMES, Window};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::{Mutex, Semaphore};

use crate::Error;
use crate::error::failed_to;
use crate::link::read_frame;

/// A command's standard streams, on the client's side.
pub struct Streams<I, O, E> {
    pub stdin: I,
    pub stdout: O,
    pub stderr: E,
}

/// What can be done to a running command.
pub enum Control {
    Signal(u8),
    Resize(Window),
}

/// Runs `command` through a host's [`crate::Session`], and returns its exit status.
pub async fn run_command(
    host: impl AsyncRead + AsyncWrite,
    command: &Command,
    streams: Streams<impl AsyncRead + Unpin, impl AsyncWrite + Unpin, impl AsyncWrite + Unpin>,
    mut next_control: impl AsyncFnMut() -> Control,
) -> Result<u8, Error> {
    let Streams { mut stdin, mut stdout, mut stderr } = streams;
    let (reader, writer) = tokio::io::split(host);
    let (mut reader, writer) = (BufReader::new(reader), Mutex::new(writer));
    let send = async |kind, payload| {
        let bytes = Frame { kind, channel: 0, payload }.encode();
        // The reading side reports a lost connection, after the output that is still on its way.
        let _ = writer.lock().await.write_all(&bytes).await;
    };
    let description = command.encode();
    if description.len() > PAYLOAD_BYTES_MAX {
        return Err(Error::CommandTooLong(PAYLOAD_BYTES_MAX));
    }
    send(Kind::Run, description).await;

    let credits = Semaphore::new(WINDOW_FRAMES);
    let input = async {
        while let Ok(credit) = credits.acquire().await {
            credit.forget();
            let mut chunk = Vec::with_capacity(CHUNK_BYTES);
            let length =
                stdin.read_buf(&mut chunk).await.map_err(failed_to("read standard input"))?;
            send(Kind::Input, chunk).await;
            if length == 0 {
                break;
            }
        }
        std::future::pending().await
    };
    let output = async {
        loop {
            let frame = read_frame(&mut reader).await.map_err(|_| Error::Disconnected)?;
            match (frame.kind, frame.payload.as_slice()) {
                (Kind::Output, bytes) => pass_on(bytes, &mut stdout).await?,
                (Kind::ErrorOutput, bytes) => pass_on(bytes, &mut stderr).await?,
                (Kind::Credit, _) if credits.available_permits() < WINDOW_FRAMES => {
                    credits.add_permits(1);
                    continue;
                }
                (Kind::Exit, &[status]) => return Ok(status),
                _ => return Err(Error::Disconnected),
            }
            send(Kind::Credit, Vec::new()).await;
        }
    };
    let controls = async {
        loop {
            match next_control().await {
                Control::Signal(number) => send(Kind::Signal, vec![number]).await,
                Control::Resize(window) => send(Kind::Resize, window.encode()).await,
            }
        }
    };
    tokio::select! {
        result = controls => result,
        result = input => result,
        result = output => result,
    }
}

async fn pass_on(bytes: &[u8], stream: &mut (impl AsyncWrite + Unpin)) -> Result<(), Error> {
    let written = async { stream.write_all(bytes).await.and(stream.flush().await) };
    written.await.map_err(failed_to("write the command's output"))
}
