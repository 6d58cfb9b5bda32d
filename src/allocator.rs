//! When glibc's allocator gives memory back.

use std::time::Duration;

use tokio::runtime::Runtime;

const TRIM_INTERVAL: Duration = Duration::from_secs(30);

pub fn tune(runtime: &Runtime) {
    let settings = [
        // By default it gives large buffers back at once, and the next one costs a page fault for
        // each 4 KiB: more than filling it.
        (libc::M_MMAP_THRESHOLD, 16 << 20),
        (libc::M_TRIM_THRESHOLD, 24 << 20),
        // Each arena may therefore keep its own peak, and the default is eight for each core.
        (libc::M_ARENA_MAX, 2 * runtime.metrics().num_workers() as i32),
    ];
    for (setting, number) in settings {
        // SAFETY: it only sets a number, under the allocator's own lock.
        unsafe { libc::mallopt(setting, number) };
    }
    // It never gives back the holes within an arena by itself.
    runtime.spawn(async {
        loop {
            tokio::time::sleep(TRIM_INTERVAL).await;
            // SAFETY: it touches only free memory, under the allocator's own locks.
            _ = tokio::task::spawn_blocking(|| unsafe { libc::malloc_trim(0) }).await;
        }
    });
}
