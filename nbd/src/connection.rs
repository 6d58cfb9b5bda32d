//! The loop of one connection's thread.

use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use coppice_device::{BlockDevice, DeviceError};
use coppice_poll::PollFlags;
use coppice_runtime::blocking::permit_inline;
use futures::future::LocalBoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};

use crate::buffers::Pool;
use crate::error::ConnectionError;
use crate::execute::Finished;
use crate::handshake::negotiate;
use crate::intake::{Intake, Step};
use crate::link::{Link, Stream};
use crate::outbox::Outbox;
use crate::protocol::{Features, Refusal, ReplyHeader};
use crate::server::Service;
use crate::succession::Member;

/// Requests that run or whose reply is unsent. Further ones stay in the socket.
const REQUESTS_IN_FLIGHT_MAX: usize = 256;
/// How long a quiet connection keeps its buffers, and how often it looks for a shortage.
const QUIET_TIME: Duration = Duration::from_millis(100);
const SUCCESSION_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Input {
    /// The next request has not fully arrived.
    Wanted,
    /// The next request waits for a buffer, or for earlier ones to be answered.
    Paused,
    Ended,
}

struct Connection<'a, S, D> {
    service: &'a Service<D>,
    link: Link<S>,
    features: Features,
    pool: Pool,
    intake: Intake,
    input: Input,
    jobs: FuturesUnordered<LocalBoxFuture<'a, Finished>>,
    running_requests: usize,
    outbox: Outbox,
}

/// Serves one client from its handshake to its last reply.
pub(crate) fn serve<S: Stream, D: BlockDevice>(
    mut link: Link<S>,
    service: &Service<D>,
) -> Result<(), ConnectionError> {
    let agreed = negotiate(&mut link, service.export(), service.timeouts.handshake)?;
    agreed.map_or(Ok(()), |features| transmit(link, service, features))
}

/// Serves a client that is past its handshake.
pub(crate) fn transmit<S: Stream, D: BlockDevice>(
    mut link: Link<S>,
    service: &Service<D>,
    features: Features,
) -> Result<(), ConnectionError> {
    let (_member, abandoned) = Member::join(&service.name, link.socket())?;
    while abandoned.iter().any(|earlier| earlier.strong_count() > 0) {
        link.check_stop()?;
        link.wait(PollFlags::empty(), Some(SUCCESSION_INTERVAL))?;
    }
    let connection = Connection {
        service,
        link,
        features,
        pool: Pool::new(service.buffers.clone()),
        intake: Intake::new(features)?,
        input: Input::Wanted,
        jobs: FuturesUnordered::new(),
        running_requests: 0,
        outbox: Outbox::default(),
    };
    connection.run()
}

impl<S: Stream, D: BlockDevice> Connection<'_, S, D> {
    fn run(mut self) -> Result<(), ConnectionError> {
        let waker = self.link.waker();
        let context = &mut Context::from_waker(&waker);
        let mut last_progress = Instant::now();
        while self.input != Input::Ended || self.requests_in_flight() > 0 {
            self.link.check_stop()?;
            let progressed = self.receive()?
                | self.start_requests(context)?
                | self.poll_jobs(context)
                | self.outbox.send(&mut self.link)?;
            let now = Instant::now();
            if progressed {
                last_progress = now;
            }
            self.give_back_memory(now, now - last_progress >= QUIET_TIME)?;
            if !progressed {
                self.wait()?;
            }
        }
        Ok(())
    }

    fn requests_in_flight(&self) -> usize {
        self.running_requests + self.outbox.len()
    }

    fn receive(&mut self) -> Result<bool, ConnectionError> {
        if self.input != Input::Wanted {
            return Ok(false);
        }
        let received = self.intake.receive(&mut self.link, &self.pool)?;
        if received == Some(0) {
            self.input = Input::Ended;
        }
        Ok(received.is_some())
    }

    /// Starts every request that has arrived. True if anything changed.
    fn start_requests(&mut self, context: &mut Context<'_>) -> Result<bool, ConnectionError> {
        if self.input == Input::Ended {
            return Ok(false);
        }
        let (export, input_before) = (self.service.export(), self.input);
        let mut started = false;
        self.input = loop {
            let room = REQUESTS_IN_FLIGHT_MAX - self.requests_in_flight();
            if room == 0 {
                break Input::Paused;
            }
            match self.intake.next(export, room, &mut self.pool, context)? {
                Step::NeedsBytes => break Input::Wanted,
                Step::NeedsBuffer => break Input::Paused,
                Step::Disconnect => break Input::Ended,
                Step::Refuse(request, refusal) => {
                    self.outbox.push(ReplyHeader::failure(&request, self.features, &refusal), None);
                }
                Step::Run(job) => {
                    self.running_requests += job.requests.len();
                    self.jobs.push(job.run(&*self.service.device).boxed_local());
                    self.poll_jobs(context);
                }
            }
            started = true;
            if self.outbox.is_due() {
                self.outbox.send(&mut self.link)?;
            }
        };
        Ok(started || self.input != input_before)
    }

    /// True if any job finished.
    fn poll_jobs(&mut self, context: &mut Context<'_>) -> bool {
        let running_before = self.running_requests;
        while !self.jobs.is_empty() {
            permit_inline(self.requests_in_flight() == 1 && self.intake.is_empty());
            let Poll::Ready(Some(finished)) = self.jobs.poll_next_unpin(context) else { break };
            self.answer(finished);
        }
        self.running_requests < running_before
    }

    fn answer(&mut self, Finished { requests, outcome }: Finished) {
        self.running_requests -= requests.len();
        match outcome {
            Ok(mut data) => {
                for request in &requests {
                    let data_bytes = data.as_deref().map_or(0, <[u8]>::len);
                    let header = ReplyHeader::success(request, self.features, data_bytes);
                    self.outbox.push(header, data.take());
                }
            }
            Err(error) => {
                if let DeviceError::Io(cause) = &error {
                    tracing::warn!(volume = self.service.name, "an NBD request failed: {cause}");
                }
                let refusal = Refusal::Device(error);
                for request in &requests {
                    self.outbox.push(ReplyHeader::failure(request, self.features, &refusal), None);
                }
            }
        }
    }

    fn holds_memory(&self) -> bool {
        self.pool.held_bytes() > 0 || !self.intake.inbox.is_resting()
    }

    /// In a shortage a connection keeps only what the device or the client will soon release.
    fn give_back_memory(&mut self, now: Instant, is_quiet: bool) -> Result<(), ConnectionError> {
        if !self.holds_memory() {
            return Ok(());
        }
        let is_short = self.pool.is_budget_short(now);
        if is_short || (is_quiet && self.intake.is_empty()) {
            self.intake.inbox.shrink()?;
        }
        if is_short || is_quiet {
            self.pool.release_spares();
        }
        // A paused guest is not cut off unless it costs others something.
        let mut owed = self.intake.waiting_since().into_iter().chain(self.outbox.blocked_since());
        let is_stalled = owed.any(|since| now - since > self.service.timeouts.stall);
        if is_short && is_stalled && self.pool.held_bytes() > 0 {
            return Err(ConnectionError::Stalled);
        }
        Ok(())
    }

    fn wait(&mut self) -> Result<(), ConnectionError> {
        let mut events = PollFlags::empty();
        events.set(PollFlags::IN, self.input == Input::Wanted && self.intake.can_receive());
        events.set(PollFlags::OUT, !self.outbox.is_empty());
        Ok(self.link.wait(events, self.holds_memory().then_some(QUIET_TIME))?)
    }
}
