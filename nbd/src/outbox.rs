use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::time::Instant;

use smallvec::SmallVec;

use crate::buffers::Buffer;
use crate::link::{Link, Stream};
use crate::protocol::ReplyHeader;

const PARTS_PER_CALL_MAX: usize = 64;
/// Replies go out once this many wait, even if more requests do, so the client is kept busy.
const DUE_REPLIES: usize = 8;
const DUE_BYTES: usize = 64 << 10;

struct Reply {
    header: ReplyHeader,
    data: Option<Buffer>,
}

impl Reply {
    fn parts(&self) -> impl Iterator<Item = &[u8]> {
        [self.header.bytes()].into_iter().chain(self.data.as_deref())
    }

    fn length(&self) -> usize {
        self.parts().map(<[u8]>::len).sum()
    }
}

/// Replies that the stream has not yet taken.
#[derive(Default)]
pub(crate) struct Outbox {
    replies: VecDeque<Reply>,
    queued_bytes: usize,
    /// How much of the first reply has gone.
    sent_bytes: usize,
    blocked_since: Option<Instant>,
}

impl Outbox {
    pub fn push(&mut self, header: ReplyHeader, data: Option<Buffer>) {
        let reply = Reply { header, data };
        self.queued_bytes += reply.length();
        self.replies.push_back(reply);
    }

    pub fn len(&self) -> usize {
        self.replies.len()
    }

    pub fn is_empty(&self) -> bool {
        self.replies.is_empty()
    }

    pub fn is_due(&self) -> bool {
        self.blocked_since.is_none()
            && (self.len() >= DUE_REPLIES || self.queued_bytes >= DUE_BYTES)
    }

    /// When the first reply met a full stream.
    pub fn blocked_since(&self) -> Option<Instant> {
        self.blocked_since
    }

    /// One [`Link::send`]. True if it made progress.
    pub fn send<S: Stream>(&mut self, link: &mut Link<S>) -> io::Result<bool> {
        if self.is_empty() {
            return Ok(false);
        }
        match self.offer(link)? {
            None => {
                self.blocked_since.get_or_insert_with(Instant::now);
                return Ok(false);
            }
            // What a client sent before it left is still carried out.
            Some(0) => *self = Self::default(),
            Some(bytes) => self.sent_bytes += bytes,
        }
        while let Some(reply) = self.replies.pop_front_if(|first| first.length() <= self.sent_bytes)
        {
            self.sent_bytes -= reply.length();
            self.queued_bytes -= reply.length();
            self.blocked_since = None;
        }
        Ok(true)
    }

    fn offer<S: Stream>(&self, link: &mut Link<S>) -> io::Result<Option<usize>> {
        let parts = self.replies.iter().flat_map(Reply::parts).take(PARTS_PER_CALL_MAX);
        let mut parts: SmallVec<[_; PARTS_PER_CALL_MAX]> = parts.map(IoSlice::new).collect();
        let mut unsent = &mut parts[..];
        IoSlice::advance_slices(&mut unsent, self.sent_bytes);
        link.send(unsent)
    }
}
