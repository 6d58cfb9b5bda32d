//! What the tests of tokens and TCP share: a host with both ports, and real clients for it.

use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::ops::{Deref, DerefMut};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{self, BINARY, Cluster, Host};

pub struct TcpHost {
    host: Host,
    _secrets: Option<TempDir>,
}

impl Deref for TcpHost {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl DerefMut for TcpHost {
    fn deref_mut(&mut self) -> &mut Host {
        &mut self.host
    }
}

impl TcpHost {
    /// In embedded mode, on ports of its own choice at `ip`.
    pub fn start_on(ip: &str, more_arguments: &[&str]) -> Self {
        let secrets = TempDir::new().unwrap();
        support::run(
            Command::new(BINARY).args(["cluster", "init", "--secrets"]).arg(secrets.path()),
        );
        let (any, path) = (format!("{ip}:0"), secrets.path().to_str().unwrap());
        let arguments = [&["--listen", &any, "--nbd", &any, "--secrets", path], more_arguments];
        let host = Host::start_with(&arguments.concat());
        Self::trust(&host, secrets.path());
        Self { host, _secrets: Some(secrets) }
    }

    pub fn start() -> Self {
        Self::start_on("127.0.0.1", &[])
    }

    pub fn join(cluster: &Cluster, more_arguments: &[&str]) -> Self {
        let (etcd, secrets) = (cluster.etcd.url(), cluster.secrets());
        let ports = ["--listen=127.0.0.1:0", "--nbd=127.0.0.1:0"];
        let rest = ["--etcd", &etcd, "--secrets", secrets.to_str().unwrap()];
        let host = Host::start_with(&[&ports[..], &rest, more_arguments].concat());
        Self::trust(&host, &secrets);
        Self { host, _secrets: None }
    }

    /// QEMU and libnbd look for the authority under this name.
    fn trust(host: &Host, secrets: &std::path::Path) {
        std::fs::copy(secrets.join("ca.crt"), host.path("ca-cert.pem")).unwrap();
    }

    /// The ports of `--listen` and `--nbd`.
    pub fn ports(&self) -> [u16; 2] {
        let log = self.log();
        let line = log.lines().rfind(|line| line.contains("serving at")).unwrap();
        let mut addresses = line.split(' ').filter_map(|word| word.parse::<SocketAddr>().ok());
        [(); 2].map(|()| addresses.next().unwrap().port())
    }

    /// A token's id, and the token.
    pub fn token(&self, arguments: &[&str]) -> (String, String) {
        let made = self.json(&[&["token", "create"], arguments].concat());
        (made["id"].as_str().unwrap().to_owned(), made["token"].as_str().unwrap().to_owned())
    }

    pub fn url(&self, scheme: &str) -> String {
        format!("{scheme}://127.0.0.1:{}", self.ports()[0])
    }

    /// The command line, over TLS.
    pub fn remote(&self, token: &str, arguments: &[&str]) -> Command {
        let mut command = self.command(arguments);
        command.env("COPPICE_URL", self.url("https")).env("COPPICE_TOKEN", token);
        command.env("COPPICE_CA", "ca-cert.pem");
        command
    }

    /// The status and body of one request by curl. An empty token is not sent.
    pub fn curl(&self, url: &str, token: &str, request: &str) -> (u16, String) {
        let mut parts = request.splitn(3, ' ');
        let (method, path) = (parts.next().unwrap(), parts.next().unwrap());
        let mut curl = self.tool("curl");
        curl.args(["-sS", "--noproxy", "*", "--cacert", "ca-cert.pem", "-w", "\n%{http_code}"]);
        curl.args(["--path-as-is", "-X", method, &format!("{url}{path}")]);
        curl.args(parts.next().into_iter().flat_map(|body| ["--json", body]));
        if !token.is_empty() {
            curl.args(["-H", &format!("Authorization: Bearer {token}")]);
        }
        let reply = support::run(&mut curl);
        let (body, status) = reply.rsplit_once('\n').unwrap();
        (status.parse().unwrap(), body.to_owned())
    }

    pub fn nbd_uri(&self, export: &str) -> String {
        format!("nbd://127.0.0.1:{}/{export}", self.ports()[1])
    }

    /// qemu-io, over TLS.
    pub fn qemu_io(&self, export: &str) -> Command {
        let (port, mut command) = (self.ports()[1], self.tool("qemu-io"));
        command.args(["--object", "tls-creds-x509,id=tls,endpoint=client,dir=.", "--image-opts"]);
        command.args(["--cache", "writeback"]);
        command.arg(format!("driver=nbd,host=127.0.0.1,port={port},tls-creds=tls,export={export}"));
        command
    }

    pub fn attachments(&self, volume: &str) -> Vec<Value> {
        let list = self.json(&["list"]);
        let found = list.as_array().unwrap().iter().find(|it| it["reference"] == volume);
        found.unwrap()["attachments"].as_array().unwrap().clone()
    }
}

/// A qemu-io that stays connected.
pub struct Session {
    process: Child,
    replies: BufReader<ChildStdout>,
}

impl Session {
    pub fn start(mut qemu_io: Command) -> Self {
        let mut process = qemu_io.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut session = Self { replies: BufReader::new(process.stdout.take().unwrap()), process };
        session.read_to_prompt();
        session
    }

    /// Whether the command succeeded.
    pub fn run(&mut self, command: &str) -> bool {
        writeln!(self.process.stdin.as_mut().unwrap(), "{command}").unwrap();
        !self.read_to_prompt().contains("failed")
    }

    fn read_to_prompt(&mut self) -> String {
        let mut text = Vec::new();
        self.replies.read_until(b'>', &mut text).unwrap();
        assert!(text.ends_with(b"qemu-io>"), "qemu-io has ended");
        String::from_utf8(text).unwrap()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
