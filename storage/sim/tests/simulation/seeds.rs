use coppice_sim::world::Fault;
use coppice_sim::{Mode, run_seed, run_seeds, trace_seed};

#[test]
fn quick_seeds_break_no_promise() {
    let (totals, failures) = run_seeds(Mode::Embedded, 0..300, 2);
    assert!(failures.is_empty(), "{}", failures[0]);
    let faults = Fault::ALL.map(|fault| ("faults", fault.name()));
    let others = [
        ("seeds", "with crashes only"),
        ("seeds", "with damage"),
        ("crashes", "of the power in mid-step"),
        ("crashes", "of the process in mid-step"),
        ("operations", "restore"),
        ("operations", "diff"),
        ("operations", "wait for an unasked sync"),
        ("excused errors", "writes lost"),
    ];
    for (group, name) in faults.into_iter().chain(others) {
        assert!(totals.get(group, name) >= 10, "too few {group} `{name}`:\n{totals}");
    }
}

#[test]
fn quick_cluster_seeds_break_no_promise() {
    let (totals, failures) = run_seeds(Mode::Cluster, 0..200, 2);
    assert!(failures.is_empty(), "{}", failures[0]);
    let faults = [
        "wiped host",
        "wiped node",
        "frozen host",
        "node without power",
        "two zones down",
        "catalog down",
        "partition",
        "damaged replica",
        "damaged cache",
        "failing cold store",
        "drain",
    ];
    let messages = ["lost", "late", "repeated", "late commit"].map(|name| ("messages", name));
    let others = [("operations", "take over"), ("failed operations of the deposed", "flush")];
    for (group, name) in
        faults.map(|name| ("faults", name)).into_iter().chain(messages).chain(others)
    {
        assert!(totals.get(group, name) >= 3, "too few {group} `{name}`:\n{totals}");
    }
}

fn assert_stories(mode: Mode, seeds: u64, own: &[(&str, &str)]) {
    let (totals, failures) = run_seeds(mode, 0..seeds, 2);
    assert!(failures.is_empty(), "{}", failures[0]);
    let operations = [
        "change alone",
        "change among others",
        "change from outside",
        "read an orphan",
        "diff",
        "restore",
        "branch",
    ];
    let others = [
        ("faults", "frozen mount"),
        ("faults", "killed mount"),
        ("faults", "mount cut off"),
        ("locks", "refused"),
        ("losses", "of what was not synced"),
    ];
    for (group, name) in
        operations.map(|name| ("operations", name)).iter().chain(&others).chain(own)
    {
        assert!(totals.get(group, name) >= 5, "too few {group} `{name}`:\n{totals}");
    }
}

#[test]
fn quick_file_seeds_break_no_promise() {
    let own = [("faults", "failed sync"), ("failed mounts", "writes lost")];
    assert_stories(Mode::EmbeddedFiles, 100, &own);
}

#[test]
fn quick_cluster_file_seeds_break_no_promise() {
    assert_stories(
        Mode::ClusterFiles,
        80,
        &[("faults", "crashed host"), ("faults", "frozen host")],
    );
}

#[test]
fn a_file_seed_repeats_step_for_step() {
    assert_repeats(Mode::EmbeddedFiles);
    assert_repeats(Mode::ClusterFiles);
}

#[test]
fn a_deposed_owner_does_not_tell_a_new_mount_that_it_is_fenced() {
    run_seed(Mode::ClusterFiles, 2161).unwrap();
}

#[test]
fn a_deposed_reclaimer_whose_roots_are_reclaimed_counts_again() {
    run_seed(Mode::Cluster, 4123).unwrap();
}

#[test]
fn an_embedded_seed_repeats_step_for_step() {
    assert_repeats(Mode::Embedded);
}

#[test]
fn a_cluster_seed_repeats_step_for_step() {
    assert_repeats(Mode::Cluster);
}

fn assert_repeats(mode: Mode) {
    let traces = Vec::from_iter((0..10).map(|seed| trace_seed(mode, seed).0));
    for (seed, first) in (0..).zip(&traces) {
        let (second, _) = trace_seed(mode, seed);
        assert_eq!(first.lines().zip(second.lines()).find(|(a, b)| a != b), None, "seed {seed}");
        assert_eq!(first.len(), second.len(), "seed {seed}");
        assert!(first.contains("Append") && first.contains("Commit"));
    }
    assert_ne!(traces[0], traces[1]);
}
