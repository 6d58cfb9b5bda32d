//! A socket that starts out on the runtime and then moves to a thread of its own.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use crate::serve::SILENCE_MAX;

pub(crate) enum Socket {
    Polled(TcpStream),
    /// Waits in the system call, so a request wakes its thread and no other.
    Blocking(Arc<std::net::TcpStream>),
    Closed,
}

impl Socket {
    /// Leaves the runtime. The result lets another thread shut the socket down.
    pub(crate) fn make_blocking(&mut self) -> io::Result<Arc<std::net::TcpStream>> {
        let Self::Polled(socket) = std::mem::replace(self, Self::Closed) else {
            return Err(ErrorKind::NotConnected.into());
        };
        let socket = Arc::new(socket.into_std()?);
        socket.set_nonblocking(false)?;
        socket.set_read_timeout(Some(SILENCE_MAX))?;
        socket.set_write_timeout(Some(SILENCE_MAX))?;
        *self = Self::Blocking(socket.clone());
        Ok(socket)
    }
}

fn wait_for(mut call: impl FnMut() -> io::Result<usize>) -> Poll<io::Result<usize>> {
    loop {
        return Poll::Ready(match call() {
            // A socket with a timeout is interrupted even by stopping and continuing the process.
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            // This is how the timeout shows, and TLS would wait for a wake-up that never comes.
            Err(error) if error.kind() == ErrorKind::WouldBlock => Err(ErrorKind::TimedOut.into()),
            outcome => outcome,
        });
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match self.get_mut() {
            Self::Polled(socket) => Pin::new(socket).poll_read(context, buffer),
            Self::Blocking(socket) => wait_for(|| (&**socket).read(buffer.initialize_unfilled()))
                .map_ok(|read_bytes| buffer.advance(read_bytes)),
            Self::Closed => Poll::Ready(Err(ErrorKind::NotConnected.into())),
        }
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match self.get_mut() {
            Self::Polled(socket) => Pin::new(socket).poll_write_vectored(context, parts),
            Self::Blocking(socket) => wait_for(|| (&**socket).write_vectored(parts)),
            Self::Closed => Poll::Ready(Err(ErrorKind::NotConnected.into())),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        *self.get_mut() = Self::Closed;
        Poll::Ready(Ok(()))
    }
}
