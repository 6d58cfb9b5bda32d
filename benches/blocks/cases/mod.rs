//! Each case prepares all that it needs, so it gives the same figure alone as in a full run.

mod boot;
mod branching;
mod cluster;
mod scale;
mod slow_disk;
mod space;
mod speed;

use anyhow::Result;

use crate::bench::{MIB, mebibytes};
use crate::blocks::host::Host;
use crate::blocks::load::Protocol;
use crate::report::{Row, Target};
use crate::runner::{Case, case};

pub fn all() -> Vec<Case> {
    let mut cases = Vec::new();
    for protocol in [Protocol::Nbd, Protocol::Vhost] {
        cases.extend(speed::workloads().into_iter().map(|workload| {
            let name = format!("{}/{}", protocol.name(), workload.name);
            case(&name, move |bench| workload.compare(bench, protocol))
        }));
    }
    cases.extend([
        case("branching/api", branching::api_latency),
        case("branching/command", branching::whole_command),
        case("branching/depth", branching::reads_at_depth),
        case("scale/extents", scale::many_extents),
        case("scale/branches", scale::many_branches),
        case("scale/attached", scale::many_attached),
        case("scale/slow-disk", slow_disk::memory),
        case("space/gc-checkpoints", space::gc_with_checkpoints),
        case("space/gc-sparse", space::gc_of_sparse_survivors),
        case("space/overwrite-4k", |bench| space::sustained_overwrites(bench, 4 << 10, 32)),
        case("space/overwrite-1m", |bench| space::sustained_overwrites(bench, MIB, 8)),
        case("space/delete", space::delete_cost),
        case("boot/guest", boot::in_a_guest),
        case("boot/chroot", boot::in_a_chroot),
        case("cluster/writes", cluster::writes),
        case("cluster/api", cluster::api_latency),
        case("cluster/flush", cluster::flush_latency),
        case("cluster/moving", cluster::moving),
        case("cluster/node-death", cluster::node_death),
    ]);
    cases
}

/// `--memory` in the cases that measure memory.
const MEMORY_BYTES: u64 = 256 * MIB;

fn peak_memory(host: &Host, situation: &str) -> Result<Row> {
    Ok(Row::new(
        &format!("peak resident memory {situation}, MiB"),
        mebibytes(host.process.peak_resident_bytes()?),
        ("`--memory` + 100 MiB", mebibytes(MEMORY_BYTES + 100 * MIB)),
        Target::AtMost(1.0),
    ))
}
