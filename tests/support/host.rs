use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use serde_json::Value;
use tempfile::TempDir;

use super::{Api, BINARY, Nbd};

/// A `coppice serve` process and a scratch directory. Both go on drop.
pub struct Host {
    process: Option<Child>,
    data: PathBuf,
    serve_arguments: Vec<String>,
    serve_environment: BTreeMap<String, String>,
    scratch: TempDir,
}

impl Host {
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    pub fn start_with(serve_arguments: &[&str]) -> Self {
        Self::start_at("data", serve_arguments)
    }

    /// A relative `data` is inside the scratch directory.
    pub fn start_at(data: impl AsRef<Path>, serve_arguments: &[&str]) -> Self {
        Self::start_in(data, serve_arguments, BTreeMap::new())
    }

    pub fn start_in(
        data: impl AsRef<Path>,
        serve_arguments: &[&str],
        serve_environment: BTreeMap<String, String>,
    ) -> Self {
        let scratch = tempfile::Builder::new().prefix("coppice-").tempdir().unwrap();
        let serve_arguments = serve_arguments.iter().map(|&text| text.to_owned()).collect();
        let data = scratch.path().join(data);
        let mut host = Self { process: None, data, serve_arguments, serve_environment, scratch };
        host.restart();
        host
    }

    /// Kills the process if it runs, starts another, and waits until that is ready.
    pub fn restart(&mut self) {
        self.kill();
        let log = File::options().create(true).append(true).open(self.path("host.log")).unwrap();
        let mut command = self.command(&["serve"]);
        command.envs(&self.serve_environment);
        // Away from the clients' directory, so that a relative path cannot work by luck.
        command.args(&self.serve_arguments).current_dir("/").stdout(Stdio::piped()).stderr(log);
        let process = self.process.insert(command.spawn().unwrap());
        let mut line = String::new();
        BufReader::new(process.stdout.take().unwrap()).read_line(&mut line).unwrap();
        assert!(line.starts_with("ready"), "the host did not start:\n{}", self.log());
    }

    /// SIGKILL.
    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    /// SIGTERM, which must end it cleanly.
    pub fn stop(&mut self) {
        self.stop_with(Signal::TERM);
    }

    pub fn stop_with(&mut self, signal: Signal) {
        let status = self.end_with(signal);
        assert!(status.success(), "the host ended with {status}:\n{}", self.log());
    }

    pub fn end_with(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        let process = self.process.as_mut().unwrap();
        super::wait_until("the host stops", || process.try_wait().unwrap().is_some());
        self.process.take().unwrap().wait().unwrap()
    }

    /// Returns once every thread has stopped. SIGCONT wakes it.
    pub fn freeze(&self) {
        self.signal(Signal::STOP);
        let pid = Pid::from_child(self.process.as_ref().unwrap());
        waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED).unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(self.process.as_ref().unwrap()), signal).unwrap();
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().unwrap().id()
    }

    pub fn data(&self) -> &Path {
        &self.data
    }

    /// A path in the scratch directory, which is where commands run.
    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("host.log")).unwrap_or_default()
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.tool(BINARY);
        command.args(arguments);
        command
    }

    /// Any program, set up to find this host and its scratch directory.
    pub fn tool(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env("COPPICE_DATA", &self.data).current_dir(&self.scratch).stdin(Stdio::null());
        command
    }

    /// Runs a bash script that must succeed. `$COPPICE` is the binary.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        super::run(
            self.tool("bash").env("COPPICE", BINARY).args(["-euo", "pipefail", "-c", script]),
        )
    }

    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> String {
        super::run(&mut self.command(arguments))
    }

    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&super::run(self.command(&["--json"]).args(arguments))).unwrap()
    }

    #[track_caller]
    pub fn fail(&self, arguments: &[&str]) -> String {
        super::fail(&mut self.command(arguments))
    }

    pub fn api(&self) -> Api {
        Api::connect(&self.data.join("api.sock"))
    }

    /// Where [`Self::attach_nbd`] puts the reference's socket.
    pub fn nbd_socket(&self, reference: &str) -> PathBuf {
        self.path(&format!("{reference}.nbd"))
    }

    #[track_caller]
    pub fn attach_nbd(&self, reference: &str) -> PathBuf {
        let socket = self.nbd_socket(reference);
        self.run(&["attach", reference, "--nbd", socket.to_str().unwrap()]);
        socket
    }

    /// Attaches the reference unless it is attached, and connects.
    #[track_caller]
    pub fn connect(&self, reference: &str) -> Nbd {
        Nbd::connect(&self.attach_nbd(reference)).unwrap()
    }

    /// Creates a volume and connects to it.
    #[track_caller]
    pub fn create(&self, name: &str, size: &str) -> Nbd {
        self.run(&["create", name, "--size", size]);
        self.connect(name)
    }

    /// All that the reference holds, by way of `export`.
    #[track_caller]
    pub fn contents(&self, reference: &str) -> Vec<u8> {
        let file = tempfile::NamedTempFile::new_in(&self.scratch).unwrap();
        self.run(&["export", reference, file.path().to_str().unwrap()]);
        fs::read(file.path()).unwrap()
    }

    /// The references that `list` shows, sorted.
    pub fn names(&self) -> Vec<String> {
        let list = self.json(&["list"]);
        let name = |volume: &Value| volume["reference"].as_str().unwrap().to_owned();
        let mut names: Vec<_> = list.as_array().unwrap().iter().map(name).collect();
        names.sort();
        names
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!("the host's log:\n{}", self.log());
        }
    }
}
