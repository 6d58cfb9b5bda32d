//! The driver's side of a split virtqueue.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use vhost::vhost_user::Frontend;
use vhost::{VhostBackend, VringConfigData};
use virtio_bindings::virtio_ring::VRING_USED_F_NO_NOTIFY;
use virtio_queue::desc::split::Descriptor;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use crate::{Error, Result, Vmm};

const PATIENCE: Timespec = Timespec { tv_sec: 60, tv_nsec: 0 };
/// What the front end claims as its own address of guest address 0. Back ends only subtract it.
pub(crate) const FRONT_END_BASE: u64 = 1 << 40;

/// A ring that takes any descriptors, well formed or not.
pub struct Ring {
    memory: GuestMemoryMmap,
    size: u16,
    descriptors: u64,
    available: u64,
    used: u64,
    next_available: u16,
    next_used: u16,
    kicked_at: u16,
    event_index: bool,
    kick: EventFd,
    call: EventFd,
    socket: Arc<UnixStream>,
}

impl Ring {
    /// Each of the three parts gets room for the largest, the descriptor table.
    pub(crate) fn bytes(size: u16) -> u64 {
        3 * (16 * u64::from(size)).next_multiple_of(4096)
    }

    pub(crate) fn new(
        memory: GuestMemoryMmap,
        address: u64,
        size: u16,
        event_index: bool,
        socket: Arc<UnixStream>,
    ) -> Result<Self> {
        let part_bytes = Self::bytes(size) / 3;
        Ok(Self {
            memory,
            size,
            descriptors: address,
            available: address + part_bytes,
            used: address + 2 * part_bytes,
            next_available: 0,
            next_used: 0,
            kicked_at: 0,
            event_index,
            kick: EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?,
            call: EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?,
            socket,
        })
    }

    /// Hands the ring to a back end. As the place to resume QEMU names the used index, and the
    /// others the available one. None kicks.
    pub(crate) fn start(
        &mut self,
        front_end: &mut Frontend,
        socket: Arc<UnixStream>,
        index: usize,
        vmm: Vmm,
    ) -> Result<()> {
        self.socket = socket;
        let addresses = VringConfigData {
            queue_max_size: self.size,
            queue_size: self.size,
            desc_table_addr: FRONT_END_BASE + self.descriptors,
            used_ring_addr: FRONT_END_BASE + self.used,
            avail_ring_addr: FRONT_END_BASE + self.available,
            ..VringConfigData::default()
        };
        if vmm == Vmm::Qemu {
            front_end.set_vring_base(index, self.used_index()?)?;
        }
        front_end.set_vring_addr(index, &addresses)?;
        if vmm != Vmm::Qemu {
            front_end.set_vring_base(index, self.kicked_at)?;
        }
        front_end.set_vring_call(index, &self.call)?;
        Ok(front_end.set_vring_kick(index, &self.kick)?)
    }

    pub fn size(&self) -> u16 {
        self.size
    }

    pub fn memory(&self) -> &GuestMemoryMmap {
        &self.memory
    }

    /// How many requests the back end has completed, modulo 65,536.
    pub fn used_index(&self) -> Result<u16> {
        self.load(self.used + 2)
    }

    pub fn set_descriptor(&self, index: u16, descriptor: Descriptor) -> Result<()> {
        let address = GuestAddress(self.descriptors + 16 * u64::from(index));
        Ok(self.memory.write_obj(descriptor, address)?)
    }

    /// Queues the chain that starts at `head`. The back end sees it at the next [`Self::kick`].
    pub fn offer(&mut self, head: u16) -> Result<()> {
        self.store(self.available + 4 + 2 * u64::from(self.next_available % self.size), head)?;
        self.next_available = self.next_available.wrapping_add(1);
        Ok(())
    }

    /// Publishes what was offered, and wakes the back end if it asked for that.
    pub fn kick(&mut self) -> Result<()> {
        let offered = self.next_available.wrapping_sub(self.kicked_at);
        if offered == 0 {
            return Ok(());
        }
        self.store(self.available + 2, self.next_available)?;
        fence(Ordering::SeqCst);
        let wanted = if self.event_index {
            let event = self.load(self.used + 4 + 8 * u64::from(self.size))?;
            event.wrapping_sub(self.kicked_at) < offered
        } else {
            u32::from(self.load(self.used)?) & VRING_USED_F_NO_NOTIFY == 0
        };
        self.kicked_at = self.next_available;
        if wanted {
            self.kick.write(1)?;
        }
        Ok(())
    }

    /// The head of the next completed chain, and how many bytes the back end wrote to it.
    pub fn take_used(&mut self) -> Result<Option<(u32, u32)>> {
        if self.used_index()? == self.next_used {
            return Ok(None);
        }
        let address = GuestAddress(self.used + 4 + 8 * u64::from(self.next_used % self.size));
        let [head, written_bytes] = self.memory.read_obj::<[u32; 2]>(address)?.map(u32::from_le);
        self.next_used = self.next_used.wrapping_add(1);
        Ok(Some((head, written_bytes)))
    }

    /// Kicks, then sleeps until [`Self::take_used`] has something.
    pub fn wait(&mut self) -> Result<()> {
        self.kick()?;
        let mut hung_up = false;
        while self.used_index()? == self.next_used {
            if hung_up {
                return Err(Error::Disconnected);
            }
            self.store(self.available + 4 + 2 * u64::from(self.size), self.next_used)?;
            fence(Ordering::SeqCst);
            if self.used_index()? == self.next_used {
                hung_up = self.sleep()?;
            }
        }
        Ok(())
    }

    /// Waits for an interrupt, and says whether the back end hung up.
    fn sleep(&self) -> Result<bool> {
        // SAFETY: `self.call` keeps the descriptor open for longer than this function runs.
        let call = unsafe { BorrowedFd::borrow_raw(self.call.as_raw_fd()) };
        let mut watched =
            [PollFd::new(&call, PollFlags::IN), PollFd::new(&self.socket, PollFlags::RDHUP)];
        let ready = rustix::io::retry_on_intr(|| poll(&mut watched, Some(&PATIENCE)));
        if ready.map_err(std::io::Error::from)? == 0 {
            return Err(Error::TimedOut);
        }
        if !watched[0].revents().is_empty() {
            self.call.read()?;
        }
        Ok(!watched[1].revents().is_empty())
    }

    fn load(&self, address: u64) -> Result<u16> {
        Ok(u16::from_le(self.memory.load(GuestAddress(address), Ordering::Acquire)?))
    }

    fn store(&self, address: u64, value: u16) -> Result<()> {
        Ok(self.memory.store(value.to_le(), GuestAddress(address), Ordering::Release)?)
    }
}
