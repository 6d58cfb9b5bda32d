//! The process's own figures, under the names that Prometheus's clients share.

use std::fs;

use rustix::param::{clock_ticks_per_second, page_size};
use rustix::process::{Resource, getrlimit};

use super::Page;

pub async fn describe(page: &mut Page) {
    let look = || {
        (fs::read_to_string("/proc/self/stat"), fs::read_dir("/proc/self/fd").map(Iterator::count))
    };
    let Ok((stat, descriptors)) = tokio::task::spawn_blocking(look).await else { return };
    if let Ok(count) = descriptors {
        page.gauge("process_open_fds", "Open descriptors.").set(count as u64);
    }
    if let Some(limit) = getrlimit(Resource::Nofile).current {
        page.gauge("process_max_fds", "The limit on open descriptors.").set(limit);
    }
    // The second field is the program's name in brackets, and may hold spaces.
    let stat = stat.unwrap_or_default();
    let rest = stat.rsplit_once(") ").map_or("", |(_, rest)| rest);
    let field = |number: usize| rest.split(' ').nth(number - 3)?.parse::<u64>().ok();
    if let [Some(user), Some(system), Some(threads), Some(pages)] = [14, 15, 20, 24].map(field) {
        page.counter("process_cpu_seconds_total", "User and system time.")
            .fraction(&[], (user + system) as f64 / clock_ticks_per_second() as f64);
        page.gauge("process_threads", "Threads.").set(threads);
        page.gauge("process_resident_memory_bytes", "Resident memory.")
            .set(pages * page_size() as u64);
    }
}
