//! A guest's disk, which moves from host to host and from a volume to its branch.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::Result;
use coppice_vhost_client::{Client, Options, Request};
use rand::RngExt;
use rustix::fs::{FallocateFlags, fallocate};

use super::history::{EXISTS, GONE, History};
use super::world::Worker;
use crate::support::{Nbd, noise};

const DISK_BYTES: usize = 8 << 20;
const PIECE_BYTES: usize = 1 << 20;
const BLOCK_BYTES: usize = 4096;
const SECTOR_BYTES: usize = 512;

#[derive(Clone, Copy)]
pub enum FrontEnd {
    Nbd,
    VhostUser,
    File,
}

enum Disk {
    Nbd(Nbd),
    VhostUser(Client),
    File(File),
}

impl FrontEnd {
    fn option(self) -> &'static str {
        match self {
            Self::Nbd => "--nbd",
            Self::VhostUser => "--vhost-user",
            Self::File => "--file",
        }
    }

    fn open(self, path: &Path) -> Result<Disk> {
        let options = Options { depth: 2, ..Options::default() };
        Ok(match self {
            Self::Nbd => Disk::Nbd(Nbd::connect(path)?),
            Self::VhostUser => Disk::VhostUser(Client::connect(path, options)?),
            Self::File => Disk::File(File::options().read(true).write(true).open(path)?),
        })
    }
}

impl Disk {
    fn read(&mut self, offset: usize, length: usize) -> Result<Vec<u8>> {
        Ok(match self {
            Self::Nbd(nbd) => nbd.read(offset as u64, length)?,
            Self::VhostUser(client) => client.queues[0].read(offset as u64, length)?,
            Self::File(file) => {
                let mut data = vec![0; length];
                file.read_exact_at(&mut data, offset as u64)?;
                data
            }
        })
    }

    fn write(&mut self, offset: u64, data: &[u8]) -> Result<()> {
        match self {
            Self::Nbd(nbd) => nbd.write(offset, data)?,
            Self::VhostUser(client) => client.queues[0].write(offset, data)?,
            Self::File(file) => file.write_all_at(data, offset)?,
        }
        Ok(())
    }

    fn trim(&mut self, offset: u64, length: u64) -> Result<()> {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        match self {
            Self::Nbd(nbd) => nbd.trim(offset, length)?,
            Self::VhostUser(client) => {
                client.queues[0].run(Request::Discard { offset, length: length as usize })?
            }
            Self::File(file) => fallocate(file, punch, offset, length)?,
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        match self {
            Self::Nbd(nbd) => nbd.flush()?,
            Self::VhostUser(client) => client.queues[0].run(Request::Flush)?,
            Self::File(file) => file.sync_data()?,
        }
        Ok(())
    }
}

struct Guest {
    volume: String,
    /// As of the last flush that was acknowledged.
    durable: Vec<u8>,
    /// The writes since then. After a failure the disk may hold any prefix of them.
    unflushed: Vec<(usize, Vec<u8>)>,
    history: History<Vec<u8>>,
}

pub fn work(mut worker: Worker, front_end: FrontEnd) {
    let mut guest = Guest {
        volume: worker.name.to_owned(),
        durable: vec![0; DISK_BYTES],
        unflushed: Vec::new(),
        history: History::new(|worker, reference, state: &Vec<u8>| check(worker, reference, state)),
    };
    worker.insist(&["create", &guest.volume, "--size", &DISK_BYTES.to_string()], EXISTS);
    for generation in 0.. {
        guest.stay_until_done(&mut worker, front_end);
        if worker.is_over() {
            break;
        }
        if worker.one_in(4) {
            let heir = format!("{}-{generation}", worker.name);
            guest.history.close(&mut worker);
            worker.insist(&["branch", &guest.volume, &heir], EXISTS);
            worker.insist(&["delete", &guest.volume, "--with-checkpoints"], GONE);
            guest.volume = heir;
        }
    }
    guest.history.close(&mut worker);
    check(&mut worker, &guest.volume, &guest.durable);
}

fn check(worker: &mut Worker, reference: &str, expected: &[u8]) {
    let file = format!("{}.raw", worker.name);
    worker.insist(&["export", reference, &file], "");
    assert!(fs::read(worker.world.path(&file)).unwrap() == expected, "{reference} has changed");
}

impl Guest {
    /// Ends with every write flushed and the volume detached.
    fn stay_until_done(&mut self, worker: &mut Worker, front_end: FrontEnd) {
        loop {
            let (start, host, path) = worker.persist(|worker, host| {
                let (start, path) = (worker.world.now(), format!("{}.{host}", worker.name));
                let attach = ["attach", &self.volume, front_end.option(), &path];
                match worker.attempt(host, &attach) {
                    // The other host has come back with its attachment.
                    Err(said) if said.contains("is attached at") => {
                        self.detach(worker, host).and_then(|()| worker.attempt(host, &attach))
                    }
                    outcome => outcome,
                }
                .map(|()| (start, host, worker.world.path(&path)))
            });
            match front_end.open(&path).and_then(|mut disk| self.stay(worker, &mut disk)) {
                Ok(()) => return worker.persist(|worker, host| self.detach(worker, host)),
                Err(failure) => worker.world.excuse(start, &[host], failure),
            }
        }
    }

    fn detach(&self, worker: &Worker, host: usize) -> Result<(), String> {
        match worker.attempt(host, &["detach", &self.volume]) {
            Err(said) if said.contains("is not attached") => Ok(()),
            outcome => outcome,
        }
    }

    fn stay(&mut self, worker: &mut Worker, disk: &mut Disk) -> Result<()> {
        let pieces = (0..DISK_BYTES).step_by(PIECE_BYTES).map(|at| disk.read(at, PIECE_BYTES));
        self.accept(&pieces.collect::<Result<Vec<_>>>()?.concat());
        while worker.goes_on(100) && !worker.one_in(150) {
            for _ in 0..worker.dice.random_range(1..5) {
                let (offset, length) = any_range(worker);
                if worker.one_in(10) {
                    self.unflushed.push((offset, vec![0; length]));
                    disk.trim(offset as u64, length as u64)?;
                } else {
                    let data = noise(worker.dice.random(), length);
                    self.unflushed.push((offset, data.clone()));
                    disk.write(offset as u64, &data)?;
                }
            }
            disk.flush()?;
            for (offset, data) in self.unflushed.drain(..) {
                self.durable[offset..][..data.len()].copy_from_slice(&data);
            }
            let (offset, length) = any_range(worker);
            let is_right = disk.read(offset, length)? == self.durable[offset..][..length];
            assert!(is_right, "{} has wrong data at {offset}", self.volume);
            if worker.one_in(40) {
                self.history.extend(worker, &self.volume, &self.durable);
            }
        }
        Ok(())
    }

    /// Finds the prefix of the unflushed writes that the disk has kept.
    fn accept(&mut self, found: &[u8]) {
        for (mut offset, data) in self.unflushed.drain(..) {
            let (head, rest) = data.split_at(data.len().min(BLOCK_BYTES - offset % BLOCK_BYTES));
            for part in std::iter::once(head).chain(rest.chunks(BLOCK_BYTES)) {
                if self.durable == found {
                    return;
                }
                self.durable[offset..][..part.len()].copy_from_slice(part);
                offset += part.len();
            }
        }
        assert!(self.durable == found, "{} has lost flushed writes", self.volume);
    }
}

fn any_range(worker: &mut Worker) -> (usize, usize) {
    let sectors_max = if worker.one_in(8) { 512 } else { 16 };
    let length = SECTOR_BYTES * worker.dice.random_range(1..=sectors_max);
    (SECTOR_BYTES * worker.dice.random_range(0..=(DISK_BYTES - length) / SECTOR_BYTES), length)
}
