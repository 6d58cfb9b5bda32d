//! Real power cuts: the file system under a busy host is shut down without flushing anything.
//! `COPPICE_POWER_CUTS` says how many.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::seq::IteratorRandom;
use rand::{RngExt, SeedableRng};
use rustix::process::Signal;

use crate::support::{self, GIB, Host, LoopMount, Nbd, noise};

const BLOCK: usize = 4096;
const BLOCKS: usize = 2048;
const WRITERS: u64 = 3;
const COPIES_MAX: usize = 4;

/// For each block, the stamp that its contents come from. 0 is a hole.
type State = Vec<u64>;

fn block_of(stamp: u64) -> Vec<u8> {
    let mut block = if stamp == 0 { vec![0; BLOCK] } else { noise(stamp, BLOCK) };
    block[..8].copy_from_slice(&stamp.to_le_bytes());
    block
}

fn state_of(name: &str, contents: &[u8]) -> State {
    let stamp = |(index, block): (usize, &[u8])| {
        let stamp = u64::from_le_bytes(*block.first_chunk().unwrap());
        assert!(block == block_of(stamp), "block {index} of {name} is torn");
        stamp
    };
    contents.chunks(BLOCK).enumerate().map(stamp).collect()
}

/// Set just before the cut. What is acknowledged after that is not relied on.
struct Power(AtomicBool);

impl Power {
    fn is_on(&self) -> bool {
        self.0.load(Ordering::SeqCst)
    }

    /// `None` if the cut may have come first. Before it, nothing may fail.
    fn outlasts(&self, outcome: Result<(), impl std::fmt::Debug>) -> Option<()> {
        self.is_on().then(|| outcome.unwrap())
    }

    fn run(&self, host: &Host, arguments: &[&str]) -> Option<()> {
        let output = support::output(&mut host.command(arguments));
        self.outlasts(if output.status.success() { Ok(()) } else { Err((arguments, output)) })
    }
}

/// One volume, with the checkpoints and branches made of it.
struct Writer {
    name: String,
    random: SmallRng,
    /// At the last barrier.
    durable: State,
    /// The blocks and stamps written since, in order.
    pending: Vec<(usize, u64)>,
    /// How many of those had completed when the last request began.
    completed: usize,
    copies: BTreeMap<String, State>,
    /// The copy that was being made or deleted at the cut.
    in_doubt: Option<String>,
}

impl Writer {
    fn step(&mut self, host: &Host, disk: &mut Nbd, power: &Power) -> Option<()> {
        self.completed = self.pending.len();
        let count =
            1 + self.random.random_range(0..4_usize).pow(3) * self.random.random_range(0..3);
        let first = self.random.random_range(0..=BLOCKS - count);
        let (blocks, offset) = (first..first + count, (first * BLOCK) as u64);
        match self.random.random_range(0..200) {
            choice @ ..170 => {
                let changes: Vec<_> = blocks.map(|block| (block, self.random.random())).collect();
                let data: Vec<u8> =
                    changes.iter().flat_map(|&(_, stamp)| block_of(stamp)).collect();
                self.pending.extend(changes);
                if choice >= 3 {
                    return power.outlasts(disk.write(offset, &data));
                }
                power.outlasts(disk.write_fua(offset, &data))?;
            }
            170..194 => {
                self.pending.extend(blocks.map(|block| (block, 0)));
                return power.outlasts(disk.trim(offset, (count * BLOCK) as u64));
            }
            194..197 => power.outlasts(disk.flush())?,
            _ if self.copies.len() == COPIES_MAX => return self.delete_copy(host, power),
            197 => {
                let name = format!("{}-{:x}", self.name, self.random.random::<u64>());
                return self.copy(host, power, &name, &["branch", &self.name.clone(), &name]);
            }
            _ => {
                let (name, label) =
                    (self.name.clone(), format!("c{:x}", self.random.random::<u64>()));
                self.copy(host, power, &format!("{name}@{label}"), &["checkpoint", &name, &label])?;
            }
        }
        self.durable = self.latest();
        self.pending.clear();
        Some(())
    }

    fn latest(&self) -> State {
        let mut state = self.durable.clone();
        self.pending.iter().for_each(|&(block, stamp)| state[block] = stamp);
        state
    }

    fn copy(&mut self, host: &Host, power: &Power, name: &str, command: &[&str]) -> Option<()> {
        self.copies.insert(name.to_owned(), self.latest());
        self.in_doubt = Some(name.to_owned());
        power.run(host, command)?;
        self.in_doubt = None;
        Some(())
    }

    fn delete_copy(&mut self, host: &Host, power: &Power) -> Option<()> {
        let name = self.copies.keys().choose(&mut self.random).unwrap().clone();
        self.in_doubt = Some(name.clone());
        power.run(host, &["delete", &name])?;
        self.in_doubt = None;
        self.copies.remove(&name).map(drop)
    }

    /// Checks what is left, and goes on from there. Returns how many unflushed blocks were lost.
    fn recover(&mut self, host: &Host, names: &[String]) -> usize {
        let name = &self.name;
        let attachment = &host.json(&["info", name])["attachments"][0];
        // It may come back only if it lost nothing, as when the cut came before its first write.
        let is_serving = attachment["state"] != "failed";
        assert_eq!(Nbd::connect(&host.nbd_socket(name)).is_ok(), is_serving, "{attachment}");

        let found = state_of(name, &host.connect(name).read(0, BLOCKS * BLOCK).unwrap());
        let mut state = std::mem::replace(&mut self.durable, found.clone());
        let mut pending = std::mem::take(&mut self.pending).into_iter();
        if is_serving {
            eprintln!("{name} serves on, with {} unflushed blocks", self.completed);
            pending.by_ref().take(self.completed).for_each(|(block, stamp)| state[block] = stamp);
        }
        while state != found {
            let next = pending.next();
            let (block, stamp) = next.unwrap_or_else(|| panic!("{name} lost writes: {attachment}"));
            state[block] = stamp;
        }
        if let Some(copy) = self.in_doubt.take().filter(|copy| !names.contains(copy)) {
            self.copies.remove(&copy);
        }
        for (copy, expected) in &self.copies {
            assert!(state_of(copy, &host.contents(copy)) == *expected, "{copy} has changed");
        }
        pending.len()
    }
}

#[test]
fn no_acknowledged_write_is_lost() {
    let cuts = std::env::var("COPPICE_POWER_CUTS").map_or(6, |count| count.parse().unwrap());
    let mount = LoopMount::ext4(2 * GIB);
    let mut host = Host::start_at(mount.path().join("data"), &["--memory", "128M"]);
    let writer = |seed| {
        let name = format!("disk-{seed}");
        host.create(&name, &(BLOCKS * BLOCK).to_string());
        let (random, durable) = (SmallRng::seed_from_u64(seed), vec![0; BLOCKS]);
        Writer {
            name,
            random,
            durable,
            pending: vec![],
            completed: 0,
            copies: BTreeMap::new(),
            in_doubt: None,
        }
    };
    let mut writers: Vec<_> = (0..WRITERS).map(writer).collect();
    let mut random = SmallRng::seed_from_u64(WRITERS);
    let mut lost_blocks = 0;
    for cut in 0..cuts {
        let power = Power(AtomicBool::new(true));
        std::thread::scope(|scope| {
            let (host, power) = (&host, &power);
            for writer in &mut writers {
                let mut disk = host.connect(&writer.name);
                scope.spawn(move || while writer.step(host, &mut disk, power).is_some() {});
            }
            // In every other round the host reclaims only when it chooses to.
            scope.spawn(move || while cut % 2 == 0 && power.run(host, &["gc"]).is_some() {});
            // Some cuts come early, while logs are still being opened.
            let millis = if cut % 3 == 2 { 0..20 } else { 20..900 };
            std::thread::sleep(Duration::from_millis(random.random_range(millis)));
            power.0.store(false, Ordering::SeqCst);
            mount.cut_power();
            host.signal(Signal::KILL);
        });
        host.kill();
        mount.remount();
        host.restart();

        eprintln!("checking after cut {cut}");
        let names = host.names();
        lost_blocks +=
            writers.iter_mut().map(|writer| writer.recover(&host, &names)).sum::<usize>();
        let expected = writers.iter().flat_map(|writer| writer.copies.keys().chain([&writer.name]));
        let mut expected: Vec<_> = expected.cloned().collect();
        expected.sort();
        assert_eq!(names, expected);
        host.run(&["fsck"]);
    }
    assert!(lost_blocks > 0, "nothing unflushed was lost, so these were no power cuts");
}
