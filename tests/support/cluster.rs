//! A cluster of real processes on loopback.

use std::collections::BTreeMap;
use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use coppice_testbed::{Etcd, Process, Proxy, unused_address};
use tempfile::TempDir;

use super::{BINARY, Host};

/// etcd and the storage nodes. Hosts belong to whoever starts them.
pub struct Cluster {
    pub nodes: Vec<Node>,
    pub etcd: Etcd,
    scratch: TempDir,
}

pub struct Node {
    process: Process,
    proxy: Option<Proxy>,
    address: SocketAddr,
    directory: PathBuf,
}

impl Cluster {
    /// With one node in each of the zones a, b and c.
    pub fn start() -> Self {
        Self::with_three_zones(false)
    }

    /// The same, but hosts reach each node through a proxy.
    pub fn start_proxied() -> Self {
        Self::with_three_zones(true)
    }

    /// With no node.
    pub fn empty() -> Self {
        let scratch = tempfile::Builder::new().prefix("coppice-").tempdir().unwrap();
        let cluster = Self { nodes: Vec::new(), etcd: Etcd::start(&[]).unwrap(), scratch };
        super::run(
            Command::new(BINARY).args(["cluster", "init", "--secrets"]).arg(cluster.secrets()),
        );
        cluster
    }

    fn with_three_zones(is_proxied: bool) -> Self {
        let mut cluster = Self::empty();
        for zone in ["a", "b", "c"] {
            cluster.start_node(zone, is_proxied, &[]);
        }
        cluster
    }

    /// Returns its index in `nodes`.
    pub fn add_node(&mut self, zone: &str) -> usize {
        self.add_node_with(zone, &[])
    }

    pub fn add_node_with(&mut self, zone: &str, more_arguments: &[&str]) -> usize {
        self.start_node(zone, false, more_arguments)
    }

    fn start_node(&mut self, zone: &str, is_proxied: bool, more_arguments: &[&str]) -> usize {
        let directory = self.scratch.path().join(format!("node-{}", self.nodes.len()));
        fs::create_dir_all(directory.join("secrets")).unwrap();
        for name in ["ca.crt", "node.crt", "node.key"] {
            fs::copy(self.secrets().join(name), directory.join("secrets").join(name)).unwrap();
        }
        let listen = unused_address().unwrap();
        let proxy = is_proxied.then(|| Proxy::start(listen).unwrap());
        let address = proxy.as_ref().map_or(listen, Proxy::address);
        let mut command = Command::new(BINARY);
        command.current_dir(&directory).args(["node", "--data=data", "--secrets=secrets"]);
        command.args(["--zone", zone, "--etcd", &self.etcd.url()]).args(more_arguments);
        command.args(["--listen", &listen.to_string(), "--advertise", &address.to_string()]);
        let process = Process::spawn(command, directory.join("log")).unwrap();
        let mut node = Node { process, proxy, address, directory };
        node.wait_until_ready();
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    pub fn secrets(&self) -> PathBuf {
        self.scratch.path().join("secrets")
    }

    /// What makes `coppice serve` a host of this cluster.
    pub fn serve_arguments(&self) -> Vec<String> {
        [self.join_arguments(), vec![format!("--listen={}", unused_address().unwrap())]].concat()
    }

    /// The same, without `--listen`.
    pub fn join_arguments(&self) -> Vec<String> {
        vec![
            format!("--etcd={}", self.etcd.url()),
            format!("--secrets={}", self.secrets().display()),
        ]
    }

    pub fn host(&self) -> Host {
        self.host_with(&[])
    }

    pub fn host_with(&self, more_arguments: &[&str]) -> Host {
        self.host_at(&unused_address().unwrap().to_string(), more_arguments, BTreeMap::new())
    }

    pub fn host_at(
        &self,
        listen: &str,
        more_arguments: &[&str],
        environment: BTreeMap<String, String>,
    ) -> Host {
        let join = self.join_arguments();
        let join = Vec::from_iter(join.iter().map(String::as_str));
        Host::start_in(
            "data",
            &[&join, &["--listen", listen][..], more_arguments].concat(),
            environment,
        )
    }
}

impl Node {
    fn wait_until_ready(&mut self) {
        self.process.wait_until(|log| log.lines().any(|line| line.starts_with("ready"))).unwrap();
    }

    /// SIGKILL.
    pub fn kill(&mut self) {
        self.process.kill().unwrap();
    }

    /// Kills it if it runs, and starts it at the same address.
    pub fn restart(&mut self) {
        self.process.respawn().unwrap();
        self.wait_until_ready();
    }

    /// Kills it, and loses its disk.
    pub fn wipe(&mut self) {
        self.kill();
        fs::remove_dir_all(self.data()).unwrap();
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    pub fn freeze(&mut self) {
        self.process.freeze().unwrap();
    }

    pub fn thaw(&mut self) {
        self.process.thaw().unwrap();
    }

    pub fn proxy(&self) -> &Proxy {
        self.proxy.as_ref().expect("the cluster has no proxies")
    }

    /// Where hosts reach it.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn data(&self) -> PathBuf {
        self.directory.join("data")
    }

    /// Every file that it has or has written, its secrets and log included.
    pub fn files(&self) -> Vec<PathBuf> {
        files_under(&self.directory)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = fs::read_to_string(self.directory.join("log")).unwrap_or_default();
            eprintln!("the log of the node at {}:\n{log}", self.address);
        }
    }
}

pub fn files_under(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}
