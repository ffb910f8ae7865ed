//! The simulation, at the size that CI runs. Its clock and its count of polls bound every run.

use gradwire_simulation::{Summary, simulate};

#[test]
fn every_promise_holds_for_a_few_hundred_seeds() {
    let mut total = Summary::default();
    for seed in 0..300 {
        total.add(&simulate(seed).unwrap_or_else(|violation| panic!("seed {seed}: {violation}")));
    }
    let happened = total.counts().map(|(count, _)| count);
    assert!(happened.iter().all(|count| *count >= 20), "too little was put to the test: {total}");
}

#[test]
fn a_seed_replays_exactly() {
    let first: Vec<_> = (0..20).map(simulate).collect();
    assert_eq!(first, (0..20).map(simulate).collect::<Vec<_>>());
    assert_ne!(first[0], first[1]);
}
