//! What the workers share, and what each may expect of a cluster under fire.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use coppice_testbed::Minio;
use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tempfile::TempDir;

use crate::support::{self, BINARY, Host, Mount, PATIENCE, S3Access};

pub struct World {
    seed: u64,
    directories: [PathBuf; 2],
    pub gateways: [S3Access; 2],
    pub store: S3Access,
    /// Of each host: twice the number of its outages, and odd during one.
    outages: [AtomicU64; 2],
    is_over: AtomicBool,
    /// Each worker's rounds, and when it began the last.
    pulses: Mutex<BTreeMap<&'static str, (u64, Instant)>>,
    events: Mutex<BTreeMap<&'static str, u64>>,
    pub mounts: Mutex<BTreeMap<String, Mount>>,
    scratch: TempDir,
}

/// The outages so far. A failure needs a later one as its cause.
#[derive(Clone, Copy)]
pub struct Moment([u64; 2]);

impl World {
    pub fn new(seed: u64, hosts: &[Host; 2], minio: &Minio) -> Self {
        let variables = Minio::environment(minio.address());
        let [key_id, secret] =
            ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"].map(|name| variables[name].clone());
        Self {
            seed,
            directories: hosts.each_ref().map(|host| host.data().to_owned()),
            gateways: hosts.each_ref().map(Host::s3),
            store: S3Access { address: minio.address(), key_id, secret },
            outages: Default::default(),
            is_over: Default::default(),
            pulses: Default::default(),
            events: Default::default(),
            mounts: Default::default(),
            scratch: tempfile::Builder::new().prefix("coppice-").tempdir().unwrap(),
        }
    }

    pub fn dice(&self, name: &str) -> SmallRng {
        let mix = |sum: u64, byte| sum.rotate_left(7) ^ u64::from(byte);
        SmallRng::seed_from_u64(name.bytes().fold(self.seed, mix))
    }

    pub fn spawn(self: &Arc<Self>, name: &'static str, work: fn(Worker)) -> JoinHandle<()> {
        self.pulses.lock().insert(name, (0, Instant::now()));
        let worker = Worker { name, world: self.clone(), dice: self.dice(name) };
        let life = move || {
            keep_descriptors_private();
            work(worker);
        };
        thread::Builder::new().name(name.into()).spawn(life).unwrap()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub fn command(&self, host: usize, arguments: &[&str]) -> Command {
        let mut command = Command::new(BINARY);
        command.env("COPPICE_DATA", &self.directories[host]).current_dir(&self.scratch);
        command.envs(Minio::environment(self.store.address)).args(arguments).stdin(Stdio::null());
        command
    }

    pub fn during_outage(&self, host: usize, outage: impl FnOnce()) {
        self.outages[host].fetch_add(1, SeqCst);
        outage();
        self.outages[host].fetch_add(1, SeqCst);
    }

    pub fn now(&self) -> Moment {
        Moment(self.outages.each_ref().map(|count| count.load(SeqCst)))
    }

    /// Fails the test unless one of `hosts` has been down at some time since `start`.
    #[track_caller]
    pub fn excuse(&self, start: Moment, hosts: &[usize], failure: impl Display) {
        let (before, now) = (start.0, self.now().0);
        let was_down = |&host: &usize| before[host] % 2 == 1 || before[host] != now[host];
        assert!(hosts.iter().any(was_down), "with no host down: {failure}");
        self.count("failures in outages");
        thread::sleep(Duration::from_millis(200));
    }

    pub fn count(&self, event: &'static str) {
        *self.events.lock().entry(event).or_default() += 1;
    }

    pub fn tally(&self) -> String {
        let (pulses, events) = (self.pulses.lock(), self.events.lock());
        let rounds = pulses.iter().map(|(name, (rounds, _))| format!("{rounds} rounds of {name}"));
        let events = events.iter().map(|(event, count)| format!("{count} {event}"));
        Vec::from_iter(events.chain(rounds)).join(", ")
    }

    pub fn is_in_full_swing(&self) -> bool {
        self.pulses.lock().values().all(|(rounds, _)| *rounds > 0)
    }

    pub fn assert_nobody_is_stuck(&self) {
        for (name, (_, last)) in self.pulses.lock().iter() {
            assert!(last.elapsed() < PATIENCE, "{name} is stuck");
        }
    }

    pub fn wind_down(&self) {
        self.is_over.store(true, SeqCst);
    }

    pub fn unmount_all(&self) {
        for name in std::mem::take(&mut *self.mounts.lock()).keys() {
            support::run(&mut self.command(0, &["unmount", name]));
        }
    }

    /// Leaves nothing mounted, whatever the workers are in the middle of.
    pub fn abandon(&self) {
        self.wind_down();
        self.mounts.lock().clear();
        for host in 0..2 {
            let image = self.path(&format!("image.{host}"));
            support::output(Command::new("umount").arg("-lc").arg(image));
        }
    }
}

/// A child that inherited a file on a mount would close it as it starts, and so wait for that
/// mount's host. The child may be that very host.
fn keep_descriptors_private() {
    // SAFETY: this new thread owns no descriptor yet, and the other threads keep their table.
    let result =
        unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_UNSHARE) };
    assert_eq!(result, 0, "{}", std::io::Error::last_os_error());
}

pub struct Worker {
    /// Also that of its volume.
    pub name: &'static str,
    pub world: Arc<World>,
    pub dice: SmallRng,
}

impl Worker {
    /// Rests before another round, unless the run is over.
    pub fn goes_on(&mut self, pause_millis: u64) -> bool {
        let pulse = |(rounds, last): &mut _| (*rounds, *last) = (*rounds + 1, Instant::now());
        self.world.pulses.lock().entry(self.name).and_modify(pulse);
        thread::sleep(Duration::from_millis(self.dice.random_range(0..2 * pause_millis)));
        !self.is_over()
    }

    pub fn is_over(&self) -> bool {
        self.world.is_over.load(SeqCst)
    }

    pub fn one_in(&mut self, count: u32) -> bool {
        self.dice.random_ratio(1, count)
    }

    pub fn any_host(&mut self) -> usize {
        self.dice.random_range(0..2)
    }

    /// The error is what the command printed.
    pub fn attempt(&self, host: usize, arguments: &[&str]) -> Result<(), String> {
        let output = support::output(&mut self.world.command(host, arguments));
        let said = String::from_utf8_lossy(&output.stderr);
        output.status.success().then_some(()).ok_or_else(|| format!("{arguments:?}: {said}"))
    }

    /// Repeats a step, on any host, for as long as outages explain its failures.
    #[track_caller]
    pub fn persist<T, E: Display>(
        &mut self,
        mut step: impl FnMut(&mut Self, usize) -> Result<T, E>,
    ) -> T {
        loop {
            let (start, host) = (self.world.now(), self.any_host());
            match step(self, host) {
                Ok(value) => return value,
                Err(failure) => self.world.excuse(start, &[0, 1], failure),
            }
        }
    }

    /// Runs a command. A repeat that says `already` shows that an earlier try took effect.
    #[track_caller]
    pub fn insist(&mut self, arguments: &[&str], already: &str) {
        let mut is_repeat = false;
        self.persist(|worker, host| match worker.attempt(host, arguments) {
            Err(said) if is_repeat && !already.is_empty() && said.contains(already) => Ok(()),
            outcome => outcome.inspect_err(|_| is_repeat = true),
        });
    }
}
