//! File volumes through the kernel.
//!
//! A test that freezes or unmounts uses its mounts from other processes only: a descriptor of this
//! one would reach every child that another test forks.

mod commands;
mod failures;
mod model;
mod posix;
mod power_cut;
mod programs;
mod remote;
mod sharing;

/// What the Python programs of these tests begin with.
const PRELUDE: &str = "
import ctypes, errno, fcntl, mmap, os, signal, stat, struct, subprocess, time
def fails(code, call, *arguments):
    try: call(*arguments)
    except OSError as error: assert error.errno == code, error
    else: assert False, f'{call} succeeded'
def put(path, data):
    with open(path, 'wb') as file: file.write(data)
def get(path):
    with open(path, 'rb') as file: return file.read()
def coppice(*arguments):
    return subprocess.run([os.environ['COPPICE'], *arguments], check=True, stdout=subprocess.PIPE).stdout
def eventually(is_done):
    deadline = time.time() + 120
    while not is_done():
        assert time.time() < deadline
        time.sleep(0.01)
";

#[track_caller]
fn check(host: &crate::support::Host, program: &str) {
    host.python(&format!("{PRELUDE}{program}"));
}
