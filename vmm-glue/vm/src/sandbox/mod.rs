mod pause;

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use coppice_agent::Kind;
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;
use tokio::process::Command;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::{sleep, timeout};

pub use self::pause::{Halted, Remains};
use crate::console::Console;
use crate::error::failed_to;
use crate::folder::{Folder, Mark};
use crate::kernel::Kernel;
use crate::link::{Channel, Link};
use crate::settings::MIB;
use crate::vmm::Vmm;
use crate::{Error, KvmProbe, Machine, Session, Settings, cycles, files, initramfs, memory, qemu};

/// Covers the folder's layout and the frames of the agent that runs there.
const FORMAT_VERSION: u32 = 2;
const RECORD: &str = "sandbox.json";
const COMMANDS_MAX: usize = 64;
const BOOT_WAIT: Duration = Duration::from_secs(120);
const GREETING_WAIT: Duration = Duration::from_secs(60);
const UNMOUNT_WAIT: Duration = Duration::from_secs(15);
const CONNECT_INTERVAL: Duration = Duration::from_millis(20);

/// Written before QEMU starts.
#[derive(Serialize, Deserialize)]
struct Record<M> {
    version: u32,
    machine: M,
}

/// A running guest. Dropping this leaves it running.
pub struct Sandbox {
    folder: Folder,
    host_name: String,
    machine: Machine,
    vmm: Vmm,
    /// Only the process that started QEMU has its output.
    console: Mutex<Option<Console>>,
    link: Mutex<Option<Link>>,
    /// Whether no process has connected to the agent of this QEMU.
    is_port_unused: AtomicBool,
    slots: Arc<Semaphore>,
}

impl Sandbox {
    /// Starts QEMU in `folder`, where [`crate::DISK_SOCKET`] already listens. The guest's
    /// `host_name` is of letters, digits and hyphens. Follow this with [`Self::booted`].
    pub async fn launch(
        folder: &Path,
        host_name: &str,
        settings: &Settings,
        probe: &KvmProbe,
    ) -> Result<Self, Error> {
        crate::settings::check(settings)?;
        let cycles_khz = cycles::kilohertz().await?;
        let kernel = Kernel::find(Path::new("/"), settings)?;
        initramfs::write(&folder.join(qemu::INITRAMFS), &kernel.modules)
            .map_err(failed_to("assemble the sandbox's initramfs"))?;
        let accelerator = match settings.accelerator {
            Some(chosen) => chosen,
            None => probe.best(folder, &kernel.image).await?,
        };
        let (cpus, memory_bytes) = (settings.cpus, settings.memory_bytes.next_multiple_of(MIB));
        let machine = Machine {
            cpus,
            memory_bytes,
            accelerator,
            kernel: kernel.image,
            mounts: settings.mounts.clone(),
        };
        let command = qemu::boot(folder, &machine, cycles_khz);
        Self::spawn(folder, host_name, machine, command, &memory::create(memory_bytes)?)
    }

    fn spawn(
        folder: &Path,
        host_name: &str,
        machine: Machine,
        command: Command,
        memory: &File,
    ) -> Result<Self, Error> {
        serde_json::to_vec(&Record { version: FORMAT_VERSION, machine: &machine })
            .map_err(Into::into)
            .and_then(|json| fs::write(folder.join(RECORD), json))
            .map_err(failed_to("record the sandbox"))?;
        let opened = Folder::open(folder)?;
        let (child, console) = qemu::spawn(command, memory)?;
        let vmm = Vmm::of_child(child).map_err(failed_to("watch QEMU"))?;
        Ok(Self::new(opened, host_name, machine, vmm, Some(console)))
    }

    /// Takes over the guest that an earlier process left in `folder`, if it still runs. Follow this
    /// with [`Self::carry_on`].
    pub async fn adopt(folder: &Path, host_name: &str) -> Result<Option<Self>, Error> {
        let found = Vmm::find(folder).map_err(failed_to("find the sandbox's QEMU"))?;
        let Some(vmm) = found else { return Ok(None) };
        let (path, folder) = (folder.join(RECORD), Folder::open(folder)?);
        // With no record it is a KVM probe, which has no disk.
        if !path.exists() || folder.has(Mark::Loading) {
            vmm.kill().await;
            return Ok(None);
        }
        let action = format!("read {}", path.display());
        let json = fs::read(&path).map_err(failed_to(&action))?;
        let Record::<serde_json::Value> { version, machine } =
            serde_json::from_slice(&json).map_err(failed_to(&action))?;
        if version != FORMAT_VERSION {
            return Err(Error::OtherFormat { path, version });
        }
        let machine = serde_json::from_value(machine).map_err(failed_to(action))?;
        Ok(Some(Self::new(folder, host_name, machine, vmm, None)))
    }

    fn new(
        folder: Folder,
        host_name: &str,
        machine: Machine,
        vmm: Vmm,
        console: Option<Console>,
    ) -> Self {
        let (host_name, slots) = (host_name.to_owned(), Arc::new(Semaphore::new(COMMANDS_MAX)));
        let is_port_unused = console.is_some().into();
        let (console, link) = (console.into(), Mutex::default());
        Self { folder, host_name, machine, vmm, console, link, is_port_unused, slots }
    }

    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    /// QEMU's, for display.
    pub fn pid(&self) -> u32 {
        self.vmm.pid()
    }

    /// Returns when commands can run. If that fails, QEMU has ended.
    pub async fn booted(&self) -> Result<(), Error> {
        let mut console = self.console.lock().await;
        let silence = match self.channel(BOOT_WAIT).await {
            Ok(_) => return Ok(()),
            Err(Error::Silent) => format!(" within {} s", BOOT_WAIT.as_secs()),
            Err(_) => String::new(),
        };
        self.vmm.kill().await;
        Err(Error::Boot { console: silence + &last_words(console.take()).await })
    }

    /// Starts `server` for the machine's mount of this index. Call it for each before the guest is
    /// awaited or woken. A mount that gets none fails every request.
    pub async fn serve_mount(&self, index: usize, mut server: Command) -> Result<(), Error> {
        let socket = qemu::mount_socket(index);
        let Ok(port) = self.while_alive(async { Ok(self.folder.connect(&socket).await) }).await
        else {
            // Whoever awaits the guest learns why QEMU has ended.
            return Ok(());
        };
        let port = port.into_std().and_then(|port| port.set_nonblocking(false).map(|()| port));
        let port = port.map_err(failed_to("open a mount's port"))?;
        server.current_dir(self.folder.path(""));
        files::start_server(server, port, &self.machine.mounts[index]).await
    }

    /// Once QEMU has ended, waits a while for the mounts' servers to leave their volumes.
    pub async fn unmounted(&self) {
        let Ok(lock) = File::open(self.folder.path(files::LOCK_FILE)) else { return };
        let free = async {
            while lock.try_lock().is_err() {
                sleep(CONNECT_INTERVAL).await;
            }
        };
        let _ = timeout(UNMOUNT_WAIT, free).await;
    }

    pub async fn session(&self) -> Result<Session, Error> {
        let slot = self.slots.clone().try_acquire_owned().map_err(|_| Error::Busy(COMMANDS_MAX))?;
        Ok(Session { channel: self.channel(GREETING_WAIT).await?, _slot: slot })
    }

    /// Has the guest write its file systems to the disk.
    pub async fn flush(&self, patience: Duration) -> Result<(), Error> {
        self.ask(Kind::Sync, patience).await
    }

    /// Ends the guest, by force after `patience`. Tells whether its root was left clean.
    pub async fn stop(&self, patience: Duration) -> bool {
        let clean = self.ask(Kind::Shutdown, patience).await.is_ok();
        self.vmm.kill().await;
        clean
    }

    pub fn has_ended(&self) -> bool {
        self.vmm.has_ended()
    }

    /// Waits for QEMU to end for any reason, and gives the last lines of the console.
    pub async fn ended(&self) -> String {
        self.vmm.ended().await;
        last_words(self.console.lock().await.take()).await
    }

    async fn ask(&self, kind: Kind, patience: Duration) -> Result<(), Error> {
        let answer = async { self.channel(patience).await?.ask(kind).await.map(drop) };
        timeout(patience, answer).await.map_err(|_| Error::Silent)?
    }

    /// Connects to the agent first, if no connection stands.
    async fn channel(&self, patience: Duration) -> Result<Channel, Error> {
        let socket = self.folder.path(qemu::AGENT_SOCKET);
        let connect = async {
            let mut link = self.link.lock().await;
            loop {
                if let Some(Ok(channel)) = link.as_ref().map(Link::channel) {
                    return channel;
                }
                let greeted = async {
                    let stream = UnixStream::connect(&socket).await?;
                    let is_first = self.is_port_unused.swap(false, Ordering::Relaxed);
                    Link::greet(stream, &self.host_name, is_first).await
                };
                *link = greeted.await.ok();
                if link.is_none() {
                    sleep(CONNECT_INTERVAL).await;
                }
            }
        };
        self.while_alive(async { timeout(patience, connect).await.map_err(|_| Error::Silent) })
            .await
    }

    async fn while_alive<T>(
        &self,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        tokio::select! {
            outcome = work => outcome,
            () = self.vmm.ended() => Err(Error::Disconnected),
        }
    }
}

async fn last_words(console: Option<Console>) -> String {
    match console {
        Some(console) => console.last_words().await,
        None => String::new(),
    }
}
