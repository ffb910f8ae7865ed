//! Seeded mutations of real traffic. `cargo xtask fuzz` explores the same targets by coverage.

use std::panic;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use fastrand::Rng;
use gradwire_simulation::fuzz::Target;

const INPUTS_PER_TARGET: u64 = 400;

fn mutate(bytes: &mut Vec<u8>, rng: &mut Rng) {
    // Lengths and types come first, and are what a decoder trusts.
    let place = rng.usize(..=bytes.len().min(200));
    match rng.u8(..6) {
        0 => bytes.truncate(place),
        1 => bytes.insert(place, rng.u8(..)),
        2 => bytes.iter_mut().skip(place).take(rng.usize(1..=8)).for_each(|byte| *byte = 0xff),
        3 => bytes.iter_mut().skip(place).take(1).for_each(|byte| *byte ^= 1 << rng.u8(..8)),
        _ => bytes.iter_mut().skip(place).take(1).for_each(|byte| *byte = rng.u8(..)),
    }
}

#[test]
fn no_bytes_from_a_peer_cause_a_panic_or_stop_the_worker() {
    // The library turns a handler's panic into an error, so the hook is what sees them all.
    let (panics, report) = (Arc::new(AtomicUsize::new(0)), panic::take_hook());
    let counted = panics.clone();
    panic::set_hook(Box::new(move |panic| {
        counted.fetch_add(1, Ordering::SeqCst);
        report(panic);
    }));
    for target in Target::ALL {
        let samples = target.samples();
        for seed in 0..INPUTS_PER_TARGET {
            let mut rng = Rng::with_seed(seed);
            let mut input = rng.choice(&samples).expect("there are samples").clone();
            (0..rng.u8(1..4)).for_each(|_| mutate(&mut input, &mut rng));
            let outcome = (target.feed(&input), panics.load(Ordering::SeqCst));
            assert_eq!(outcome, (Ok(()), 0), "{target:?} with seed {seed}");
        }
    }
}
