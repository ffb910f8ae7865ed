//! The simulation, at the size that CI runs. Its clock and its count of polls bound every run.

use gradwire_simulation::{Summary, scale, simulate, simulate_replicas, simulate_views};

type Scenario = fn(u64) -> Result<Summary, String>;

/// Fails unless every promise holds, and each of the `counted` things has happened often.
fn run(scenario: Scenario, seeds: u64, counted: &[&str]) {
    let mut total = Summary::default();
    for seed in 0..seeds {
        total.add(&scenario(seed).unwrap_or_else(|violation| panic!("seed {seed}: {violation}")));
    }
    for wanted in counted {
        let has_happened = total.counts().iter().any(|(n, what)| what == wanted && *n >= 20);
        assert!(has_happened, "too few {wanted} were put to the test: {total}");
    }
}

#[test]
fn calls_keep_every_promise() {
    let counts = Summary::default().counts().map(|(_, what)| what);
    let of_calls = Vec::from_iter(counts.into_iter().take_while(|what| *what != "views"));
    run(simulate, 300, &of_calls);
}

#[test]
fn views_are_agreed_on() {
    let counted = ["views", "newcomers", "workers without a quorum", "rounds in changing groups"];
    run(simulate_views, 300, &counted);
}

#[test]
fn replicas_take_the_steps_of_a_run_alone() {
    run(simulate_replicas, 300, &["steps", "replicas that entered late", "replicas that finished"]);
}

#[test]
fn a_seed_replays_exactly() {
    for scenario in [simulate, simulate_views, simulate_replicas] {
        let first = Vec::from_iter((0..12).map(scenario));
        assert_eq!(first, Vec::from_iter((0..12).map(scenario)));
        assert_ne!(first[0], first[1]);
    }
}

#[test]
fn costs_grow_slowly_with_the_group() {
    // Both trees have inner nodes with all their children, which are the busiest in a barrier.
    let [small, large] = [75, 225].map(|size| scale::measure(size).unwrap());
    for ((what, small), (_, large)) in small.into_iter().zip(large) {
        assert_eq!(large.rounds, small.rounds, "{what} on trees of the same depth");
        let growth = if what == "barrier" { 1.5 } else { 3.5 };
        assert!(large.bytes as f64 <= growth * small.bytes as f64, "{what}: {small:?}, {large:?}");
    }
}
