use std::io;
use std::ops::Range;
use std::rc::Rc;

use crate::buffers::{Buffer, Pool};
use crate::link::{Link, Stream};
use crate::protocol::REQUEST_BYTES;

/// All that an idle connection keeps. It holds a write of one block.
const RESTING_BYTES: usize = 8 << 10;
/// More than a client's socket holds by default, so one call empties it.
const BUSY_BYTES: usize = 256 << 10;
/// Longer writes are received into buffers of their own.
const SMALL_WRITE_BYTES_MAX: usize = 64 << 10;

/// Bytes that were received and not yet acted on. Small writes go to the device from here.
pub(crate) struct Inbox {
    /// Shared with the writes that are still running from it.
    buffer: Rc<Buffer>,
    unread: Range<usize>,
    was_filled: bool,
    expects_large_write: bool,
}

impl Inbox {
    pub fn new() -> io::Result<Self> {
        let buffer = Rc::new(Buffer::unbudgeted(RESTING_BYTES)?);
        Ok(Self { buffer, unread: 0..0, was_filled: false, expects_large_write: false })
    }

    pub fn unread(&self) -> &[u8] {
        &self.buffer[self.unread.clone()]
    }

    /// Marks `bytes` as read, and says where they are in the [shared](Self::share) buffer.
    pub fn consume(&mut self, bytes: usize) -> Range<usize> {
        self.unread.start += bytes;
        self.unread.start - bytes..self.unread.start
    }

    pub fn share(&self) -> Rc<Buffer> {
        self.buffer.clone()
    }

    /// Whether a write with this much data should be left to arrive here.
    pub fn has_room_for_write(&self, payload_bytes: usize) -> bool {
        payload_bytes <= SMALL_WRITE_BYTES_MAX && REQUEST_BYTES + payload_bytes <= self.buffer.len()
    }

    /// Large writes come in runs. Taking only the next header saves copying the start of its data.
    pub fn note_write(&mut self, payload_bytes: usize) {
        self.expects_large_write = payload_bytes > SMALL_WRITE_BYTES_MAX;
    }

    /// False while running writes use the buffer and no other can be had.
    pub fn can_receive(&self) -> bool {
        Rc::strong_count(&self.buffer) == 1
    }

    /// One [`Link::receive`]. Call it only when the first request is incomplete.
    pub fn receive<S: Stream>(
        &mut self,
        link: &mut Link<S>,
        pool: &Pool,
    ) -> io::Result<Option<usize>> {
        if (!self.can_receive() || (self.was_filled && !self.buffer.is_budgeted()))
            && let Some(larger) = pool.try_take(BUSY_BYTES)?
        {
            self.move_to(larger);
        }
        let Some(buffer) = Rc::get_mut(&mut self.buffer) else { return Ok(None) };
        if self.unread.start > 0 {
            buffer.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
        }
        let header_only = self.expects_large_write && self.unread.is_empty();
        let limit = if header_only { REQUEST_BYTES } else { buffer.len() };
        if self.unread.end == limit {
            // Shrinking left no room, and reading nothing would look like the end of the stream.
            return Ok(None);
        }
        let received = link.receive(&mut buffer[self.unread.end..limit])?;
        if let Some(bytes) = received {
            self.unread.end += bytes;
            self.was_filled = self.unread.end == buffer.len();
            self.expects_large_write = false;
        }
        Ok(received)
    }

    /// Gives up any budgeted buffer. Unread bytes are kept outside the budget: connections that
    /// held one buffer while they queued for another would deadlock.
    pub fn shrink(&mut self) -> io::Result<()> {
        let length = self.unread.len().max(RESTING_BYTES);
        if self.buffer.is_budgeted() || (self.buffer.len() > length && self.can_receive()) {
            self.move_to(Buffer::unbudgeted(length)?);
        }
        Ok(())
    }

    pub fn is_resting(&self) -> bool {
        self.buffer.len() == RESTING_BYTES
    }

    fn move_to(&mut self, mut buffer: Buffer) {
        let length = self.unread.len();
        buffer[..length].copy_from_slice(self.unread());
        self.buffer = Rc::new(buffer);
        self.unread = 0..length;
        self.was_filled = false;
    }
}
