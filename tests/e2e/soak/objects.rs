//! Whole files, each written by one way into a file volume and read by any other.

use std::fs::{self, File};
use std::io::ErrorKind;

use anyhow::{Result, bail};
use rand::RngExt;

use super::history::{EXISTS, History};
use super::world::Worker;
use crate::support::{Mount, S3Access, noise};

const FILES: usize = 24;

/// Of each file, the seed of its contents, unless it is absent.
type State = [Option<u64>; FILES];

fn contents(seed: Option<u64>) -> Option<Vec<u8>> {
    let length = |seed| if seed % 32 == 0 { 1_200_000 } else { seed as usize % 40_000 };
    seed.map(|seed| noise(seed, length(seed)))
}

/// By the gateway of a host, or by a mount that calls it.
#[derive(Clone, Copy, Debug)]
enum Way {
    Gateway,
    Mount,
}

pub fn work_on_mounts(mut worker: Worker) {
    worker.insist(&["create", worker.name, "--files"], EXISTS);
    for host in 0..2 {
        let name = format!("{}-{host}", worker.name);
        let mut command = worker.world.command(host, &["mount", worker.name, "--memory=32M"]);
        let mount = Mount::start(&mut command, worker.world.path(&name));
        worker.world.mounts.lock().insert(name, mount);
    }
    work(worker, &[Way::Mount, Way::Mount, Way::Mount, Way::Gateway], |_, _| ());
}

pub fn work_through_s3(mut worker: Worker) {
    worker.insist(&["create", worker.name, "--files"], EXISTS);
    work(worker, &[Way::Gateway], |_, _| ());
}

pub fn work_on_bucket(mut worker: Worker) {
    worker.insist(&["create", worker.name, "--bucket=s3://bucket/linked"], EXISTS);
    work(worker, &[Way::Gateway], |worker, state| {
        worker.insist(&["sync", worker.name], "");
        for (index, seed) in state.iter().enumerate() {
            let found = get(&worker.world.store, &format!("bucket/linked/{index}")).unwrap();
            assert!(found == contents(*seed), "the bucket lacks the last write to {index}");
        }
    });
}

fn work(mut worker: Worker, ways: &[Way], audit: fn(&mut Worker, &State)) {
    let (mut state, mut history) = ([None; FILES], History::new(check));
    while worker.goes_on(150) {
        let index = worker.dice.random_range(0..FILES);
        let seed = Some(worker.dice.random()).filter(|_| !worker.one_in(6));
        let (old, new) = (contents(state[index]), contents(seed));
        worker.persist(|worker, host| {
            let way = ways[worker.dice.random_range(0..ways.len())];
            // A try that failed may have taken effect, but not in part.
            let found = way.read(worker, host, index)?;
            assert!(found == old || found == new, "{way:?} {host} shows an older {index}");
            way.write(worker, host, index, new.as_deref())
        });
        state[index] = seed;
        for index in [index, worker.dice.random_range(0..FILES)] {
            let way = ways[worker.dice.random_range(0..ways.len())];
            let found = worker.persist(|worker, host| way.read(worker, host, index));
            assert!(found == contents(state[index]), "{way:?} lacks the last write to {index}");
        }
        if worker.one_in(20) {
            let volume = worker.name;
            history.extend(&mut worker, volume, &state);
            audit(&mut worker, &state);
        }
    }
    history.close(&mut worker);
    audit(&mut worker, &state);
    let volume = worker.name;
    check(&mut worker, volume, &state);
}

fn check(worker: &mut Worker, reference: &str, state: &State) {
    for (index, seed) in state.iter().enumerate() {
        let path = format!("{}/{index}", reference.replace('@', "--"));
        let found = worker.persist(|worker, host| get(&worker.world.gateways[host], &path));
        assert!(found == contents(*seed), "{path} has changed");
    }
}

fn get(access: &S3Access, path: &str) -> Result<Option<Vec<u8>>> {
    let mut body = Vec::new();
    match access.try_connect()?.exchange(&format!("GET /{path}"), b"", &mut body)? {
        200 => Ok(Some(body)),
        404 if String::from_utf8_lossy(&body).contains("NoSuchKey") => Ok(None),
        status => bail!("GET {path}: {status} {}", body.escape_ascii()),
    }
}

impl Way {
    fn read(self, worker: &Worker, host: usize, index: usize) -> Result<Option<Vec<u8>>> {
        let Worker { name, world, .. } = worker;
        match self {
            Self::Gateway => get(&world.gateways[host], &format!("{name}/{index}")),
            Self::Mount => match fs::read(world.path(&format!("{name}-{host}/{index}"))) {
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
                found => Ok(Some(found.expect("a mount waits for its host"))),
            },
        }
    }

    /// Replaces or removes the file, and returns once that is durable.
    fn write(self, worker: &Worker, host: usize, index: usize, data: Option<&[u8]>) -> Result<()> {
        let Worker { name, world, .. } = worker;
        if let Self::Gateway = self {
            let request = format!("{} /{name}/{index}", data.map_or("DELETE", |_| "PUT"));
            let (mut s3, mut reply) = (world.gateways[host].try_connect()?, Vec::new());
            return match s3.exchange(&request, data.unwrap_or_default(), &mut reply)? {
                200 | 204 => Ok(()),
                status => bail!("{request}: {status} {}", reply.escape_ascii()),
            };
        }
        let root = world.path(&format!("{name}-{host}"));
        let (draft, path) = (root.join("draft"), root.join(index.to_string()));
        match data {
            Some(data) => fs::write(&draft, data).and_then(|()| fs::rename(draft, path)).unwrap(),
            None if path.exists() => fs::remove_file(path).unwrap(),
            None => {}
        }
        File::open(root).and_then(|root| root.sync_all()).unwrap();
        Ok(())
    }
}
