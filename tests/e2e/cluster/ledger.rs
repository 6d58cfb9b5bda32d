//! What a client has been promised.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::support::{Host, MIB, Nbd, NbdCommand, noise, wait_until};

const SECTOR_BYTES: usize = 512;

/// The contents of one volume, by the writes whose flushes were acknowledged.
#[derive(Clone)]
pub struct Ledger {
    pub contents: Vec<u8>,
    /// A write that failed, and that the volume may hold or not.
    doubtful: Option<(usize, Vec<u8>)>,
    dice: u64,
    pub sectors_per_write_max: usize,
}

impl Ledger {
    /// Creates a volume, and fills it.
    pub fn create(host: &Host, name: &str, size_mib: u64) -> (Self, Nbd) {
        let mut disk = host.create(name, &format!("{size_mib}M"));
        let dice = name.bytes().fold(size_mib, |sum, byte| sum.rotate_left(8) ^ u64::from(byte));
        let contents = noise(dice, (size_mib * MIB) as usize);
        for (offset, piece) in (0..).step_by(MIB as usize).zip(contents.chunks(MIB as usize)) {
            disk.write(offset, piece).unwrap();
        }
        disk.flush().unwrap();
        (Self { contents, doubtful: None, dice, sectors_per_write_max: 32 }, disk)
    }

    /// The ledger of a branch, whose writes will differ.
    pub fn branch(&self, seed: u64) -> Self {
        Self { dice: self.dice ^ seed << 32, ..self.clone() }
    }

    fn try_write(&mut self, disk: &mut Nbd) -> io::Result<()> {
        self.dice += 1;
        let mut dice = SmallRng::seed_from_u64(self.dice);
        let length = SECTOR_BYTES * dice.random_range(1..=self.sectors_per_write_max);
        let offset =
            SECTOR_BYTES * dice.random_range(0..=(self.contents.len() - length) / SECTOR_BYTES);
        let (_, data) = self.doubtful.insert((offset, noise(self.dice, length)));
        if dice.random() {
            disk.write_fua(offset as u64, data)?;
        } else {
            disk.write(offset as u64, data)?;
            disk.flush()?;
        }
        self.contents[offset..offset + length].copy_from_slice(data);
        self.doubtful = None;
        Ok(())
    }

    #[track_caller]
    pub fn write(&mut self, disk: &mut Nbd, count: usize) {
        (0..count).try_for_each(|_| self.try_write(disk)).unwrap();
    }

    /// Writes from before `event` until it is over, or until a write fails.
    pub fn write_during(
        &mut self,
        disk: &mut Nbd,
        event: impl FnOnce(&Progress),
    ) -> io::Result<()> {
        let progress = Progress::default();
        thread::scope(|scope| {
            let writer = scope.spawn(|| {
                let _stop = StopOnDrop(&progress);
                while !progress.is_over.load(Ordering::SeqCst) {
                    self.try_write(disk)?;
                    progress.count.fetch_add(1, Ordering::SeqCst);
                }
                Ok(())
            });
            let stop = StopOnDrop(&progress);
            progress.wait_for_more();
            event(&progress);
            drop(stop);
            writer.join().unwrap()
        })
    }

    #[track_caller]
    pub fn check(&mut self, disk: &mut Nbd) {
        let offsets = (0..disk.size_bytes).step_by(MIB as usize);
        let pieces = Vec::from_iter(offsets.map(|offset| disk.read(offset, MIB as usize).unwrap()));
        self.check_image(&pieces.concat());
    }

    /// Whatever this finds of a doubtful write must be found from now on.
    #[track_caller]
    pub fn check_image(&mut self, image: &[u8]) {
        if let Some((offset, data)) = self.doubtful.take() {
            let range = offset..offset + data.len();
            if image[range.clone()] == data {
                self.contents[range].copy_from_slice(&data);
            }
        }
        assert_eq!(image.len(), self.contents.len());
        let mut sectors = image.chunks(SECTOR_BYTES).zip(self.contents.chunks(SECTOR_BYTES));
        assert_eq!(sectors.position(|(found, promised)| found != promised), None, "a wrong sector");
    }
}

#[derive(Default)]
pub struct Progress {
    count: AtomicU64,
    is_over: AtomicBool,
}

impl Progress {
    /// Of acknowledged writes.
    pub fn count(&self) -> u64 {
        self.count.load(Ordering::SeqCst)
    }

    #[track_caller]
    pub fn wait_for_more(&self) {
        let goal = self.count() + 5;
        wait_until("more writes are acknowledged", || {
            assert!(!self.is_over.load(Ordering::SeqCst), "a write has failed");
            self.count() >= goal
        });
    }
}

struct StopOnDrop<'a>(&'a Progress);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.is_over.store(true, Ordering::SeqCst);
    }
}

/// Sends a write that is in no ledger, and that must be durable before it is acknowledged.
pub fn send_stray_write(disk: &mut Nbd) {
    disk.send(NbdCommand::WriteFua, 0, 0, 4096, &[0xee; 4096]).unwrap();
}
