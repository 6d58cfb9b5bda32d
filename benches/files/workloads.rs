//! One mount, beside its peers. A workload that writes ends with an fsync.

use anyhow::Result;

use crate::bench::{Bench, interleave, median};
use crate::files::corpus;
use crate::files::sides::{JUICEFS, NAMES, NATIVE, Side, has_juicefs};
use crate::report::{Row, Target};

pub const GREP: &str = "grep -r no-such-word tree || test $? = 1";

pub fn untar(bench: &Bench) -> Result<String> {
    Ok(format!("tar -xf '{}/tree.tar'; sync .", corpus::source_tree(bench)?.display()))
}

/// A measure, the side that it has a target against, and how many times as fast it should be.
type Measure = (&'static str, usize, f64);

fn compare<const COUNT: usize>(
    bench: &Bench,
    measures: [Measure; COUNT],
    sample: impl Fn(&mut Side) -> Result<[f64; COUNT]>,
) -> Result<Vec<Row>> {
    let is_present = |side| side != JUICEFS || has_juicefs();
    let samples = interleave::<_, 4>(bench.rounds, |side, _| {
        is_present(side).then(|| sample(&mut Side::new(bench, side)?)).transpose()
    })?;
    let mut rows = Vec::new();
    for (index, (name, rival, speedup)) in measures.into_iter().enumerate() {
        let figure = |side: usize| {
            (NAMES[side], 1e3 * median(samples[side].iter().flatten().map(|times| times[index])))
        };
        let others = (1..NAMES.len()).filter(|side| *side != rival && is_present(*side));
        let row = match is_present(rival) {
            true => Row::timed_beside(name, figure(0).1, figure(rival), speedup),
            false => Row::new(&format!("{name}, ms"), figure(0).1, figure(NATIVE), Target::Unset),
        };
        rows.push(row.noting("others", others.map(figure)));
    }
    Ok(rows)
}

pub fn source_tree(bench: &Bench) -> Result<Vec<Row>> {
    let (untar, origin) = (untar(bench)?, corpus::source_tree(bench)?.join("tree"));
    let clone = format!("git clone -q --no-hardlinks '{}' clone; sync .", origin.display());
    let measures = [
        ("untar", JUICEFS, 3.0),
        ("`grep -r`, newly mounted", JUICEFS, 3.0),
        ("`grep -r`, warm", NATIVE, 0.5),
        ("`git clone`", JUICEFS, 3.0),
        ("`git status`, warm", NATIVE, 0.5),
        ("`rm -r`", JUICEFS, 3.0),
    ];
    compare(bench, measures, |side| {
        let warm = |side: &Side, script| {
            Ok::<_, anyhow::Error>(median([
                side.time(script)?,
                side.time(script)?,
                side.time(script)?,
            ]))
        };
        let untarred = side.time(&untar)?;
        side.remount()?;
        let (first_grep, warm_grep, cloned) =
            (side.time(GREP)?, warm(side, GREP)?, side.time(&clone)?);
        // Until its index is older than the files by a second, git reads them all again.
        side.time("sleep 1; git -C clone status; git -C clone status")?;
        let status = warm(side, "git -C clone status")?;
        Ok([untarred, first_grep, warm_grep, cloned, status, side.time("rm -r tree; sync .")?])
    })
}

pub fn data(bench: &Bench) -> Result<Vec<Row>> {
    let commits = format!(
        "(echo 'create table t(x);'; for _ in $(seq {}); do echo 'insert into t values (randomblob(200));'; done) | sqlite3 -bail db",
        bench.scaled(500)
    );
    let source = bench.scratch.join("random");
    crate::files::sides::shell(
        bench.scratch,
        &format!("head -c {}M /dev/urandom >random", bench.scaled(1024)),
    )?;
    let write = format!("dd if='{}' of=large bs=1M conv=fsync", source.display());
    let measures = [
        ("500 SQLite commits", JUICEFS, 2.0),
        ("write 1 GiB", JUICEFS, 2.0),
        ("read 1 GiB, newly mounted", JUICEFS, 2.0),
    ];
    compare(bench, measures, |side| {
        let (committed, written) = (side.time(&commits)?, side.time(&write)?);
        side.remount()?;
        let read = side.time("dd if=large of=/dev/null bs=1M")?;
        side.time("rm large")?;
        Ok([committed, written, read])
    })
}
