//! The system calls that the standard library lacks. The numbers are those of x86-64 Linux.

use std::ffi::{CString, c_char, c_int, c_long, c_ulong, c_void};
use std::fs::File;
use std::io;
use std::net::UdpSocket;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use coppice_agent::{SEED_BYTES, Window};

pub const MS_RDONLY: c_ulong = 1;
pub const MS_NOSUID_NODEV: c_ulong = 6;
pub const MS_REMOUNT: c_ulong = 32;
pub const MS_MOVE: c_ulong = 8192;
pub const MS_SILENT: c_ulong = 32768;
pub const MNT_DETACH: c_int = 2;
pub const O_NONBLOCK: c_int = 0o4000;
pub const ENODEV: c_int = 19;
pub const SIGKILL: c_int = 9;
pub const SIGTERM: c_int = 15;

mod c {
    use super::{c_char, c_int, c_long, c_ulong, c_void};

    #[repr(C)]
    pub struct PollFd {
        pub fd: c_int,
        pub events: i16,
        pub returned_events: i16,
    }

    unsafe extern "C" {
        pub safe fn kill(pid: c_int, signal: c_int) -> c_int;
        pub safe fn reboot(command: c_int) -> c_int;
        pub safe fn setgid(group: u32) -> c_int;
        pub safe fn setsid() -> c_int;
        pub safe fn setuid(user: u32) -> c_int;
        pub safe fn sync();
        pub safe fn tcdrain(fd: c_int) -> c_int;
        pub safe fn unshare(flags: c_int) -> c_int;
        pub fn clock_settime(clock: c_int, time: *const [c_long; 2]) -> c_int;
        pub fn ioctl(fd: c_int, request: c_ulong, ...) -> c_int;
        pub fn mount(
            source: *const c_char,
            target: *const c_char,
            kind: *const c_char,
            flags: c_ulong,
            options: *const c_char,
        ) -> c_int;
        pub fn poll(fds: *mut PollFd, count: c_ulong, timeout_ms: c_int) -> c_int;
        pub fn setgroups(count: usize, groups: *const u32) -> c_int;
        pub fn sethostname(name: *const c_char, length: usize) -> c_int;
        pub fn syscall(number: c_long, ...) -> c_long;
        pub fn umount2(target: *const c_char, flags: c_int) -> c_int;
        pub fn waitid(id_type: c_int, id: u32, info: *mut c_void, options: c_int) -> c_int;
        pub fn waitpid(pid: c_int, status: *mut c_int, options: c_int) -> c_int;
    }
}

fn check(result: impl Into<c_long>) -> io::Result<()> {
    if result.into() < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

pub fn mount(source: &str, target: &str, kind: &str, flags: c_ulong) -> io::Result<()> {
    mount_with(source, target, kind, flags, "")
}

pub fn mount_with(
    source: &str,
    target: &str,
    kind: &str,
    flags: c_ulong,
    options: &str,
) -> io::Result<()> {
    let (source, target) = (CString::new(source)?, CString::new(target)?);
    let (kind, options) = (CString::new(kind)?, CString::new(options)?);
    // SAFETY: the strings end in NUL and outlive the call.
    check(unsafe {
        c::mount(source.as_ptr(), target.as_ptr(), kind.as_ptr(), flags, options.as_ptr())
    })
}

pub fn unmount(target: &str, flags: c_int) -> io::Result<()> {
    let target = CString::new(target)?;
    // SAFETY: the string ends in NUL and outlives the call.
    check(unsafe { c::umount2(target.as_ptr(), flags) })
}

/// Stops all writing to the file system of `file`, and empties its journal.
pub fn freeze(file: &File) -> io::Result<()> {
    const FIFREEZE: c_ulong = 0xc004_5877;
    // SAFETY: this request ignores its argument.
    check(unsafe { c::ioctl(file.as_raw_fd(), FIFREEZE, 0) })
}

pub fn sync() {
    c::sync();
}

pub fn load_module(file: &File, compressed: bool) -> io::Result<()> {
    const FINIT_MODULE: c_long = 313;
    const COMPRESSED_FILE: c_int = 4;
    let flags = if compressed { COMPRESSED_FILE } else { 0 };
    // SAFETY: the arguments are an open descriptor, a string that ends in NUL, and flags.
    check(unsafe { c::syscall(FINIT_MODULE, file.as_raw_fd(), c"".as_ptr(), flags) })
}

pub fn set_host_name(name: &str) -> io::Result<()> {
    // SAFETY: the pointer is valid for the length given.
    check(unsafe { c::sethostname(name.as_ptr().cast(), name.len()) })
}

pub fn raise_loopback() -> io::Result<()> {
    const SIOCSIFFLAGS: c_ulong = 0x8914;
    const IFF_UP: u8 = 1;
    let socket = UdpSocket::bind("0.0.0.0:0")?;
    let mut request = [0; 40];
    request[..2].copy_from_slice(b"lo");
    request[16] = IFF_UP;
    // SAFETY: `request` has the size of a `struct ifreq`: a name of 16 bytes, then the flags.
    check(unsafe { c::ioctl(socket.as_raw_fd(), SIOCSIFFLAGS, request.as_ptr()) })
}

pub fn set_clock(since_epoch: Duration) -> io::Result<()> {
    const CLOCK_REALTIME: c_int = 0;
    let time = [since_epoch.as_secs().cast_signed(), since_epoch.subsec_nanos().into()];
    // SAFETY: `time` has the layout of a `struct timespec`.
    check(unsafe { c::clock_settime(CLOCK_REALTIME, &raw const time) })
}

/// Mixes `seed` into the kernel's pool, and has all further random numbers depend on it.
pub fn reseed(random: &File, seed: [u8; SEED_BYTES]) -> io::Result<()> {
    const RNDADDENTROPY: c_ulong = 0x4008_5203;
    const RNDRESEEDCRNG: c_ulong = 0x5207;
    let [bits, bytes] = [8 * SEED_BYTES, SEED_BYTES].map(|count| (count as c_int).to_ne_bytes());
    let entropy = [&bits[..], &bytes, &seed].concat();
    // SAFETY: `entropy` is a `struct rand_pool_info`, followed by as many bytes as it says.
    check(unsafe { c::ioctl(random.as_raw_fd(), RNDADDENTROPY, entropy.as_ptr()) })?;
    // SAFETY: this request ignores its argument.
    check(unsafe { c::ioctl(random.as_raw_fd(), RNDRESEEDCRNG, 0) })
}

/// With `has_terminal`, standard input becomes the session's controlling terminal.
pub fn new_session(has_terminal: bool) -> io::Result<()> {
    const TIOCSCTTY: c_ulong = 0x540e;
    check(c::setsid())?;
    // SAFETY: this request takes an integer.
    if has_terminal { check(unsafe { c::ioctl(0, TIOCSCTTY, 0) }) } else { Ok(()) }
}

/// Makes this process's control group the root of all that it and its children can mount.
pub fn confine_control_groups() -> io::Result<()> {
    const CLONE_NEWCGROUP: c_int = 0x0200_0000;
    check(c::unshare(CLONE_NEWCGROUP))
}

pub fn become_user(user: u32, group: u32, more_groups: &[u32]) -> io::Result<()> {
    // SAFETY: the pointer is valid for the count given.
    check(unsafe { c::setgroups(more_groups.len(), more_groups.as_ptr()) })?;
    check(c::setgid(group))?;
    check(c::setuid(user))
}

/// Opens the programs' side of a new terminal.
pub fn terminal_peer(terminal: &File) -> io::Result<OwnedFd> {
    const TIOCSPTLCK: c_ulong = 0x4004_5431;
    const TIOCGPTPEER: c_ulong = 0x5441;
    const RDWR_NOCTTY_CLOEXEC: c_int = 0o2_000_402;
    let locked: c_int = 0;
    // SAFETY: this request reads one integer.
    check(unsafe { c::ioctl(terminal.as_raw_fd(), TIOCSPTLCK, &raw const locked) })?;
    // SAFETY: this request takes an integer.
    let peer = unsafe { c::ioctl(terminal.as_raw_fd(), TIOCGPTPEER, RDWR_NOCTTY_CLOEXEC) };
    // SAFETY: the descriptor is new, so nothing else owns it.
    check(peer).map(|()| unsafe { OwnedFd::from_raw_fd(peer) })
}

pub fn resize_terminal(terminal: &File, window: Window) -> io::Result<()> {
    const TIOCSWINSZ: c_ulong = 0x5414;
    let size = [window.rows, window.columns, 0, 0];
    // SAFETY: `size` has the layout of a `struct winsize`.
    check(unsafe { c::ioctl(terminal.as_raw_fd(), TIOCSWINSZ, size.as_ptr()) })
}

/// Signals a process, a group (negative) or every other process (-1), if there is any.
pub fn signal(target: c_int, signal: c_int) {
    c::kill(target, signal);
}

/// Returns when a child can be reaped, or at once if there is no child.
pub fn wait_for_any_exit() {
    const WEXITED_WNOWAIT: c_int = 0x0100_0004;
    let mut info = [0_u64; 16];
    // SAFETY: `info` has the size and alignment of a `siginfo_t`.
    unsafe { c::waitid(0, 0, info.as_mut_ptr().cast(), WEXITED_WNOWAIT) };
}

/// Reaps a child that has ended, without waiting. Fails if there is no child at all.
pub fn reap() -> io::Result<Option<(c_int, ExitStatus)>> {
    const WNOHANG: c_int = 1;
    let mut status = 0;
    // SAFETY: `status` is a writable integer.
    let pid = unsafe { c::waitpid(-1, &raw mut status, WNOHANG) };
    check(pid)?;
    Ok((pid > 0).then(|| (pid, ExitStatus::from_raw(status))))
}

/// Waits until a read would not block on one of `files`, and tells of each whether it is such.
pub fn wait_readable<const N: usize>(files: [&dyn AsRawFd; N]) -> io::Result<[bool; N]> {
    const POLLIN: i16 = 1;
    Ok(poll(files, POLLIN)?.map(|events| events != 0))
}

/// Fails if the other side has gone.
pub fn wait_writable(file: &File) -> io::Result<()> {
    const POLLOUT: i16 = 4;
    if poll([file], POLLOUT)? == [POLLOUT] { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
}

fn poll<const N: usize>(files: [&dyn AsRawFd; N], events: i16) -> io::Result<[i16; N]> {
    let mut fds = files.map(|file| c::PollFd { fd: file.as_raw_fd(), events, returned_events: 0 });
    // SAFETY: the pointer is valid for the count given.
    check(unsafe { c::poll(fds.as_mut_ptr(), N as c_ulong, -1) })?;
    Ok(fds.map(|fd| fd.returned_events))
}

pub fn unread_bytes(pipe: &impl AsRawFd) -> io::Result<u64> {
    const FIONREAD: c_ulong = 0x541b;
    let mut count = 0_u32;
    // SAFETY: this request writes one 32-bit integer.
    check(unsafe { c::ioctl(pipe.as_raw_fd(), FIONREAD, &raw mut count) })?;
    Ok(count.into())
}

/// Resets the machine once the console has been written. The VMM exits on a reset.
pub fn end_machine() {
    const RESTART: c_int = 0x0123_4567;
    c::tcdrain(io::stderr().as_raw_fd());
    c::reboot(RESTART);
}
