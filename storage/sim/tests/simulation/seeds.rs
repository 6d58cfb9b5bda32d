use coppice_sim::world::Fault;
use coppice_sim::{run_seeds, trace_seed};

#[test]
fn quick_seeds_break_no_promise() {
    let (totals, failures) = run_seeds(0..300, 2);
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
fn a_seed_repeats_step_for_step() {
    let traces = Vec::from_iter((0..10).map(|seed| trace_seed(seed).0));
    for (seed, first) in (0..).zip(&traces) {
        let (second, _) = trace_seed(seed);
        assert_eq!(first.lines().zip(second.lines()).find(|(a, b)| a != b), None, "seed {seed}");
        assert_eq!(first.len(), second.len(), "seed {seed}");
        assert!(first.contains("Append") && first.contains("Commit"));
    }
    assert_ne!(traces[0], traces[1]);
}
