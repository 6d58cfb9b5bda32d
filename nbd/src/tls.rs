//! TLS on a non-blocking socket, made to look like the socket itself to a connection's loop.

use std::io::{self, BufReader, ErrorKind, IoSlice, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};

use rustls::ServerConnection;

use crate::link::Stream;

/// TLS reads 4 KiB at a time, so a buffer beneath it saves most of the system calls.
const SOCKET_BUFFER_BYTES: usize = 64 << 10;

pub(crate) struct TlsStream {
    socket: BufReader<TcpStream>,
    session: ServerConnection,
    is_drained: bool,
    /// Encrypted, but not reported as written until the socket has all of it. The caller therefore
    /// keeps waiting for the socket, and no reply is left behind in the session.
    unsent_bytes: usize,
}

impl TlsStream {
    pub fn new(socket: TcpStream, session: ServerConnection) -> Self {
        let socket = BufReader::with_capacity(SOCKET_BUFFER_BYTES, socket);
        Self { socket, session, is_drained: false, unsent_bytes: 0 }
    }

    fn read_some(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.session.reader().read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                // Requests carry their lengths, so an end without notice can pass for no other.
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(0),
                outcome => return outcome,
            }
            self.session.read_tls(&mut self.socket)?;
            self.session.process_new_packets().map_err(io::Error::other)?;
        }
    }
}

impl Read for TlsStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut filled_bytes = 0;
        self.is_drained = false;
        while filled_bytes < buffer.len() {
            match self.read_some(&mut buffer[filled_bytes..]) {
                Ok(0) => break,
                Ok(bytes) => filled_bytes += bytes,
                Err(error) => {
                    self.is_drained = error.kind() == ErrorKind::WouldBlock;
                    // A lasting error comes again with the next call.
                    return if filled_bytes > 0 { Ok(filled_bytes) } else { Err(error) };
                }
            }
        }
        Ok(filled_bytes)
    }
}

impl Write for TlsStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        if self.unsent_bytes == 0 {
            self.flush()?;
            self.unsent_bytes = self.session.writer().write_vectored(parts)?;
        }
        self.flush()?;
        Ok(std::mem::take(&mut self.unsent_bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        while self.session.wants_write() {
            self.session.write_tls(self.socket.get_mut())?;
        }
        Ok(())
    }
}

impl AsFd for TlsStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.get_ref().as_fd()
    }
}

impl Stream for TlsStream {
    fn may_hold_input(&self) -> bool {
        !self.is_drained
    }
}

impl Drop for TlsStream {
    fn drop(&mut self) {
        self.session.send_close_notify();
        // A client that is gone or not reading misses only the courtesy.
        let _ = self.flush();
    }
}
