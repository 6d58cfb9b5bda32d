//! Sandboxes beside QEMU's own snapshots.

mod memory;
mod peer;

use crate::runner::{Case, case};

pub fn cases() -> Vec<Case> {
    vec![
        case("sandbox/pause", memory::pause_and_resume),
        case("sandbox/fork", memory::fork),
        case("sandbox/space", memory::space),
    ]
}
