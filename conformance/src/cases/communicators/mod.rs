//! All-reduce and the other collective operations on buffers.

mod failures;
mod flow;
mod results;
mod sequences;
#[cfg(feature = "candle")]
mod tensors;

use gradwire_collectives::{Communicator, install};
use gradwire_core::{Result, Worker, join_all};

use crate::harness::{Case, Outcome, Rig, family};

const POST: &str = "gradwire.collectives.post";
/// How many bytes wait for operations that have not begun.
const EARLY: &str = "collectives.early_bytes";

/// So many `f32` travel with the agreement.
const SMALL: usize = 7;
/// So many go round the ring, and divide among no group of the cases.
const LARGE: usize = 10_007;

pub(super) fn cases() -> Vec<Case> {
    let modules = [
        results::cases(),
        sequences::cases(),
        failures::cases(),
        flow::cases(),
        #[cfg(feature = "candle")]
        tensors::cases(),
    ];
    family("collectives", modules.into_iter().flatten())
}

/// A fixed group, and each member's communicator for all of it.
async fn team<const N: usize>(rig: &Rig) -> Outcome<([Worker; N], [Communicator; N])> {
    let workers = rig.workers::<N>(install).await?;
    let all = join_all(workers.iter().map(Communicator::new)).await?;
    Ok((workers, all.try_into().expect("there is one for each worker")))
}

/// The communicators of the first `size` members.
fn first(size: usize, all: &[Communicator]) -> Result<Vec<Communicator>> {
    all[..size].iter().map(|one| one.among(&one.members()[..size])).collect()
}

/// What the member at `position` puts in. Sums of these are exact, and a misplaced element shows.
fn ramp(position: usize, count: usize) -> Vec<f32> {
    (0..count).map(|index| ((index % 1021 + 1) * (position + 1)) as f32).collect()
}

/// The sum of the ramps of `size` members.
fn sum_of_ramps(size: usize, count: usize) -> Vec<f32> {
    ramp(size * (size + 1) / 2 - 1, count)
}

/// Checks that the members' next operation works.
async fn still_works(all: &[Communicator]) -> Outcome {
    let sum = gradwire_collectives::Reduction::Sum;
    let sums = join_all(all.iter().map(|one| one.all_reduce(ramp(one.position(), SMALL), sum)));
    assert_eq!(sums.await?, vec![sum_of_ramps(all.len(), SMALL); all.len()]);
    Ok(())
}
