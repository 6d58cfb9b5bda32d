//! Survives a front end that shrinks the file behind guest memory.
//!
//! Touching a mapped page that has no backing raises SIGBUS, which would end every volume's
//! service. Demanding a sealed file would rule out memory on tmpfs or hugetlbfs. So the handler
//! marks the memory as lost and maps zeroes over the region. The interrupted access then
//! finishes, and the worker sees the mark and ends its connection.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use vm_memory::GuestMemoryBackend;

use crate::memory::Memory;

static PREVIOUS_ACTION: OnceLock<libc::sigaction> = OnceLock::new();

thread_local! {
    /// The signal goes to the thread that caused it, so each thread need only know its own guest.
    static GUARDED: Cell<*const Memory> = const { Cell::new(ptr::null()) };
}

/// Runs `work`, which may touch `memory` whatever becomes of its files.
pub(crate) fn guard<T>(memory: &Memory, work: impl FnOnce() -> T) -> T {
    struct Reset;
    impl Drop for Reset {
        fn drop(&mut self) {
            GUARDED.set(ptr::null());
        }
    }
    PREVIOUS_ACTION.get_or_init(install);
    GUARDED.set(memory);
    let _reset = Reset;
    work()
}

fn install() -> libc::sigaction {
    // SAFETY: all zeroes is a valid `sigaction`, and the handler has the signature that SA_SIGINFO
    // asks for. The call fails only for a bad signal number or pointer.
    unsafe {
        let [mut action, mut previous] = std::mem::zeroed::<[libc::sigaction; 2]>();
        action.sa_sigaction = on_signal as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, &mut previous);
        previous
    }
}

/// Takes no lock and allocates nothing.
extern "C" fn on_signal(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `info`, and `guard` borrows the memory while it is set.
    let (address, memory) = unsafe { ((*info).si_addr().addr(), GUARDED.get().as_ref()) };
    if memory.is_some_and(|memory| replace_region(memory, address)) {
        return;
    }
    // Not ours: the access is repeated on return, and meets whatever handled it before.
    if let Some(previous) = PREVIOUS_ACTION.get() {
        // SAFETY: the kernel gave us this action.
        unsafe { libc::sigaction(libc::SIGBUS, previous, ptr::null_mut()) };
    }
}

fn replace_region(memory: &Memory, address: usize) -> bool {
    let mut regions = memory.guest.iter();
    let found = regions.find(|region| address.wrapping_sub(region.as_ptr().addr()) < region.size());
    let Some(region) = found else { return false };
    memory.lost.store(true, Ordering::SeqCst);
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let flags = MapFlags::FIXED | MapFlags::PRIVATE | MapFlags::NORESERVE;
    // SAFETY: this replaces exactly a mapping that `memory` keeps alive. It is reached only by
    // volatile accesses, which must already expect its bytes to change at any time.
    unsafe { mmap_anonymous(region.as_ptr().cast(), region.size(), access, flags) }.is_ok()
}
