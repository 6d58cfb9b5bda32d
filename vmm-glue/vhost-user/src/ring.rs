//! Takes and completes requests so that, after a kill at any moment, a successor can tell exactly
//! which ones are unfinished.
//!
//! Completing in ring order would make the used index enough for that, but one flush or cold read
//! would then hold back every later completion, and a driver at a fixed depth would stall. So
//! requests complete as they finish whenever the front end keeps a [`Record`] for us
//! (INFLIGHT_SHMFD: QEMU, Cloud Hypervisor), and in ring order only when it does not.
//!
//! Either way the place to resume is the used index plus the recorded requests. SET_VRING_BASE is
//! ignored: after a crash the front end can only guess it, and front ends guess differently.
//!
//! Unfinished requests are run again from the start, oldest first. That is harmless: the driver
//! has not got their buffers back, so a write carries the same bytes, and it cannot have ordered
//! anything after a request whose completion it has not seen.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;

use virtio_queue::{Queue, QueueOwnedT, QueueT};
use vm_memory::{GuestAddress, GuestMemoryMmap};

use crate::fault::Fault;
use crate::in_flight::Record;
use crate::request::Table;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Head {
    Free,
    Running,
    Finished { written_bytes: u32 },
}

enum Order {
    AsFinished(Record),
    /// Holds the heads that are not yet completed.
    AsTaken(VecDeque<u16>),
}

pub(crate) struct Ring<'a> {
    memory: &'a GuestMemoryMmap,
    queue: Queue,
    order: Order,
    heads: Vec<Head>,
    to_repeat: std::vec::IntoIter<u16>,
}

impl<'a> Ring<'a> {
    pub fn resume(
        memory: &'a GuestMemoryMmap,
        mut queue: Queue,
        record: Option<Record>,
    ) -> Result<Self, Fault> {
        let used_index = queue.used_idx(memory, Ordering::Acquire)?.0;
        let (to_repeat, order) = match record {
            Some(mut record) => (record.recover(used_index)?, Order::AsFinished(record)),
            None => (Vec::new(), Order::AsTaken(VecDeque::new())),
        };
        queue.set_next_used(used_index);
        queue.set_next_avail(used_index.wrapping_add(to_repeat.len() as u16));
        let heads = vec![Head::Free; queue.size().into()];
        Ok(Self { memory, queue, order, heads, to_repeat: to_repeat.into_iter() })
    }

    pub fn table(&self) -> Table {
        Table { address: GuestAddress(self.queue.desc_table()), entries: self.queue.size().into() }
    }

    /// The part of the ring that we write: flags, index, entries and the event index.
    pub fn used_part(&self) -> (GuestAddress, u32) {
        (GuestAddress(self.queue.used_ring()), 6 + 8 * u32::from(self.queue.size()))
    }

    /// The index of the first request that has not been taken.
    pub fn position(&self) -> u16 {
        self.queue.next_avail()
    }

    /// Whether [`Self::take`] has anything to say.
    pub fn has_news(&self) -> bool {
        let available = self.queue.avail_idx(self.memory, Ordering::Relaxed);
        !available.is_ok_and(|index| index.0 == self.position())
    }

    /// The head of the next request. No head is out twice, which bounds the requests that run.
    pub fn take(&mut self) -> Result<Option<u16>, Fault> {
        if let Some(head) = self.to_repeat.next() {
            return self.claim(head).map(|()| Some(head));
        }
        let Some(chain) = self.queue.iter(self.memory)?.next() else { return Ok(None) };
        let head = chain.head_index();
        self.claim(head)?;
        match &mut self.order {
            Order::AsFinished(record) => record.note_taken(head)?,
            Order::AsTaken(waiting) => waiting.push_back(head),
        }
        Ok(Some(head))
    }

    fn claim(&mut self, head: u16) -> Result<(), Fault> {
        let state = self.heads.get_mut(usize::from(head)).filter(|state| **state == Head::Free);
        *state.ok_or(Fault::BadHead(head))? = Head::Running;
        Ok(())
    }

    /// Gives back a head from [`Self::take`], now or as soon as the order allows.
    pub fn finish(&mut self, head: u16, written_bytes: u32) -> Result<(), Fault> {
        match &mut self.order {
            Order::AsFinished(record) => {
                record.begin_completion(head, self.queue.next_used())?;
                self.queue.add_used(self.memory, head, written_bytes)?;
                record.end_completion(head)?;
                self.heads[usize::from(head)] = Head::Free;
            }
            Order::AsTaken(waiting) => {
                self.heads[usize::from(head)] = Head::Finished { written_bytes };
                while let Some(&oldest) = waiting.front()
                    && let Head::Finished { written_bytes } = self.heads[usize::from(oldest)]
                {
                    self.queue.add_used(self.memory, oldest, written_bytes)?;
                    self.heads[usize::from(oldest)] = Head::Free;
                    waiting.pop_front();
                }
            }
        }
        Ok(())
    }

    /// Whether the driver wants an interrupt for the completions since this was last asked.
    pub fn wants_interrupt(&mut self) -> Result<bool, Fault> {
        Ok(self.queue.needs_notification(self.memory)?)
    }

    /// Asks the driver to kick, and says whether a request has come in the meantime.
    pub fn ask_for_kicks(&mut self) -> Result<bool, Fault> {
        Ok(self.queue.enable_notification(self.memory)?)
    }

    pub fn decline_kicks(&mut self) -> Result<(), Fault> {
        Ok(self.queue.disable_notification(self.memory)?)
    }
}
