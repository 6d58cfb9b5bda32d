//! How a thread that serves one connection waits for its descriptors and its futures at once.
//!
//! Waking a sleeping thread costs more than serving a cached read, so the thread first watches
//! for work with [`Poller::spin`], and calls [`Poller::sleep`] only if none comes.

mod signal;
mod spin;

use std::io;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

pub use rustix::event::{PollFd, PollFlags};
use rustix::event::{Timespec, poll};
use rustix::io::Errno;
use smallvec::SmallVec;

use crate::signal::Signal;
use crate::spin::{Backoff, Seat};

/// Long enough for a sleeping client to wake, take a reply and send its next request.
const SPIN_TIME_MAX: Duration = Duration::from_micros(100);

/// One thread's means of waiting. It holds one descriptor.
pub struct Poller {
    signal: Arc<Signal>,
    backoff: Backoff,
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        Ok(Self { signal: Arc::new(Signal::new()?), backoff: Backoff::default() })
    }

    /// Ends the current or next wait. It makes a system call only if the thread is asleep.
    pub fn waker(&self) -> Waker {
        Waker::from(self.signal.clone())
    }

    /// Whether the waker was called since this was last asked, or since the last wait ended.
    pub fn take_wake(&self) -> bool {
        self.signal.take()
    }

    /// Calls `has_work` for a short while, and returns true once it does or the waker is called.
    ///
    /// Returns false at once while recent spins have failed, or enough threads are spinning.
    pub fn spin(&mut self, mut has_work: impl FnMut() -> bool) -> bool {
        if !self.backoff.is_due() {
            return false;
        }
        let Some(_seat) = Seat::take() else { return false };
        let start = Instant::now();
        loop {
            let found = self.take_wake() || has_work();
            // Work that is found late, because other threads needed this core, counts as a miss.
            let in_time = start.elapsed() < SPIN_TIME_MAX;
            if found || !in_time {
                self.backoff.record(in_time);
                return found;
            }
            // The thread that will bring the work may be queued on this very core.
            std::thread::yield_now();
        }
    }

    /// Sleeps until one of `descriptors` is ready, the waker is called or `timeout` passes. It may
    /// return early, and does not say why: look at everything again.
    pub fn sleep(&self, descriptors: &[PollFd<'_>], timeout: Option<Duration>) -> io::Result<()> {
        let timeout = if self.signal.begin_sleep() { timeout } else { Some(Duration::ZERO) };
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let mut all: SmallVec<[PollFd<'_>; 4]> = descriptors.iter().cloned().collect();
        all.push(self.signal.descriptor());
        let outcome = poll(&mut all, timeout.as_ref());
        self.signal.end_sleep(all.pop().is_some_and(|own| !own.revents().is_empty()));
        match outcome {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// [`spin`](Self::spin) on `descriptors`, then [`sleep`](Self::sleep) on them.
    pub fn wait(
        &mut self,
        descriptors: &mut [PollFd<'_>],
        timeout: Option<Duration>,
    ) -> io::Result<()> {
        let no_wait = Timespec::default();
        if self.spin(|| poll(descriptors, Some(&no_wait)).is_ok_and(|ready| ready > 0)) {
            return Ok(());
        }
        self.sleep(descriptors, timeout)
    }
}
