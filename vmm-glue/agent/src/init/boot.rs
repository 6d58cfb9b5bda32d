//! From the initramfs to a mounted root.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{chroot, symlink};
use std::thread;
use std::time::{Duration, Instant};

use coppice_agent::{MODULES_FOLDER, PORT_NAME, files};

use crate::mount::Mount;
use crate::port::Port;
use crate::sleep::{Freezer, Waker};
use crate::{doing, sys};

const PORT_WAIT: Duration = Duration::from_secs(20);
const DISK: &str = "vda";
const NEW_ROOT: &str = "/root";
const KERNEL_MOUNTS: [(&str, &str); 3] =
    [("devtmpfs", "/dev"), ("proc", "/proc"), ("sysfs", "/sys")];
const DEVICE_MOUNTS: [(&str, &str); 2] = [("devpts", "/dev/pts"), ("tmpfs", "/dev/shm")];
const DEVICE_LINKS: [(&str, &str); 4] = [
    ("/proc/self/fd", "/dev/fd"),
    ("/proc/self/fd/0", "/dev/stdin"),
    ("/proc/self/fd/1", "/dev/stdout"),
    ("/proc/self/fd/2", "/dev/stderr"),
];

/// What the agent opens before it leaves the initramfs.
pub struct System {
    pub port: Port,
    pub freezer: Freezer,
    pub waker: Waker,
    pub mounts: Vec<Mount>,
}

/// Makes the disk this process's root, with what programs expect of a running system.
pub fn prepare() -> io::Result<System> {
    KERNEL_MOUNTS.into_iter().try_for_each(mount_virtual)?;
    load_modules()?;
    let port = wait_for_port(PORT_NAME)?;
    let count = std::env::var(files::COUNT_PARAMETER).ok().and_then(|count| count.parse().ok());
    let mount = |index| wait_for_port(&files::port_name(index)).map(Mount::new);
    let mounts = (0..count.unwrap_or(0)).map(mount).collect::<io::Result<_>>()?;
    let freezer = Freezer::create().map_err(doing("make a control group"))?;
    let waker = Waker::new()?;
    for (target, link) in DEVICE_LINKS {
        symlink(target, link)?;
    }
    mount_root(&root_device().map_err(doing("find the virtio disk"))?)?;

    std::env::set_current_dir(NEW_ROOT)?;
    sys::mount(".", "/", "", sys::MS_MOVE)?;
    chroot(".")?;
    for mount in KERNEL_MOUNTS.into_iter().chain(DEVICE_MOUNTS) {
        // A root too full to take a mount point must still boot, so that it can be emptied.
        if let Err(error) = mount_virtual(mount) {
            eprintln!("{error}");
        }
    }
    sys::raise_loopback().map_err(doing("bring up the loopback interface"))?;
    Ok(System { port, freezer, waker, mounts })
}

fn mount_virtual((kind, target): (&str, &str)) -> io::Result<()> {
    fs::create_dir_all(target)
        .and_then(|()| sys::mount(kind, target, kind, 0))
        .map_err(doing(format!("mount {target}")))
}

fn load_modules() -> io::Result<()> {
    let entries = fs::read_dir(MODULES_FOLDER)?.map(|entry| Ok(entry?.path()));
    let mut paths = entries.collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    for path in paths {
        let compressed = path.extension().is_some_and(|extension| extension != "ko");
        sys::load_module(&File::open(&path)?, compressed)
            .map_err(doing(format!("load {}", path.display())))?;
        fs::remove_file(path)?;
    }
    Ok(())
}

/// The port and its name appear a little after their driver has loaded.
fn wait_for_port(name: &str) -> io::Result<Port> {
    let start = Instant::now();
    loop {
        match Port::open(name) {
            Err(_) if start.elapsed() < PORT_WAIT => thread::sleep(Duration::from_millis(5)),
            result => return result.map_err(doing(format!("open the port {name}"))),
        }
    }
}

/// The disk's largest partition, or the whole disk if it has none.
fn root_device() -> io::Result<String> {
    let mut largest = (0, DISK.to_owned());
    for entry in fs::read_dir(format!("/sys/block/{DISK}"))? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with(DISK) {
            let sectors = fs::read_to_string(entry.path().join("size"))?;
            let sectors: u64 = sectors.trim().parse().map_err(io::Error::other)?;
            largest = largest.max((sectors, name));
        }
    }
    Ok(format!("/dev/{}", largest.1))
}

fn mount_root(device: &str) -> io::Result<()> {
    fs::create_dir_all(NEW_ROOT)?;
    let known = fs::read_to_string("/proc/filesystems")?;
    // Lines without the mark "nodev" name the file systems that live on a disk.
    let mut kinds: Vec<_> = known.lines().filter_map(|line| line.strip_prefix('\t')).collect();
    kinds.sort_by_key(|kind| *kind != "ext4");
    for kind in &kinds {
        match sys::mount(device, NEW_ROOT, kind, sys::MS_SILENT) {
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {}
            result => return result.map_err(doing(format!("mount {device} as {kind}"))),
        }
    }
    Err(io::Error::other(format!(
        "the volume holds no file system that this kernel can mount ({}): \
         import a root into it, or add a driver with --module",
        kinds.join(", ")
    )))
}
