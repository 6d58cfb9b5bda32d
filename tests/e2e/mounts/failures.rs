use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};

use rustix::process::Signal;

use super::{PRELUDE, check};
use crate::support::{Host, LoopMount, MIB, assert_contains};

/// A program that calls `pause()` once, and keeps its files open meanwhile.
pub struct Paused(Child);

impl Paused {
    pub fn start(host: &Host, program: &str) -> Self {
        let program = format!("{PRELUDE}\ndef pause(): print(flush=True); input()\n{program}");
        let mut python = host.tool("python3");
        let mut child = python
            .args(["-c", &program])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let said =
            BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
        assert!(said > 0, "the program ended before its pause");
        Self(child)
    }

    #[track_caller]
    pub fn finish(mut self) {
        writeln!(self.0.stdin.as_ref().unwrap()).unwrap();
        assert!(self.0.wait().unwrap().success());
    }
}

/// Has a file open, an orphan, a lock, and writes that are not synced.
pub const BUSY: &str = "
file, orphan = (os.open(f'a/{name}', os.O_RDWR | os.O_CREAT) for name in ['file', 'orphan'])
fcntl.flock(file, fcntl.LOCK_EX); os.unlink('a/orphan')
data = os.urandom(3 << 20)
os.write(orphan, data); os.write(file, data)
pause()
os.write(file, b'after'); os.fsync(file)
os.posix_fadvise(orphan, 0, 0, os.POSIX_FADV_DONTNEED)
assert os.pread(orphan, 4 << 20, 0) == data and get('a/file') == data + b'after'
assert subprocess.run(['flock', '--nonblock', 'a/file', 'true']).returncode == 1
";

#[test]
fn open_files_and_locks_survive_a_restart_of_the_host() {
    for (is_shared, signal) in [(false, Signal::KILL), (true, Signal::KILL), (false, Signal::TERM)]
    {
        let mut host = Host::start();
        let _mount = host.mounted(["a"]);
        let _other = is_shared.then(|| host.mount("vol", "b", &[]));
        let program = Paused::start(&host, BUSY);
        host.end_with(signal);
        host.restart();
        host.run(&["gc"]);
        program.finish();
        host.shell("$COPPICE unmount a; $COPPICE fsck");
    }
}

#[test]
fn a_frozen_mount_is_fenced_and_never_runs_on_over_its_loss() {
    let mut host = Host::start();
    let [frozen] = host.mounted(["a"]);
    host.shell("echo synced >a/file; sync a/file");
    host.kill();
    // It has a lease still, and nobody to send this to.
    let program = Paused::start(&host, "
file = os.open('a/file', os.O_RDWR); fcntl.flock(file, fcntl.LOCK_EX); os.pwrite(file, b'unsynced', 0); os.pread(file, 9, 0)
pause()
fails(errno.EIO, os.pread, file, 9, 0); fails(errno.EIO, os.fsync, file); fails(errno.EIO, put, 'a/new', b'')
");
    frozen.freeze();
    host.restart();
    let _other = host.mount("vol", "b", &[]);
    host.shell("grep -qx synced b/file; flock --nonblock b/file sh -c 'echo theirs >b/file'");
    frozen.signal(Signal::CONT);
    program.finish();
    assert_contains(&host.fail(&["unmount", "a"]), "may be lost");
    host.shell("grep -qx theirs b/file; test ! -e a/file");
}

#[test]
fn a_frozen_mount_that_lost_nothing_comes_back_and_sees_what_changed() {
    let host = Host::start();
    let [frozen, _other] = host.mounted(["a", "b"]);
    let program = Paused::start(
        &host,
        "
put('b/file', b'old'); file = os.open('a/file', os.O_RDONLY); assert os.pread(file, 9, 0) == b'old'
pause()
assert os.pread(file, 9, 0) == b'new'
put('a/reply', b'back'); assert get('b/reply') == b'back'
",
    );
    frozen.freeze();
    host.shell("printf new | dd of=b/file conv=notrunc");
    std::thread::scope(|scope| {
        scope.spawn(|| program.finish());
        // Long enough for the kernel to answer from its cache, if it would.
        std::thread::sleep(std::time::Duration::from_millis(300));
        frozen.signal(Signal::CONT);
    });
}

#[test]
fn a_write_that_is_interrupted_in_an_outage_has_no_effect() {
    let mut host = Host::start();
    let _mount = host.mounted(["a"]);
    let opened = "file = os.open('a/log', os.O_WRONLY | os.O_APPEND | os.O_CREAT)";
    let program = Paused::start(&host, &format!("{opened}; pause()
time.sleep(10)
# Python repeats the call after each signal.
signal.signal(signal.SIGALRM, lambda *_: put('interrupted', b'')); signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
os.write(file, b'once'); signal.setitimer(signal.ITIMER_REAL, 0); os.fsync(file)
assert get('a/log') == b'once'
"));
    host.kill();
    std::thread::scope(|scope| {
        scope.spawn(|| program.finish());
        crate::support::wait_until("the write is interrupted", || {
            host.path("interrupted").exists()
        });
        host.restart();
    });
}

#[test]
fn a_mount_that_is_told_to_stop_makes_all_durable() {
    let mut host = Host::start();
    let [mut mount] = host.mounted(["a"]);
    host.shell("head -c 20M /dev/urandom | tee copy >a/file");
    assert!(mount.end_with(Signal::TERM).success());
    host.restart();
    let _mount = host.mount("vol", "a", &[]);
    host.shell("cmp copy a/file");
}

#[test]
fn a_full_disk_refuses_writes_as_they_are_made_and_recovers() {
    let disk = LoopMount::ext4(256 * MIB);
    let host = Host::start_at(disk.path().join("data"), &[]);
    let _mount = host.mounted(["a"]);
    check(
        &host,
        "
file, block, written = os.open('a/large', os.O_WRONLY | os.O_CREAT), os.urandom(1 << 19), 0
try:
    while True: written += os.write(file, block)
except OSError as error: assert error.errno == errno.ENOSPC, error
os.fsync(file); os.close(file)
assert written > 100 << 20 and get('a/large') == block * (written >> 19)
os.unlink('a/large'); os.statvfs('a'); coppice('gc')
put('a/again', block * 100)
coppice('unmount', 'a'); coppice('fsck')
",
    );
}
