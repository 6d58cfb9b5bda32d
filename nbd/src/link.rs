use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;
use std::time::Duration;

use coppice_poll::{PollFd, PollFlags, Poller};

use crate::error::ConnectionError;

/// A byte stream in non-blocking mode.
pub(crate) trait Stream: Read + Write + AsFd {
    /// Whether a read may succeed although the descriptor has nothing to read.
    fn may_hold_input(&self) -> bool {
        false
    }
}

impl Stream for std::os::unix::net::UnixStream {}

impl Stream for std::net::TcpStream {}

/// A client's stream, and the means to wait for it.
pub(crate) struct Link<S> {
    stream: S,
    poller: Poller,
    stopping: Arc<AtomicBool>,
}

impl<S: Stream> Link<S> {
    /// Whoever sets `stopping` must then call the link's waker.
    pub fn new(stream: S, stopping: Arc<AtomicBool>) -> io::Result<Self> {
        Ok(Self { stream, poller: Poller::new()?, stopping })
    }

    pub fn socket(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }

    pub fn waker(&self) -> Waker {
        self.poller.waker()
    }

    pub fn check_stop(&self) -> Result<(), ConnectionError> {
        if self.stopping.load(Ordering::Acquire) { Err(ConnectionError::Stopping) } else { Ok(()) }
    }

    /// `None` if nothing has arrived, and 0 at the end of the stream.
    pub fn receive(&mut self, buffer: &mut [u8]) -> io::Result<Option<usize>> {
        transferred(self.stream.read(buffer))
    }

    /// `None` if the stream is full, and 0 if the client has gone. After `None`, the next call
    /// must begin with the same bytes.
    pub fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<Option<usize>> {
        transferred(self.stream.write_vectored(parts))
    }

    /// Waits for one of `events`, the waker or `timeout`. It may return early.
    pub fn wait(&mut self, events: PollFlags, timeout: Option<Duration>) -> io::Result<()> {
        if self.poller.take_wake()
            || (events.contains(PollFlags::IN) && self.stream.may_hold_input())
        {
            return Ok(());
        }
        // A hang-up is reported even when no event is asked for, and would end every wait.
        let mut descriptor = (!events.is_empty()).then(|| PollFd::new(&self.stream, events));
        self.poller.wait(descriptor.as_mut_slice(), timeout)
    }
}

fn transferred(outcome: io::Result<usize>) -> io::Result<Option<usize>> {
    outcome.map(Some).or_else(|error| match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::Interrupted => Ok(None),
        ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => Ok(Some(0)),
        _ => Err(error),
    })
}
