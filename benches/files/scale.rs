//! A million files in one directory.

use std::fs;

use anyhow::{Result, ensure};
use rustix::fs::{CWD, FileType, Mode, mknodat};
use serde_json::json;

use crate::bench::{Bench, MIB, interleave, mebibytes, median, milliseconds};
use crate::report::{Row, Target};
use crate::support::{Host, Mount};
use crate::system;

/// Of the host, and by default of a mount.
const MEMORY_BYTES: u64 = 256 * MIB;
const CALLS: u64 = 50;

pub fn million_files(bench: &Bench) -> Result<Vec<Row>> {
    let host = Host::start_at(bench.scratch.join("data"), &[&format!("--memory={MEMORY_BYTES}")]);
    let (volumes, counts) = (["large", "small"], [bench.scaled(1_000_000), 1000]);
    let fill = |side: usize| -> Result<(Mount, f64)> {
        host.run(&["create", volumes[side], "--files"]);
        let mount = host.mount(volumes[side], volumes[side], &[]);
        // Names that come in no order.
        let name = |index: u64| {
            mount.path().join(format!("{:016x}", index.wrapping_mul(0x9e37_79b9_7f4a_7c15)))
        };
        let create = |index| Ok(mknodat(CWD, name(index), FileType::RegularFile, Mode::RUSR, 0)?);
        let taken = milliseconds(|| (0..counts[side]).try_for_each(create))?;
        ensure!(fs::read_dir(mount.path())?.count() as u64 == counts[side]);
        Ok((mount, 1e3 * taken / counts[side] as f64))
    };
    let mounts = [fill(0)?, fill(1)?];
    let mut rows = vec![Row::new(
        "a creation in a directory of a million, µs",
        mounts[0].1,
        ("of 1,000", mounts[1].1),
        Target::Unset,
    )];
    for (process, pid) in [("host", host.pid()), ("mount", mounts[0].0.pid())] {
        let budget = ("`--memory` + 100 MiB", mebibytes(MEMORY_BYTES + 100 * MIB));
        let peak = mebibytes(system::peak_resident_bytes(pid)?);
        rows.push(Row::new(
            &format!("peak resident memory of the {process}, MiB"),
            peak,
            budget,
            Target::AtMost(1.0),
        ));
    }
    host.run(&["gc"]);

    let mut api = host.api();
    for (measure, route, field) in
        [("checkpoint", "checkpoints", "label"), ("branch", "branches", "name")]
    {
        let [large, small] = interleave(CALLS, |side, round| {
            fs::write(mounts[side].0.path().join("changed"), round.to_string())?;
            let (path, body) = (
                format!("/v1/volumes/{}/{route}", volumes[side]),
                json!({ field: format!("n{side}-{round}") }),
            );
            milliseconds(|| {
                ensure!(api.call("POST", &path, Some(body)).0 == 200, "POST {path} failed");
                Ok(())
            })
        })?;
        let measure = format!("{measure} of a million files, mounted and just written, ms");
        rows.push(Row::new(
            &measure,
            median(large),
            ("of 1,000", median(small)),
            Target::AtMost(1.3),
        ));
    }
    let diff =
        |side: usize| [0, CALLS - 1].map(|round| format!("{}@n{side}-{round}", volumes[side]));
    let [large, small] = interleave(CALLS, |side, _| {
        milliseconds(|| system::run(host.command(&["diff"]).args(diff(side))))
    })?;
    rows.push(Row::new(
        "`diff` of one change in a million files, ms",
        median(large),
        ("in 1,000", median(small)),
        Target::Unset,
    ));
    Ok(rows)
}
