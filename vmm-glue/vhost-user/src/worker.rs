//! The thread that serves one started ring.

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Waker};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use coppice_device::BlockDevice;
use coppice_poll::Poller;
use coppice_runtime::blocking::permit_inline;
use futures::stream::{FuturesUnordered, StreamExt};
use tokio::runtime::Handle;
use virtio_bindings::virtio_blk::VIRTIO_BLK_S_OK;
use virtio_queue::Queue;
use vm_memory::Bytes;

use crate::doorbell::{Call, Kick};
use crate::execute::{Batch, Disk, Executor, Job, Outcome, Ticket};
use crate::fault::Fault;
use crate::in_flight::Record;
use crate::memory::Memory;
use crate::request::{self, Bounds, Operation};
use crate::ring::Ring;
use crate::sigbus;

/// An interrupt goes out when there is nothing left to do, or after this much work, so that the
/// driver refills a deep queue while we serve the rest of it.
const QUIET_TIME_MAX: Duration = Duration::from_micros(50);

/// All that a worker needs. None of it changes while the worker runs.
pub(crate) struct Setup<D> {
    pub disk: Arc<Disk<D>>,
    pub memory: Memory,
    pub writes_through: bool,
    pub kick: Arc<Kick>,
    pub call: Option<Arc<Call>>,
    /// Shut down after a fault, which ends the whole session.
    pub socket: Arc<UnixStream>,
}

pub(crate) struct Worker {
    stopping: Arc<AtomicBool>,
    waker: Waker,
    thread: JoinHandle<Option<u16>>,
}

impl Worker {
    pub fn start<D: BlockDevice>(
        setup: Setup<D>,
        queue: Queue,
        record: Option<Record>,
    ) -> io::Result<Self> {
        let poller = Poller::new()?;
        let waker = poller.waker();
        let stopping = Arc::new(AtomicBool::new(false));
        let (runtime, stop_flag) = (Handle::current(), stopping.clone());
        let thread = std::thread::Builder::new().name("virtio-queue".into()).spawn(move || {
            let _runtime = runtime.enter();
            let serve = || {
                let ring = Ring::resume(&setup.memory.guest, queue, record)?;
                Service::new(&setup, ring, poller).serve(&stop_flag)
            };
            match catch_unwind(AssertUnwindSafe(|| sigbus::guard(&setup.memory, serve))) {
                Ok(Ok(position)) => return Some(position),
                Ok(Err(fault)) => {
                    let fault = setup.memory.check_intact().err().unwrap_or(fault);
                    tracing::warn!(
                        disk = setup.disk.name,
                        "ending a vhost-user connection: {fault}"
                    );
                }
                // The panic hook has reported it.
                Err(_) => {}
            }
            let _ = setup.socket.shutdown(Shutdown::Both);
            None
        })?;
        Ok(Self { stopping, waker, thread })
    }

    /// Has the worker take no more requests.
    pub fn begin_stop(&self) {
        self.stopping.store(true, Ordering::Release);
        self.waker.wake_by_ref();
    }

    /// Waits until every request that was taken is complete, and returns the ring's position
    /// unless a fault ended the worker.
    pub fn stop(self) -> Option<u16> {
        self.begin_stop();
        self.thread.join().ok().flatten()
    }
}

struct Service<'a, D> {
    setup: &'a Setup<D>,
    ring: Ring<'a>,
    poller: Poller,
    /// Requests that are taken and not finished.
    running: usize,
    /// Whether there are completions that the driver has not been told of.
    has_completions: bool,
    /// The start of this round, or its last interrupt.
    quiet_since: Instant,
}

impl<'a, D: BlockDevice> Service<'a, D> {
    fn new(setup: &'a Setup<D>, ring: Ring<'a>, poller: Poller) -> Self {
        let quiet_since = Instant::now();
        Self { setup, ring, poller, running: 0, has_completions: false, quiet_since }
    }

    fn serve(mut self, stop_flag: &AtomicBool) -> Result<u16, Fault> {
        let Setup { disk, memory, writes_through, .. } = self.setup;
        let executor = Executor::new(disk, memory, *writes_through);
        let mut jobs = FuturesUnordered::new();
        let waker = self.poller.waker();
        let mut context = Context::from_waker(&waker);
        // A predecessor may have died after a completion but before its interrupt, and its kicks
        // are gone too. So we interrupt once, and the first round looks at the ring regardless.
        self.interrupt();
        let mut stopping = false;
        // Even after a fault, jobs run to their end: a write that was dropped could still land,
        // on top of one from the next connection.
        let mut health = Ok(());
        loop {
            self.poller.take_wake();
            if !stopping && health.is_ok() {
                let start = |job| jobs.push(executor.run(job));
                let mut batch = Batch::default();
                health = self.take_requests(&mut batch, start);
                batch.close().into_iter().for_each(start);
            }
            self.quiet_since = Instant::now();
            permit_inline(self.running == 1);
            while let Poll::Ready(Some(outcome)) = jobs.poll_next_unpin(&mut context) {
                health = health.and(self.finish(outcome));
            }
            health = health.and(self.announce());
            memory.note_written([self.ring.used_part()]);
            let timeout = executor.buffers.expire_spares();
            stopping = stop_flag.load(Ordering::Acquire);
            if !stopping && health.is_ok() {
                health = self.wait_for_work(timeout);
            } else if jobs.is_empty() {
                return health.map(|()| self.ring.position());
            } else {
                self.poller.sleep(&[], timeout)?;
            }
        }
    }

    /// Starts all that the ring holds. It ends, because nothing completes in the meantime.
    fn take_requests(&mut self, batch: &mut Batch, start: impl Fn(Job)) -> Result<(), Fault> {
        let Setup { disk, memory, .. } = self.setup;
        let bounds =
            Bounds { size_bytes: disk.device.size_bytes(), read_only: disk.device.is_read_only() };
        while let Some(head) = self.ring.take()? {
            let request = request::parse(&memory.guest, self.ring.table(), head, bounds)?;
            memory.check_intact()?;
            self.running += 1;
            let ticket = Ticket { head, status_address: request.status_address };
            let ends_batch = match &request.operation {
                Ok(Operation::Write(write)) => !batch.has_room_for(write),
                // Virtio orders nothing, but it is cheap to start these after earlier writes.
                Ok(Operation::Flush | Operation::Zero(_)) => true,
                _ => false,
            };
            if ends_batch && let Some(job) = batch.close() {
                start(job);
            }
            match request.operation {
                Ok(Operation::Write(write)) => batch.push(ticket, write),
                other => start(Job::Single(ticket, other)),
            }
        }
        memory.check_intact()
    }

    fn finish(&mut self, Outcome { tickets, result }: Outcome) -> Result<(), Fault> {
        self.running -= tickets.len();
        let status = result.map_or_else(|failure| failure as u8, |_| VIRTIO_BLK_S_OK as u8);
        for Ticket { head, status_address } in tickets {
            self.setup.memory.guest.write_obj(status, status_address)?;
            self.setup.memory.note_written([(status_address, 1)]);
            self.setup.memory.check_intact()?;
            self.ring.finish(head, result.unwrap_or(0) + 1)?;
        }
        self.has_completions = true;
        if self.quiet_since.elapsed() > QUIET_TIME_MAX { self.announce() } else { Ok(()) }
    }

    /// Tells the driver of new completions, if it asks to be told.
    fn announce(&mut self) -> Result<(), Fault> {
        if std::mem::take(&mut self.has_completions) && self.ring.wants_interrupt()? {
            self.interrupt();
            self.quiet_since = Instant::now();
        }
        Ok(())
    }

    fn interrupt(&self) {
        if let Some(call) = &self.setup.call {
            call.ring();
        }
    }

    /// Returns when there may be a new request, a job to poll or an order to stop.
    fn wait_for_work(&mut self, timeout: Option<Duration>) -> Result<(), Fault> {
        if self.poller.spin(|| self.ring.has_news()) {
            return Ok(());
        }
        self.setup.kick.clear()?;
        if !self.ring.ask_for_kicks()? {
            self.poller.sleep(&[self.setup.kick.watch()], timeout)?;
        }
        self.ring.decline_kicks()
    }
}
