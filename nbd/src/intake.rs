//! Turns the client's bytes into jobs.

use std::io;
use std::rc::Rc;
use std::task::Context;
use std::time::Instant;

use smallvec::{SmallVec, smallvec};

use crate::buffers::{Buffer, Pool};
use crate::error::ConnectionError;
use crate::execute::{BLOCK_STATUS_BYTES, Job, Work};
use crate::inbox::Inbox;
use crate::link::{Link, Stream};
use crate::protocol::{Command, Export, Features, REQUEST_BYTES, Refusal, Request};

pub(crate) enum Step {
    Run(Job),
    Refuse(Request, Refusal),
    NeedsBytes,
    NeedsBuffer,
    Disconnect,
}

/// A write whose data does not pass through the inbox whole.
enum Partial {
    Receiving { request: Request, buffer: Buffer, filled_bytes: usize, since: Instant },
    Discarding { request: Request, refusal: Refusal, left_bytes: usize },
}

pub(crate) struct Intake {
    pub inbox: Inbox,
    partial: Option<Partial>,
    features: Features,
}

impl Intake {
    pub fn new(features: Features) -> io::Result<Self> {
        Ok(Self { inbox: Inbox::new()?, partial: None, features })
    }

    /// Whether no part of another request has arrived.
    pub fn is_empty(&self) -> bool {
        self.partial.is_none() && self.inbox.unread().is_empty()
    }

    /// Since when a buffer has been waiting for the client to fill it.
    pub fn waiting_since(&self) -> Option<Instant> {
        match self.partial {
            Some(Partial::Receiving { since, .. }) => Some(since),
            _ => None,
        }
    }

    pub fn can_receive(&self) -> bool {
        self.waiting_since().is_some() || self.inbox.can_receive()
    }

    /// One [`Link::receive`]. Call it only after [`Step::NeedsBytes`].
    pub fn receive<S: Stream>(
        &mut self,
        link: &mut Link<S>,
        pool: &Pool,
    ) -> io::Result<Option<usize>> {
        let Some(Partial::Receiving { buffer, filled_bytes, .. }) = &mut self.partial else {
            return self.inbox.receive(link, pool);
        };
        let received = link.receive(&mut buffer[*filled_bytes..])?;
        *filled_bytes += received.unwrap_or(0);
        Ok(received)
    }

    /// Takes at most `count_max` requests, and at least one, from what has arrived.
    pub fn next(
        &mut self,
        export: Export<'_>,
        count_max: usize,
        pool: &mut Pool,
        context: &mut Context<'_>,
    ) -> Result<Step, ConnectionError> {
        if let Some(partial) = self.partial.take() {
            return Ok(self.resume(partial));
        }
        let Some(header) = self.inbox.unread().first_chunk() else { return Ok(Step::NeedsBytes) };
        let request = Request::parse(header)?;
        let payload_bytes = request.payload_bytes();
        if let Err(refusal) = request.check(export, self.features) {
            self.inbox.consume(REQUEST_BYTES);
            return Ok(self.resume(Partial::Discarding {
                request,
                refusal,
                left_bytes: payload_bytes,
            }));
        }
        let work = match request.command {
            Command::Write if self.has_arrived(&request) => {
                return Ok(Step::Run(self.batch_writes(request, export, count_max)));
            }
            Command::Write if self.inbox.has_room_for_write(payload_bytes) => {
                return Ok(Step::NeedsBytes);
            }
            Command::Write => {
                let buffer = pool.take(payload_bytes, context)?;
                return Ok(buffer.map_or(Step::NeedsBuffer, |it| self.begin_write(request, it)));
            }
            Command::Read => pool.take(request.length as usize, context)?.map(Work::Read),
            Command::BlockStatus => pool.take(BLOCK_STATUS_BYTES, context)?.map(Work::BlockStatus),
            Command::Trim | Command::WriteZeroes => Some(Work::Zero),
            Command::Flush => Some(Work::Flush),
            Command::Cache => Some(Work::Cache),
            Command::Disconnect | Command::Unknown => return Ok(Step::Disconnect),
        };
        let Some(work) = work else { return Ok(Step::NeedsBuffer) };
        self.inbox.consume(REQUEST_BYTES);
        Ok(Step::Run(Job::single(request, work)))
    }

    fn has_arrived(&self, write: &Request) -> bool {
        self.inbox.unread().len() >= REQUEST_BYTES + write.payload_bytes()
    }

    /// `first`, and the valid and complete writes that follow it.
    fn batch_writes(&mut self, first: Request, export: Export<'_>, count_max: usize) -> Job {
        let (mut requests, mut ranges) = (SmallVec::new(), SmallVec::new());
        let mut next = Some(first);
        while let Some(request) = next {
            self.inbox.consume(REQUEST_BYTES);
            ranges.push(self.inbox.consume(request.payload_bytes()));
            requests.push(request);
            let header = self.inbox.unread().first_chunk().filter(|_| requests.len() < count_max);
            next = header.and_then(|header| Request::parse(header).ok()).filter(|next| {
                next.command == Command::Write
                    // A plain write is not made to wait for another's flush.
                    && next.must_be_durable() == first.must_be_durable()
                    && self.has_arrived(next)
                    && next.check(export, self.features).is_ok()
            });
        }
        Job { requests, work: Work::Write(self.inbox.share(), ranges) }
    }

    fn begin_write(&mut self, request: Request, mut buffer: Buffer) -> Step {
        self.inbox.consume(REQUEST_BYTES);
        let filled_bytes = self.inbox.unread().len();
        buffer[..filled_bytes].copy_from_slice(self.inbox.unread());
        self.inbox.consume(filled_bytes);
        self.inbox.note_write(buffer.len());
        self.resume(Partial::Receiving { request, buffer, filled_bytes, since: Instant::now() })
    }

    fn resume(&mut self, mut partial: Partial) -> Step {
        if let Partial::Discarding { left_bytes, .. } = &mut partial {
            *left_bytes -= self.inbox.consume(self.inbox.unread().len().min(*left_bytes)).len();
        }
        match partial {
            Partial::Discarding { request, refusal, left_bytes: 0 } => {
                Step::Refuse(request, refusal)
            }
            Partial::Receiving { request, buffer, filled_bytes, .. }
                if filled_bytes == buffer.len() =>
            {
                let work = Work::Write(Rc::new(buffer), smallvec![0..filled_bytes]);
                Step::Run(Job::single(request, work))
            }
            unfinished => {
                self.partial = Some(unfinished);
                Step::NeedsBytes
            }
        }
    }
}
