//! The collective part of a step: the tally, the buckets and the vote.

use futures_util::future::{Either, try_join, try_join_all};
use gradwire_core::{Error, ErrorKind, Result};
use parking_lot::Mutex;

use super::layout::{Array, Layout};
use super::session::Session;
use super::sums::Sums;
use crate::reduction::Reduction;

/// What this replica has done of a step, besides its sums. It outlasts a view.
#[derive(Default)]
pub(super) struct Work {
    pub(super) shards: Vec<usize>,
    /// Of those shards, each times its weight.
    pub(super) loss: f64,
    pub(super) weight: f64,
    pub(super) failure: Option<Error>,
}

/// All that it takes to apply a step. Every replica has the same.
pub(super) struct Prepared {
    pub(super) buckets: Vec<Option<Array>>,
    pub(super) is_used: Vec<bool>,
    pub(super) weight: f64,
    /// The mean loss, or why the step changes nothing.
    pub(super) outcome: Result<f64>,
}

/// What a replica votes for.
#[derive(Clone, Copy)]
pub(super) enum Motion {
    Step { shards: usize },
    Finish { digest: u64 },
}

/// The small sums of a step, which are reduced beside the buckets.
struct Tally {
    loss: f64,
    weight: f64,
    has_failed: bool,
    is_outdated: Vec<bool>,
    is_used: Vec<bool>,
}

/// The numbers of a tally that come before its flags.
const HEAD: usize = 5;

fn out_of_step(how: &str) -> Error {
    Error::new(ErrorKind::Invalid, format!("the replicas are out of step: {how}"))
}

/// It is the first operation of a step and of the end alike, so that replicas which disagree can say how.
async fn tally(
    session: &Session,
    (layout, sums): (&Layout, &Mutex<Sums>),
    work: &Work,
    motion: Motion,
) -> Result<Tally> {
    let shards = if let Motion::Step { shards } = motion { shards as f64 } else { 0.0 };
    let failed = f64::from(work.failure.is_some());
    let mut numbers = vec![shards, shards * shards, work.loss, work.weight, failed];
    {
        let sums = sums.lock();
        numbers.extend((0..layout.buckets.len()).map(|it| f64::from(sums.is_outdated(it))));
        numbers.extend((0..layout.places.len()).map(|it| f64::from(sums.is_used(it))));
    }
    session.all.all_reduce(&mut numbers, Reduction::Sum).await?;
    // With this mean and this mean square, no replica has another number.
    let size = session.all.size() as f64;
    if numbers[..2] != [size * shards, size * shards * shards] {
        let own = match motion {
            Motion::Step { shards } => format!("makes a step of {shards} shards"),
            Motion::Finish { .. } => "has finished".into(),
        };
        return Err(out_of_step(&format!("this one {own}, and another does not")));
    }
    let mut is_outdated = Vec::from_iter(numbers[HEAD..].iter().map(|&count| count > 0.0));
    let is_used = is_outdated.split_off(layout.buckets.len());
    let (loss, weight, has_failed) = (numbers[2], numbers[3], numbers[4] > 0.0);
    Ok(Tally { loss, weight, has_failed, is_outdated, is_used })
}

pub(super) async fn prepare(
    session: &Session,
    (layout, sums): (&Layout, &Mutex<Sums>),
    work: &Work,
    motion: Motion,
) -> Result<Prepared> {
    let first_round = layout.buckets.iter().enumerate().map(|(index, bucket)| {
        let is_due = matches!(motion, Motion::Step { .. }) && !bucket.is_rare();
        let mut sums = sums.lock();
        when(is_due.then(|| match sums.take_started(index) {
            Some(started) => Either::Left(started),
            None => Either::Right(sums.reduce(index)),
        }))
    });
    let first_round = try_join_all(Vec::from_iter(first_round));
    let (tally, mut buckets) =
        try_join(tally(session, (layout, sums), work, motion), first_round).await?;

    let second_round = layout.buckets.iter().enumerate().map(|(index, bucket)| {
        let is_wanted = bucket.is_rare() && bucket.parts.iter().any(|&part| tally.is_used[part]);
        let is_due = !tally.has_failed && (is_wanted || tally.is_outdated[index]);
        when(is_due.then(|| sums.lock().reduce(index)))
    });
    let second_round = try_join_all(Vec::from_iter(second_round)).await?;
    for (bucket, again) in buckets.iter_mut().zip(second_round) {
        *bucket = again.or(bucket.take());
    }

    let failures = if tally.has_failed { session.gather(&work.failure).await? } else { Vec::new() };
    // This replica's own has its source.
    let outcome = match work.failure.clone().or(failures.into_iter().flatten().next()) {
        Some(failure) => Err(failure),
        None if tally.weight > 0.0 => Ok(tally.loss / tally.weight),
        None => Err(Error::new(ErrorKind::Invalid, "all shards of the step have a weight of 0")),
    };
    Ok(Prepared { buckets, is_used: tally.is_used, weight: tally.weight, outcome })
}

async fn when<T>(work: Option<impl Future<Output = Result<T>>>) -> Result<Option<T>> {
    match work {
        Some(work) => work.await.map(Some),
        None => Ok(None),
    }
}

/// Ends only once every replica is prepared, and gives whether they all have the same weights.
///
/// They find that out only at the end of training, where they have a digest.
pub(super) async fn vote(session: &Session, steps: u64, motion: Motion) -> Result<bool> {
    let digest = if let Motion::Finish { digest } = motion { digest } else { 0 };
    // The greatest of the complements tells the least of the numbers.
    let own = [steps, !steps, digest, !digest];
    let mut greatest = own;
    session.all.all_reduce(&mut greatest, Reduction::Max).await?;
    if greatest[..2] != own[..2] {
        return Err(out_of_step(&format!("they are at steps {} to {}", !greatest[1], greatest[0])));
    }
    Ok(greatest == own)
}
