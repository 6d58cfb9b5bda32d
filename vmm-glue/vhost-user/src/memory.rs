//! The guest's memory, as the front end shares it.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use vhost::vhost_user::message::VhostUserMemoryRegion;
use vm_memory::{FileOffset, GuestAddress, GuestMemoryMmap, GuestRegionMmap};

use crate::config::MEMORY_REGIONS_MAX;
use crate::dirty_log::DirtyLog;
use crate::fault::Fault;

#[derive(Clone, Default)]
pub(crate) struct Memory {
    pub guest: GuestMemoryMmap,
    regions: Vec<VhostUserMemoryRegion>,
    /// Raised by `sigbus` before it puts zeroes in place of a region that lost its file.
    pub lost: Arc<AtomicBool>,
    log: Option<DirtyLog>,
}

impl Memory {
    pub fn logged_in(&self, log: Option<DirtyLog>) -> Self {
        Self { log, ..self.clone() }
    }

    /// Call this after writing to guest memory.
    pub fn note_written(&self, stretches: impl IntoIterator<Item = (GuestAddress, u32)>) {
        if let Some(log) = &self.log {
            stretches.into_iter().for_each(|(address, length)| log.mark(address, length.into()));
        }
    }

    pub fn add(&mut self, region: VhostUserMemoryRegion, file: File) -> Result<(), Fault> {
        if self.regions.len() == MEMORY_REGIONS_MAX {
            return Err(Fault::TooManyRegions);
        }
        let VhostUserMemoryRegion { guest_phys_addr, memory_size, mmap_offset, .. } = region;
        let metadata = file.metadata()?;
        if metadata.is_file() && metadata.len().saturating_sub(mmap_offset) < memory_size {
            return Err(Fault::MemoryTruncated);
        }
        let backing = Some(FileOffset::new(file, mmap_offset));
        let mapped = GuestRegionMmap::from_range(
            GuestAddress(guest_phys_addr),
            memory_size as usize,
            backing,
        )?;
        self.guest = self.guest.insert_region(Arc::new(mapped))?;
        self.regions.push(region);
        Ok(())
    }

    pub fn remove(&mut self, region: VhostUserMemoryRegion) -> Result<(), Fault> {
        let start = region.guest_phys_addr;
        let remaining = self.guest.remove_region(GuestAddress(start), region.memory_size);
        self.guest = remaining.or(Err(Fault::NoSuchRegion))?.0;
        self.regions.retain(|region| region.guest_phys_addr != start);
        Ok(())
    }

    /// Rings are named by addresses in the front end's own process.
    pub fn translate(&self, front_end_address: u64) -> Result<GuestAddress, Fault> {
        let within = |region: &VhostUserMemoryRegion| {
            let offset = front_end_address.checked_sub(region.user_addr)?;
            (offset < region.memory_size).then(|| GuestAddress(region.guest_phys_addr + offset))
        };
        self.regions.iter().find_map(within).ok_or(Fault::RingOutsideMemory)
    }

    /// Call this after reading guest memory and before acting on what was read.
    pub fn check_intact(&self) -> Result<(), Fault> {
        std::sync::atomic::fence(Ordering::Acquire);
        if self.lost.load(Ordering::Relaxed) { Err(Fault::MemoryTruncated) } else { Ok(()) }
    }
}
