use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::task::Wake;

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd};

const RUNNING: u8 = 0;
const ASLEEP: u8 = 1;
const WOKEN: u8 = 2;

/// A flag that other threads raise, backed by an eventfd while its owner sleeps.
pub(crate) struct Signal {
    state: AtomicU8,
    event: OwnedFd,
}

impl Signal {
    pub fn new() -> io::Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { state: AtomicU8::new(RUNNING), event })
    }

    pub fn descriptor(&self) -> PollFd<'_> {
        PollFd::new(&self.event, PollFlags::IN)
    }

    pub fn take(&self) -> bool {
        self.state.load(Ordering::Relaxed) == WOKEN
            && self.state.swap(RUNNING, Ordering::AcqRel) == WOKEN
    }

    /// False if the flag is already raised.
    pub fn begin_sleep(&self) -> bool {
        self.state.swap(ASLEEP, Ordering::AcqRel) != WOKEN
    }

    pub fn end_sleep(&self, event_fired: bool) {
        if event_fired {
            // It fails only if the counter is already zero.
            let _ = rustix::io::read(&self.event, &mut [0; 8]);
        }
        self.state.swap(RUNNING, Ordering::AcqRel);
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.swap(WOKEN, Ordering::AcqRel) == ASLEEP {
            // It fails only if the counter is full, which wakes the thread as well.
            let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
        }
    }
}
