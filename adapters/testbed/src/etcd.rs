//! A member of a real etcd cluster.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

use crate::{Process, unused_address};

pub struct Etcd {
    pub process: Process,
    address: SocketAddr,
    secure: bool,
    directory: TempDir,
}

impl Etcd {
    /// The password of the user `root` in [`Etcd::start_secure`].
    pub const PASSWORD: &str = "a password for tests";

    /// One member that speaks plain HTTP. `flags` are added to its command line.
    pub fn start(flags: &[&str]) -> io::Result<Self> {
        Self::start_alone(false, flags)
    }

    /// One member that demands TLS, a client's certificate and a password. See [`Etcd::file`].
    pub fn start_secure(flags: &[&str]) -> io::Result<Self> {
        let etcd = Self::start_alone(true, flags)?;
        etcd.control(&["user", "add", &format!("root:{}", Self::PASSWORD)])?;
        etcd.control(&["auth", "enable"])?;
        Ok(etcd)
    }

    pub fn start_cluster(member_count: usize) -> io::Result<Vec<Self>> {
        let peers = (0..member_count).map(|_| unused_address()).collect::<io::Result<Vec<_>>>()?;
        let members = peers.iter().map(|peer| Self::spawn(*peer, &peers, false, &[]));
        let mut members = members.collect::<io::Result<Vec<_>>>()?;
        members.iter_mut().try_for_each(Self::wait_until_ready)?;
        Ok(members)
    }

    fn start_alone(secure: bool, flags: &[&str]) -> io::Result<Self> {
        let peer = unused_address()?;
        // A lone member waits out an election before it serves.
        let flags = [&["--heartbeat-interval=20", "--election-timeout=100"], flags].concat();
        let mut etcd = Self::spawn(peer, &[peer], secure, &flags)?;
        etcd.wait_until_ready()?;
        Ok(etcd)
    }

    fn spawn(
        peer: SocketAddr,
        peers: &[SocketAddr],
        secure: bool,
        flags: &[&str],
    ) -> io::Result<Self> {
        let (address, directory) = (unused_address()?, TempDir::new()?);
        let url = url(address, secure);
        let members = Vec::from_iter(peers.iter().map(|at| format!("{}=http://{at}", at.port())));
        let mut command = Command::new("etcd");
        command.current_dir(&directory).args(flags).args([
            "--data-dir=data".to_owned(),
            "--enable-grpc-gateway=false".to_owned(),
            format!("--name={}", peer.port()),
            format!("--listen-client-urls={url}"),
            format!("--advertise-client-urls={url}"),
            format!("--listen-peer-urls=http://{peer}"),
            format!("--initial-advertise-peer-urls=http://{peer}"),
            format!("--initial-cluster={}", members.join(",")),
        ]);
        if secure {
            write_certificates(directory.path(), address).map_err(io::Error::other)?;
            command.args(["--cert-file=server.crt", "--key-file=server.key", "--bcrypt-cost=4"]);
            command.args(["--trusted-ca-file=ca.crt", "--client-cert-auth"]);
        }
        let process = Process::spawn(command, directory.path().join("log"))?;
        Ok(Self { process, address, secure, directory })
    }

    fn wait_until_ready(&mut self) -> io::Result<()> {
        self.process.wait_until(|log| log.contains("ready to serve client requests"))
    }

    /// Kills it if it runs, and starts it on the same data and address.
    pub fn restart(&mut self) -> io::Result<()> {
        self.process.respawn()?;
        self.wait_until_ready()
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn url(&self) -> String {
        url(self.address, self.secure)
    }

    /// `ca.crt`, `client.crt` or `client.key` of a secure member.
    pub fn file(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Runs `etcdctl` against this member, and returns what it prints.
    pub fn control(&self, arguments: &[&str]) -> io::Result<String> {
        let mut command = Command::new("etcdctl");
        command.current_dir(&self.directory).arg(format!("--endpoints={}", self.url()));
        if self.secure {
            command.args(["--cacert=ca.crt", "--cert=client.crt", "--key=client.key"]);
        }
        let output = command
            .args(["--dial-timeout=30s", "--command-timeout=30s"])
            .args(arguments)
            .output()?;
        if !output.status.success() {
            return Err(io::Error::other(String::from_utf8_lossy(&output.stderr)));
        }
        String::from_utf8(output.stdout).map_err(io::Error::other)
    }
}

fn url(address: SocketAddr, secure: bool) -> String {
    format!("{}://{address}", if secure { "https" } else { "http" })
}

fn write_certificates(
    directory: &Path,
    address: SocketAddr,
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
    fs::write(directory.join("ca.crt"), authority.pem())?;
    for name in ["server", "client"] {
        let (mut leaf, key) =
            (CertificateParams::new([address.ip().to_string()])?, KeyPair::generate()?);
        leaf.distinguished_name.push(DnType::CommonName, name);
        fs::write(directory.join(format!("{name}.crt")), leaf.signed_by(&key, &authority)?.pem())?;
        fs::write(directory.join(format!("{name}.key")), key.serialize_pem())?;
    }
    Ok(())
}
