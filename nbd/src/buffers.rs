//! One connection's share of the host's buffer budget.
//!
//! Buffers are anonymous mappings: the kernel zeroes only the pages that are touched, and takes
//! them back on release, which an allocator's per-thread arena would not.

use std::cell::RefCell;
use std::io;
use std::ops::{Deref, DerefMut};
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use coppice_runtime::{Budget, Reservation};
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use memmap2::MmapMut;

/// A connection gets no further buffer while it uses this much.
const LENT_BYTES_MAX: usize = 8 << 20;
/// Spare buffers of other sizes are released before a connection grows past this.
const HELD_BYTES_MAX: usize = 2 * LENT_BYTES_MAX;
const CAPACITY_BYTES_MIN: usize = 4096;
/// Every connection shares the budget's lock, so it is not consulted for each request.
const SHORTAGE_CHECK_PERIOD: Duration = Duration::from_millis(1);

struct Mapping {
    memory: MmapMut,
    _reservation: Option<Reservation>,
}

#[derive(Default)]
struct Stock {
    /// Indexed by the logarithm of the capacity.
    spares: [Vec<Mapping>; 32],
    spare_bytes: usize,
    lent_bytes: usize,
}

/// Bytes left over from an earlier request of the same connection, or zeroes.
pub(crate) struct Buffer {
    /// `None` only while being dropped.
    mapping: Option<Mapping>,
    length: usize,
    home: Option<Rc<RefCell<Stock>>>,
}

impl Buffer {
    /// A buffer outside the budget.
    pub fn unbudgeted(length: usize) -> io::Result<Self> {
        let mapping = Mapping { memory: MmapMut::map_anon(length)?, _reservation: None };
        Ok(Self { mapping: Some(mapping), length, home: None })
    }

    pub fn is_budgeted(&self) -> bool {
        self.home.is_some()
    }

    pub fn truncate(&mut self, length: usize) {
        self.length = self.length.min(length);
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.mapping.as_ref().map_or(&[], |mapping| &mapping.memory[..self.length])
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.mapping.as_mut().map_or(&mut [], |mapping| &mut mapping.memory[..self.length])
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let (Some(home), Some(mapping)) = (&self.home, self.mapping.take()) {
            let (mut stock, capacity) = (home.borrow_mut(), mapping.memory.len());
            stock.lent_bytes -= capacity;
            stock.spare_bytes += capacity;
            stock.spares[capacity.ilog2() as usize].push(mapping);
        }
    }
}

/// Lends buffers, and keeps those that come back for the next request.
pub(crate) struct Pool {
    budget: Budget,
    stock: Rc<RefCell<Stock>>,
    place_in_queue: Option<LocalBoxFuture<'static, Reservation>>,
    shortage_checked: Instant,
    was_short: bool,
}

impl Pool {
    pub fn new(budget: Budget) -> Self {
        Self {
            budget,
            stock: Rc::default(),
            place_in_queue: None,
            shortage_checked: Instant::now(),
            was_short: false,
        }
    }

    /// A buffer, if one can be had without waiting.
    pub fn try_take(&self, length: usize) -> io::Result<Option<Buffer>> {
        if self.is_at_limit() {
            return Ok(None);
        }
        let capacity = capacity_for(length);
        let spare = self.stock.borrow_mut().spares[capacity.ilog2() as usize].pop();
        if let Some(mapping) = spare {
            self.stock.borrow_mut().spare_bytes -= capacity;
            return Ok(Some(self.lend(mapping, length)));
        }
        if self.held_bytes() + capacity > HELD_BYTES_MAX {
            self.release_spares();
        }
        self.budget.try_reserve(capacity).map(|granted| self.map(granted, length)).transpose()
    }

    /// Like [`try_take`](Self::try_take), but queues for the budget. After `None`, ask for the
    /// same length again whenever `context` is woken or a buffer has been dropped.
    pub fn take(&mut self, length: usize, context: &mut Context<'_>) -> io::Result<Option<Buffer>> {
        if self.place_in_queue.is_none() {
            let buffer = self.try_take(length)?;
            if buffer.is_some() || self.is_at_limit() {
                return Ok(buffer);
            }
        }
        let turn = self.place_in_queue.get_or_insert_with(|| {
            let budget = self.budget.clone();
            async move { budget.reserve(capacity_for(length)).await }.boxed_local()
        });
        let Poll::Ready(granted) = turn.poll_unpin(context) else { return Ok(None) };
        self.place_in_queue = None;
        self.map(granted, length).map(Some)
    }

    /// Whether anyone on the host is waiting for the budget, this connection included.
    pub fn is_budget_short(&mut self, now: Instant) -> bool {
        if now - self.shortage_checked >= SHORTAGE_CHECK_PERIOD {
            self.shortage_checked = now;
            // Free bytes go to the first in the queue, so none is left while there is a queue.
            self.was_short = self.budget.try_reserve(1).is_none();
        }
        self.was_short || self.place_in_queue.is_some()
    }

    pub fn release_spares(&self) {
        let mut stock = self.stock.borrow_mut();
        stock.spares = Default::default();
        stock.spare_bytes = 0;
    }

    pub fn held_bytes(&self) -> usize {
        let stock = self.stock.borrow();
        stock.lent_bytes + stock.spare_bytes
    }

    fn is_at_limit(&self) -> bool {
        self.stock.borrow().lent_bytes >= LENT_BYTES_MAX
    }

    fn map(&self, granted: Reservation, length: usize) -> io::Result<Buffer> {
        let memory = MmapMut::map_anon(capacity_for(length))?;
        Ok(self.lend(Mapping { memory, _reservation: Some(granted) }, length))
    }

    fn lend(&self, mapping: Mapping, length: usize) -> Buffer {
        self.stock.borrow_mut().lent_bytes += mapping.memory.len();
        Buffer { mapping: Some(mapping), length, home: Some(self.stock.clone()) }
    }
}

fn capacity_for(length: usize) -> usize {
    length.max(CAPACITY_BYTES_MIN).next_power_of_two()
}
