//! QEMU's command line. It runs in the sandbox's folder and names files relative to it, so no
//! path of the user's enters an option string or has to fit a socket address.

use std::fs::File;
use std::io;
use std::path::Path;

use coppice_agent::{PORT_NAME, PROBE_PARAMETER, files};
use tokio::process::{Child, Command};

use crate::console::Console;
use crate::error::failed_to;
use crate::settings::MIB;
use crate::{Accelerator, Error, Machine};

/// Where, in a sandbox's folder, the root disk must be served over vhost-user.
pub const DISK_SOCKET: &str = "disk.sock";
pub(crate) const AGENT_SOCKET: &str = "agent.sock";
pub(crate) const MONITOR_SOCKET: &str = "monitor.sock";
pub(crate) const INITRAMFS: &str = "initramfs";
pub(crate) const PID_FILE: &str = "qemu.pid";

const PROGRAM: &str = "qemu-system-x86_64";
/// Each costs the host process a thread.
const DISK_QUEUES_MAX: u64 = 4;
/// A panic or reboot resets the machine, which ends QEMU. The timer check fails on a busy host.
const KERNEL_PARAMETERS: &str = "console=ttyS0 quiet panic=-1 reboot=t no_timer_check";

/// A machine with no devices, whose agent only says that it ran.
pub(crate) fn probe(folder: &Path, machine: &Machine) -> Command {
    let mut command = bare(folder, machine);
    add_kernel(&mut command, machine, &format!("{PROBE_PARAMETER}=1")).kill_on_drop(true);
    command
}

pub(crate) fn boot(folder: &Path, machine: &Machine, cycles_khz: u128) -> Command {
    let clock = match machine.accelerator {
        Accelerator::Tcg => format!("tsc_early_khz={cycles_khz} tsc=reliable"),
        Accelerator::Kvm => String::new(),
    };
    let mut command = with_devices(folder, machine);
    let mounts = format!("{}={}", files::COUNT_PARAMETER, machine.mounts.len());
    add_kernel(&mut command, machine, &format!("{clock} {mounts}"));
    command
}

/// A machine that waits for a saved guest. That has its kernel in memory, so this host needs none.
/// But QEMU wants a place for the ROM that loaded the kernel, which was one of these two.
pub(crate) fn resume(folder: &Path, machine: &Machine) -> Command {
    let mut command = with_devices(folder, machine);
    command.args(["-option-rom", "linuxboot_dma.bin", "-option-rom", "pvh.bin"]);
    command.args(["-incoming", "defer", "-S"]);
    command
}

fn add_kernel<'a>(command: &'a mut Command, machine: &Machine, more: &str) -> &'a mut Command {
    command.args(["-append", &format!("{KERNEL_PARAMETERS} {more}")]);
    command.args(["-initrd", INITRAMFS, "-kernel"]).arg(&machine.kernel)
}

/// Saved guests depend on these devices and their order.
fn with_devices(folder: &Path, machine: &Machine) -> Command {
    let queues = machine.cpus.min(DISK_QUEUES_MAX);
    let mut command = bare(folder, machine);
    command
        .args(["-qmp", &format!("unix:{MONITOR_SOCKET},server=on,wait=off")])
        .args(["-chardev", &format!("socket,id=disk,path={DISK_SOCKET},reconnect-ms=100")])
        .args(["-device", &format!("vhost-user-blk-pci,chardev=disk,num-queues={queues}")])
        .args(["-device", &format!("virtio-serial-pci,max_ports={}", machine.mounts.len() + 2)]);
    // The agent's is last, so the guest knows all others to be connected when it is greeted.
    let mounts =
        (0..machine.mounts.len()).map(|index| (mount_socket(index), files::port_name(index)));
    for (socket, name) in mounts.chain([(AGENT_SOCKET.to_owned(), PORT_NAME.to_owned())]) {
        command.args(["-chardev", &format!("socket,id={name},path={socket},server=on,wait=off")]);
        command.args(["-device", &format!("virtserialport,chardev={name},name={name}")]);
    }
    command
}

pub(crate) fn mount_socket(index: usize) -> String {
    format!("files-{index}.sock")
}

fn bare(folder: &Path, machine: &Machine) -> Command {
    let memory = format!("{}M", machine.memory_bytes / MIB);
    let backend = "memory-backend-file,id=memory,mem-path=/proc/self/fd/0,share=on,align=2M";
    let mut command = Command::new(PROGRAM);
    command
        .current_dir(folder)
        .args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"])
        .args(["-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny"])
        .args(["-pidfile", PID_FILE])
        .args(["-machine", "microvm,pcie=on,rtc=on,memory-backend=memory"])
        .args(["-object", &format!("{backend},size={memory}")])
        .args(["-m", &memory, "-smp", &machine.cpus.to_string()])
        .args(match machine.accelerator {
            Accelerator::Kvm => ["-accel", "kvm", "-cpu", "host"],
            Accelerator::Tcg => ["-accel", "tcg", "-cpu", "max,la57=off"],
        })
        .args(["-serial", "file:/proc/self/fd/1"]);
    command
}

/// QEMU gets `memory` as its standard input, where any later host process can find it.
pub(crate) fn spawn(mut command: Command, memory: &File) -> Result<(Child, Console), Error> {
    let pipe = io::pipe().and_then(|(reader, writer)| {
        command.stdin(memory.try_clone()?).stdout(writer.try_clone()?).stderr(writer);
        Console::record(reader)
    });
    let console = pipe.map_err(failed_to("open the sandbox's console"))?;
    let child = detached(&mut command)
        .spawn()
        .map_err(|source| Error::NoQemu { program: PROGRAM, source })?;
    Ok((child, console))
}

/// For a process that outlives this one. It gets no environment but the PATH.
pub(crate) fn detached(command: &mut Command) -> &mut Command {
    command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    // SAFETY: `detach` makes only async-signal-safe calls, and allocates nothing.
    unsafe { command.pre_exec(detach) }
}

/// Puts a process out of reach of this terminal's signals, and keeps from it the descriptors that
/// libraries leave inheritable: among them may be another guest's memory.
fn detach() -> io::Result<()> {
    rustix::process::setsid()?;
    // SAFETY: with this flag the call closes nothing before exec, and it takes no pointer.
    let result =
        unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
