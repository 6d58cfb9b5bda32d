//! A cluster that serves every front end at once while its hosts and nodes are killed.
//!
//! `COPPICE_SOAK_SECONDS` says for how long, and `COPPICE_SOAK_SEED` what happens. An odd seed adds a
//! cold store.

mod blocks;
mod history;
mod objects;
mod vitals;
mod world;

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use coppice_testbed::{Minio, unused_address};
use rand::RngExt;
use rand::rngs::SmallRng;

use self::blocks::FrontEnd;
use self::vitals::Vitals;
use self::world::{Worker, World};
use crate::support::{Cluster, Host, MIB, wait_until};

/// Small, so that every cache is full early, and what grows after that is a leak.
const BUDGETS: [&str; 2] = ["--memory=64M", "--cache=32M"];
/// The first host and node are killed only in this first part of the run.
const WARM_UP_SHARE: f64 = 0.125;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect(name))
}

/// The servers. Hosts come first, so that they go first.
struct Site {
    world: Arc<World>,
    hosts: [Host; 2],
    cluster: Cluster,
    minio: Minio,
}

impl Site {
    fn start(seed: u64) -> Self {
        let (cluster, minio) = (Cluster::start(), Minio::start().unwrap());
        let gateways = [(); 2].map(|()| unused_address().unwrap());
        let hosts = gateways.map(|gateway| {
            let gateway = format!("--s3={gateway}");
            let mut arguments = [&BUDGETS[..], &[&gateway]].concat();
            arguments.extend((seed % 2 == 1).then_some("--cold-store=s3://bucket/cold"));
            let listen = unused_address().unwrap().to_string();
            cluster.host_at(&listen, &arguments, Minio::environment(minio.address()))
        });
        Self { world: Arc::new(World::new(seed, &hosts, &minio)), hosts, cluster, minio }
    }

    /// Kills one process, and starts it again: at once, or after the others have taken over.
    fn strike(&mut self, dice: &mut SmallRng, is_host: bool, spares_first: bool) {
        let outage = Duration::from_millis([0, 500, 4500][dice.random_range(0..3)]);
        if is_host {
            let index = dice.random_range(usize::from(spares_first)..2);
            self.world.during_outage(index, || {
                self.hosts[index].kill();
                thread::sleep(outage);
                self.hosts[index].restart();
            });
        } else {
            let node = &mut self.cluster.nodes[dice.random_range(usize::from(spares_first)..3)];
            node.kill();
            thread::sleep(outage);
            node.restart();
        }
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        self.world.abandon();
    }
}

fn start_workers(world: &Arc<World>) -> Vec<JoinHandle<()>> {
    vec![
        world.spawn("nbd", |worker| blocks::work(worker, FrontEnd::Nbd)),
        world.spawn("vhost", |worker| blocks::work(worker, FrontEnd::VhostUser)),
        world.spawn("image", |worker| blocks::work(worker, FrontEnd::File)),
        world.spawn("files", objects::work_on_mounts),
        world.spawn("objects", objects::work_through_s3),
        world.spawn("linked", objects::work_on_bucket),
        world.spawn("janitor", collect_garbage),
    ]
}

fn collect_garbage(mut worker: Worker) {
    while worker.goes_on(5000) {
        if worker.one_in(3) {
            worker.insist(&["gc"], "");
        }
    }
}

#[test]
fn a_cluster_keeps_its_promises_and_its_size_through_kills() {
    let length = Duration::from_secs(setting("COPPICE_SOAK_SECONDS", 20));
    let mut site = Site::start(setting("COPPICE_SOAK_SEED", 1));
    let (mut dice, mut workers) = (site.world.dice("faults"), start_workers(&site.world));
    wait_until("all are at work", || {
        site.world.is_in_full_swing() || workers.iter().any(JoinHandle::is_finished)
    });

    let (start, mut vitals, mut kills) = (Instant::now(), Vitals::new(length), 0);
    let calm_max = (length / 6).min(Duration::from_secs(20));
    let mut next_blow = start + calm_max / 4;
    while start.elapsed() < length && !workers.iter().any(JoinHandle::is_finished) {
        if Instant::now() >= next_blow {
            site.strike(&mut dice, kills % 2 == 0, start.elapsed() > length.mul_f64(WARM_UP_SHARE));
            next_blow = Instant::now() + calm_max.mul_f64(dice.random_range(0.3..1.0));
            kills += 1;
        }
        site.world.assert_nobody_is_stuck();
        vitals.sample_if_due(&site, start.elapsed());
        thread::sleep(Duration::from_millis(50));
    }

    // Each worker checks all that it has once more.
    site.world.wind_down();
    wait_until("the workers finish", || {
        workers.extract_if(.., |it| it.is_finished()).for_each(|it| it.join().unwrap());
        workers.is_empty()
    });
    println!("{kills} kills; {}", site.world.tally());
    let host = &site.hosts[0];
    host.run(&["gc"]);
    wait_until("no segment is short", || host.json(&["status"])["short_segments"] == 0);
    println!("{}", host.run(&["fsck"]).trim_end());
    vitals.assert_flat();

    site.world.unmount_all();
    for name in host.names().iter().filter(|name| !name.contains('@') && !name.starts_with("kept-"))
    {
        host.run(&["delete", name, "--with-checkpoints"]);
    }
    wait_until("all space is given back", || {
        host.run(&["gc"]);
        vitals::stored_bytes(&site) < MIB
    });
    host.run(&["fsck"]);
}
