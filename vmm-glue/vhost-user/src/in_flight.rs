//! The record of requests in flight, kept in memory that the VMM holds across our restarts.
//!
//! The front end only stores this memory, so its layout is ours. Each queue has an array of
//! 64-bit words: the format, the completion in progress, and for each descriptor the serial number
//! of the request that it heads, or zero. Every step is one store, so a kill between any two
//! leaves a state that [`Record::recover`] understands.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, memfd_create};
use vhost::vhost_user::message::VhostUserInflight;
use vm_memory::{Bytes, FileOffset, GuestAddress, GuestMemoryMmap};

use crate::config::{QUEUE_SIZE_MAX, QUEUES_MAX};
use crate::fault::Fault;

/// The last byte is the version.
const FORMAT: [u8; 8] = *b"coppice\x01";
const FORMAT_WORD: u64 = 0;
/// Zero, or `IN_PROGRESS | used index before the completion << 16 | head`.
const COMPLETION_WORD: u64 = 1;
const IN_PROGRESS: u64 = 1 << 32;
/// The header fills a cache line, so that queues share none.
const FIRST_SERIAL_WORD: u64 = 8;
/// Room for the largest ring, because a virtio-mmio guest may pick one larger than its VMM named.
const QUEUE_BYTES: u64 = 8 * (FIRST_SERIAL_WORD + QUEUE_SIZE_MAX as u64);

/// The records of all queues.
pub(crate) struct Records {
    memory: GuestMemoryMmap,
}

impl Records {
    /// Empty records, for the front end to keep.
    pub fn create(shape: &VhostUserInflight) -> Result<(VhostUserInflight, File), Fault> {
        let mmap_size = Self::bytes(shape)?;
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(memfd_create("coppice-in-flight", flags)?);
        file.set_len(mmap_size)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        for queue in 0..u64::from(shape.num_queues) {
            file.write_all_at(&FORMAT, queue * QUEUE_BYTES)?;
        }
        Ok((VhostUserInflight { mmap_size, mmap_offset: 0, ..*shape }, file))
    }

    pub fn open(shape: &VhostUserInflight, file: File) -> Result<Self, Fault> {
        let bytes = Self::bytes(shape)?;
        let cannot_shrink = fcntl_get_seals(&file).is_ok_and(|s| s.contains(SealFlags::SHRINK));
        if !cannot_shrink || file.metadata()?.len() < bytes || shape.mmap_offset != 0 {
            return Err(Fault::ForeignRecord);
        }
        let region = (GuestAddress(0), bytes as usize, Some(FileOffset::new(file, 0)));
        Ok(Self { memory: GuestMemoryMmap::from_ranges_with_files([region])? })
    }

    pub fn of_queue(&self, index: u32) -> Result<Record, Fault> {
        let start = u64::from(index) * QUEUE_BYTES;
        let record = Record { memory: self.memory.clone(), start, last_serial: 0 };
        let is_ours = record.load(FORMAT_WORD).is_ok_and(|word| word.to_ne_bytes() == FORMAT);
        if is_ours { Ok(record) } else { Err(Fault::ForeignRecord) }
    }

    fn bytes(shape: &VhostUserInflight) -> Result<u64, Fault> {
        if shape.num_queues > QUEUES_MAX {
            return Err(Fault::NoSuchQueue(u32::from(shape.num_queues) - 1));
        }
        Ok(u64::from(shape.num_queues) * QUEUE_BYTES)
    }
}

/// One queue's record.
pub(crate) struct Record {
    memory: GuestMemoryMmap,
    start: u64,
    last_serial: u64,
}

impl Record {
    /// The heads that were taken from the ring and never completed, oldest first.
    pub fn recover(&mut self, used_index: u16) -> Result<Vec<u16>, Fault> {
        let completion = self.load(COMPLETION_WORD)?;
        let (head, used_index_before) = (completion as u16, (completion >> 16) as u16);
        if completion != 0 && used_index_before != used_index {
            self.end_completion(head)?;
        }
        self.store(COMPLETION_WORD, 0)?;
        let mut unfinished = Vec::new();
        for head in 0..QUEUE_SIZE_MAX {
            match self.load(serial_word(head))? {
                0 => {}
                serial => unfinished.push((serial, head)),
            }
        }
        unfinished.sort_unstable();
        self.last_serial = unfinished.last().map_or(0, |&(serial, _)| serial);
        Ok(unfinished.into_iter().map(|(_, head)| head).collect())
    }

    /// Call in ring order, before the request has any effect.
    pub fn note_taken(&mut self, head: u16) -> Result<(), Fault> {
        self.last_serial = self.last_serial.saturating_add(1);
        self.store(serial_word(head), self.last_serial)
    }

    /// Call before the used index moves on from `used_index`.
    pub fn begin_completion(&self, head: u16, used_index: u16) -> Result<(), Fault> {
        self.store(COMPLETION_WORD, IN_PROGRESS | u64::from(used_index) << 16 | u64::from(head))
    }

    /// Call once the used index has moved.
    pub fn end_completion(&self, head: u16) -> Result<(), Fault> {
        self.store(serial_word(head), 0)?;
        self.store(COMPLETION_WORD, 0)
    }

    fn load(&self, word: u64) -> Result<u64, Fault> {
        Ok(self.memory.load(GuestAddress(self.start + 8 * word), Ordering::Acquire)?)
    }

    fn store(&self, word: u64, value: u64) -> Result<(), Fault> {
        Ok(self.memory.store(value, GuestAddress(self.start + 8 * word), Ordering::Release)?)
    }
}

fn serial_word(head: u16) -> u64 {
    FIRST_SERIAL_WORD + u64::from(head % QUEUE_SIZE_MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn records() -> (Records, File) {
        let (shape, file) = Records::create(&VhostUserInflight::new(0, 0, 2, 128)).unwrap();
        (Records::open(&shape, file.try_clone().unwrap()).unwrap(), file)
    }

    #[test]
    fn a_kill_at_any_step_of_a_completion_neither_loses_nor_repeats_it() {
        for steps in 0..=4 {
            let (records, _) = records();
            let mut record = records.of_queue(1).unwrap();
            [9, 0, 5].into_iter().for_each(|head| record.note_taken(head).unwrap());
            let mut used_index = u16::MAX;
            for step in 0..steps {
                match step {
                    0 => record.begin_completion(0, used_index).unwrap(),
                    1 => used_index = 0,
                    2 => record.store(serial_word(0), 0).unwrap(),
                    _ => record.end_completion(0).unwrap(),
                }
            }
            let mut expected = if steps < 2 { vec![9, 0, 5] } else { vec![9, 5] };
            let mut successor = records.of_queue(1).unwrap();
            assert_eq!(successor.recover(used_index).unwrap(), expected);

            successor.note_taken(2).unwrap();
            expected.push(2);
            assert_eq!(records.of_queue(1).unwrap().recover(used_index).unwrap(), expected);
            assert!(records.of_queue(0).unwrap().recover(0).unwrap().is_empty());
        }
    }

    #[test]
    fn a_newer_format_is_refused() {
        let (records, file) = records();
        file.write_all_at(b"coppice\x02", 0).unwrap();
        assert!(matches!(records.of_queue(0), Err(Fault::ForeignRecord)));
    }
}
