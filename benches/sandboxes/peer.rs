//! The peer: QEMU's own `migrate file:`, with qcow2 overlays. It runs the same kernel, agent and
//! root as Coppice does, in the private huge pages that QEMU uses by default.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use coppice_agent::{Frame, Kind, PORT_NAME, Wake};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::system::{self, Process};

/// What every guest of a run is started with. Commands run in `directory`, so that its path never
/// enters an option string.
pub struct Machine {
    pub directory: PathBuf,
    pub memory_bytes: u64,
    pub kernel: PathBuf,
    pub parameters: String,
    pub accelerator: String,
}

pub struct Guest<'a> {
    machine: &'a Machine,
    process: Process,
    monitor: BufReader<UnixStream>,
    agent: BufReader<UnixStream>,
}

impl Machine {
    pub fn overlay(&self, name: &str, base: &str) -> Result<()> {
        let options = format!("create -q -f qcow2 -F qcow2 -b {base}.qcow2 {name}.qcow2");
        system::run(&mut self.command("qemu-img", &options))
    }

    pub fn state_file(&self, name: &str) -> PathBuf {
        self.directory.join(format!("{name}.state"))
    }

    /// Boots the disk `name`, or loads the named state. Returns when the agent answers.
    pub fn start(&self, name: &str, state: Option<&str>) -> Result<Guest<'_>> {
        let cpu = if self.accelerator == "kvm" { "host" } else { "max,la57=off" };
        let incoming = state.map(|state| format!("-incoming file:{state}.state"));
        let options = format!(
            "-nodefaults -no-user-config -no-reboot -display none -serial null -initrd initramfs \
             -machine microvm,pcie=on,rtc=on -accel {} -cpu {cpu} -m {}B \
             -qmp unix:{name}.monitor,server=on,wait=off \
             -drive if=none,id=disk,format=qcow2,file={name}.qcow2 \
             -device virtio-blk-pci,drive=disk -device virtio-serial-pci,max_ports=2 \
             -chardev socket,id=agent,path={name}.agent,server=on,wait=off \
             -device virtserialport,chardev=agent,name={PORT_NAME} {}",
            self.accelerator,
            self.memory_bytes,
            incoming.unwrap_or_default()
        );
        let mut command = self.command("qemu-system-x86_64", &options);
        command.args(["-append", &self.parameters, "-kernel"]).arg(&self.kernel);
        let mut process = Process::spawn(command.stdout(Stdio::null()))?;
        let socket = |kind| self.directory.join(format!("{name}.{kind}"));
        let monitor = connect(&mut process, &socket("monitor"))?;
        let agent = connect(&mut process, &socket("agent"))?;
        let mut guest = Guest { machine: self, process, monitor, agent };
        guest.call("qmp_capabilities", json!({}))?;
        // The default is 128 MiB/s.
        guest.call("migrate-set-parameters", json!({ "max-bandwidth": 1_u64 << 40 }))?;
        if state.is_some() {
            guest.finish_migration()?;
            guest.call("cont", json!({}))?;
        }
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed()?;
        let wake = Wake { since_epoch, seed: rand::random(), host_name: name.to_owned() };
        guest.ask(Kind::Wake, wake.encode(), Kind::Wake)?;
        Ok(guest)
    }

    fn command(&self, program: &str, options: &str) -> Command {
        let mut command = Command::new(program);
        command.args(options.split_whitespace()).current_dir(&self.directory);
        command
    }
}

impl Guest<'_> {
    /// The script must print nothing.
    pub fn run(&mut self, script: &str) -> Result<()> {
        let arguments = ["sh", "-ec", script].map(Into::into).to_vec();
        let command = coppice_agent::Command { arguments, ..Default::default() };
        ensure!(self.ask(Kind::Run, command.encode(), Kind::Exit)? == [0], "`{script}` failed");
        Ok(())
    }

    pub fn pause(mut self, state: &str) -> Result<()> {
        self.call("stop", json!({}))?;
        self.save(state)?;
        self.process.end(Signal::KILL)
    }

    /// Leaves the disk `name` as it is now, and goes on in the overlay `next`.
    pub fn fork(&mut self, state: &str, next: &str) -> Result<()> {
        self.call("stop", json!({}))?;
        let overlay = json!({ "device": "disk", "snapshot-file": format!("{next}.qcow2") });
        self.call("blockdev-snapshot-sync", overlay)?;
        self.save(state)?;
        self.call("cont", json!({})).map(drop)
    }

    fn save(&mut self, state: &str) -> Result<()> {
        self.call("migrate", json!({ "uri": format!("file:{state}.state") }))?;
        self.finish_migration()?;
        Ok(File::open(self.machine.state_file(state))?.sync_all()?)
    }

    fn finish_migration(&mut self) -> Result<()> {
        loop {
            match self.call("query-migrate", json!({}))?["status"].as_str() {
                Some("completed") => return Ok(()),
                Some("failed") => bail!("QEMU's migration failed"),
                _ => std::thread::sleep(std::time::Duration::from_millis(1)),
            }
        }
    }

    fn call(&mut self, command: &str, arguments: Value) -> Result<Value> {
        let request = json!({ "execute": command, "arguments": arguments }).to_string();
        self.monitor.get_mut().write_all(request.as_bytes())?;
        for line in (&mut self.monitor).lines() {
            let reply: Value = serde_json::from_str(&line?)?;
            ensure!(reply.get("error").is_none(), "{command}: {reply}");
            if let Some(result) = reply.get("return") {
                return Ok(result.clone());
            }
        }
        bail!("QEMU ended during {command}")
    }

    fn ask(&mut self, kind: Kind, payload: Vec<u8>, answer: Kind) -> Result<Vec<u8>> {
        let channel = rand::random();
        self.agent.get_mut().write_all(&Frame { kind, channel, payload }.encode())?;
        let frame = Frame::read(&mut self.agent).context("the peer's guest does not answer")?;
        ensure!(frame.kind == answer, "the guest said {}", String::from_utf8_lossy(&frame.payload));
        Ok(frame.payload)
    }
}

fn connect(process: &mut Process, socket: &Path) -> Result<BufReader<UnixStream>> {
    let mut stream = None;
    process.wait_until(|| {
        stream = UnixStream::connect(socket).ok();
        Ok(stream.is_some())
    })?;
    let stream = stream.context("no connection")?;
    stream.set_read_timeout(Some(crate::support::PATIENCE))?;
    Ok(BufReader::new(stream))
}
