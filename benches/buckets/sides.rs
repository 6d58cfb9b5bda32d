//! MinIO, and each program's mount of it.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::Result;
use coppice_testbed::{Minio, Proxy};

use crate::bench::{Bench, milliseconds};
use crate::support::{Host, Mount};
use crate::system::{self, Process};

pub const SIDES: [&str; 3] = ["Coppice", "rclone mount", "s3fs"];
const PEERS: [&str; 2] = [
    "exec rclone --config '' mount --s3-provider Minio --s3-endpoint $AWS_ENDPOINT_URL \
     --s3-access-key-id $AWS_ACCESS_KEY_ID --s3-secret-access-key $AWS_SECRET_ACCESS_KEY :s3:bucket m",
    "AWSACCESSKEYID=$AWS_ACCESS_KEY_ID AWSSECRETACCESSKEY=$AWS_SECRET_ACCESS_KEY \
     exec s3fs bucket m -f -o url=$AWS_ENDPOINT_URL,endpoint=$AWS_REGION,use_path_request_style,dbglevel=crit",
];

#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub milliseconds: f64,
    /// They are counted by the proxy, which is there only to add latency.
    pub requests: Option<f64>,
}

pub struct Store {
    proxy: Option<Proxy>,
    minio: Minio,
    scratch: PathBuf,
}

/// With nothing cached, on `m`.
pub struct Mounted {
    pub ready: Cost,
    directory: PathBuf,
    _coppice: Option<(Mount, Host)>,
    _peer: Option<Process>,
}

impl Drop for Mounted {
    fn drop(&mut self) {
        _ = system::run(Command::new("umount").arg("--lazy").arg(&self.directory));
    }
}

impl Store {
    pub fn start(bench: &Bench, latency: Option<Duration>) -> Result<Self> {
        let minio = Minio::start()?;
        let proxy = latency.map(|_| Proxy::start(minio.address())).transpose()?;
        proxy.iter().zip(latency).for_each(|(proxy, latency)| proxy.set_delay(latency / 2));
        std::fs::create_dir(bench.scratch.join("m"))?;
        Ok(Self { proxy, minio, scratch: bench.scratch.into() })
    }

    fn prepare(&self, command: &mut Command) {
        let address = self.proxy.as_ref().map_or(self.minio.address(), Proxy::address);
        command
            .envs(Minio::environment(address))
            .env_remove("AWS_CA_BUNDLE")
            .current_dir(&self.scratch);
    }

    fn shell(&self, script: &str) -> Command {
        let mut bash = Command::new("bash");
        self.prepare(bash.args(["-euo", "pipefail", "-c", script]));
        bash
    }

    fn cost(&self, work: impl FnOnce() -> Result<()>) -> Result<Cost> {
        let count = || self.proxy.as_ref().map(Proxy::request_count);
        let (before, milliseconds) = (count(), milliseconds(work)?);
        Ok(Cost {
            milliseconds,
            requests: count().zip(before).map(|(now, before)| (now - before) as f64),
        })
    }

    pub fn time(&self, script: &str) -> Result<Cost> {
        self.cost(|| system::run(&mut self.shell(script)))
    }

    /// Puts the scratch directory `data` into the bucket.
    pub fn upload(&self) -> Result<()> {
        let endpoint = self.minio.address();
        self.time(&format!(
            "s5cmd --endpoint-url http://{endpoint} cp data/ s3://bucket/; rm -r data"
        ))
        .map(drop)
    }

    pub fn mount(&self, side: usize) -> Result<Mounted> {
        let (directory, mut coppice, mut peer) = (self.scratch.join("m"), None, None);
        let ready = if let Some(index) = side.checked_sub(1) {
            let process =
                peer.insert(Process::spawn(self.shell(PEERS[index]).stdout(Stdio::null()))?);
            self.cost(|| process.wait_until(|| Ok(self.time("mountpoint -q m").is_ok())))?
        } else {
            let host = Host::start();
            let mut create = host.command(&["create", "data", "--bucket", "s3://bucket"]);
            self.prepare(&mut create);
            system::run(&mut create)?;
            self.cost(|| {
                let mount = Mount::start(&mut host.command(&["mount", "data"]), directory.clone());
                coppice = Some((mount, host));
                Ok(std::fs::metadata(&directory).map(drop)?)
            })?
        };
        Ok(Mounted { ready, directory, _coppice: coppice, _peer: peer })
    }
}
