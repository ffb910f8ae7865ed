//! The simulation, at the size that CI runs. Its clock and its count of polls bound every run.

use gradwire_simulation::{Summary, simulate};

#[test]
fn every_promise_holds_for_a_few_hundred_seeds() {
    let mut total = Summary::default();
    for seed in 0..300 {
        total.add(&simulate(seed).unwrap_or_else(|violation| panic!("seed {seed}: {violation}")));
    }
    let Summary { failed_calls, values, passes, syncs, faults, runs_with_deaths, .. } = total;
    let happened = [failed_calls, values, passes, syncs, faults, runs_with_deaths];
    assert!(happened.iter().all(|count| *count >= 20), "too little was put to the test: {total}");
}

/// A change to the order in which tasks run gives a seed another meaning, and these must be found anew.
#[test]
fn every_promise_holds_in_rare_races() {
    let seeds = [
        (252, "a release overtakes its claim, which only a tombstone then stops"),
        (1303, "only some members take one for dead, and go on to further rounds of `sync`"),
        (3837, "a request that was given up arrives during `sync`, and only a fence stops it"),
    ];
    for (seed, race) in seeds {
        simulate(seed)
            .unwrap_or_else(|violation| panic!("seed {seed}, in which {race}: {violation}"));
    }
}

#[test]
fn a_seed_replays_exactly() {
    let first: Vec<_> = (0..20).map(simulate).collect();
    assert_eq!(first, (0..20).map(simulate).collect::<Vec<_>>());
    assert_ne!(first[0], first[1]);
}
