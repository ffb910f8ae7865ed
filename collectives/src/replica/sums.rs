//! The sums of this replica's own shards, and their reduction.
//!
//! They are reduced out of place, so that they outlast a view. During the last shard a bucket starts as soon
//! as each of its parts has had as many terms as in any shard before. If one more comes after all, the bucket
//! is *outdated*, and all replicas reduce it again.

use std::ops::{AddAssign, Mul};
use std::sync::Arc;

use gradwire_core::{Error, ErrorKind, Result, RpcFuture, Worker};

use super::layout::{Array, Layout, Values};
use super::session::Session;
use crate::communicator::Communicator;
use crate::reduction::Reduction;

#[derive(Clone, Copy, Default)]
struct PartState {
    /// Whether its elements are of this step. If not, they are left from an earlier one.
    is_used: bool,
    /// How many it has had in this shard.
    terms: u32,
    most_terms: u32,
}

#[derive(Default)]
struct BucketState {
    /// A reduction shares them, so a term that comes meanwhile goes to a copy.
    sums: Option<Arc<Array>>,
    /// The memory of an earlier result.
    spare: Option<Array>,
    started: Option<RpcFuture<Array>>,
    is_outdated: bool,
    /// How many of its parts are expected to get more terms in this shard.
    awaited: usize,
}

/// The shard that is being computed.
struct Open {
    ticket: u64,
    weight: f64,
    has_terms: bool,
    starts_buckets: bool,
}

pub(super) struct Sums {
    worker: Worker,
    layout: Arc<Layout>,
    parts: Vec<PartState>,
    buckets: Vec<BucketState>,
    /// One for each bucket.
    communicators: Vec<Communicator>,
    tickets: u64,
    open: Option<Open>,
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

impl Sums {
    pub(super) fn new(worker: &Worker, layout: &Arc<Layout>) -> Self {
        Self {
            worker: worker.non_owning(),
            layout: layout.clone(),
            parts: vec![PartState::default(); layout.places.len()],
            buckets: layout.buckets.iter().map(|_| BucketState::default()).collect(),
            communicators: Vec::new(),
            tickets: 0,
            open: None,
        }
    }

    pub(super) fn enter(&mut self, session: &Session) {
        self.communicators = (0..self.buckets.len()).map(|it| session.for_bucket(it)).collect();
    }

    pub(super) fn cancel_reductions(&mut self) {
        for bucket in &mut self.buckets {
            (bucket.started, bucket.is_outdated) = (None, false);
        }
    }

    /// Begins the next step. The `results` of this one lend it their memory.
    pub(super) fn clear(&mut self, results: Vec<Option<Array>>) {
        self.cancel_reductions();
        self.parts.iter_mut().for_each(|part| part.is_used = false);
        for (bucket, result) in self.buckets.iter_mut().zip(results) {
            bucket.spare = result.or(bucket.spare.take());
        }
    }

    /// Gives the ticket with which terms are added.
    pub(super) fn open_shard(&mut self, is_last: bool) -> u64 {
        self.parts.iter_mut().for_each(|part| part.terms = 0);
        for (state, bucket) in self.buckets.iter_mut().zip(&self.layout.buckets) {
            let is_awaited = |part: &&usize| self.parts[**part].most_terms > 0;
            state.awaited = bucket.parts.iter().filter(is_awaited).count();
        }
        self.tickets += 1;
        let ticket = self.tickets;
        self.open = Some(Open { ticket, weight: 1.0, has_terms: false, starts_buckets: is_last });
        ticket
    }

    /// Gives its weight.
    pub(super) fn close_shard(&mut self) -> f64 {
        self.parts.iter_mut().for_each(|part| part.most_terms = part.most_terms.max(part.terms));
        self.open.take().map_or(0.0, |open| open.weight)
    }

    fn find_open(&mut self, ticket: u64) -> Result<&mut Open> {
        let open = self.open.as_mut().filter(|open| open.ticket == ticket);
        open.ok_or_else(|| invalid("a shard was used after its computation had ended"))
    }

    pub(super) fn set_weight(&mut self, ticket: u64, weight: f64) -> Result<()> {
        let open = self.find_open(ticket)?;
        if !(0.0..f64::INFINITY).contains(&weight) {
            return Err(invalid(format!(
                "a shard's weight is {weight}, but must be finite and at least 0"
            )));
        }
        if open.has_terms {
            return Err(invalid("a shard's weight must be set before anything is added"));
        }
        open.weight = weight;
        Ok(())
    }

    pub(super) fn add(&mut self, ticket: u64, part: usize, values: Values<'_>) -> Result<()> {
        let place = self.layout.place_for(part, values)?.clone();
        let open = self.find_open(ticket)?;
        open.has_terms = true;
        let Open { weight, starts_buckets, .. } = *open;
        // The mean of an empty shard is not a number.
        if weight == 0.0 {
            return Ok(());
        }
        let (state, bucket) = (&mut self.parts[part], &mut self.buckets[place.bucket]);
        let layout = &self.layout.buckets[place.bucket];
        let sums = Arc::make_mut(bucket.sums.get_or_insert_with(|| Arc::new(layout.zeros())));
        match (sums, values) {
            (Array::F32(sums), Values::F32(term)) => {
                add(&mut sums[place.range], term, weight as f32, state.is_used);
            }
            (Array::F64(sums), Values::F64(term)) => {
                add(&mut sums[place.range], term, weight, state.is_used);
            }
            _ => unreachable!("the values fit their place"),
        }
        bucket.is_outdated = bucket.started.is_some();
        (state.is_used, state.terms) = (true, state.terms.saturating_add(1));
        if state.terms == state.most_terms {
            bucket.awaited -= 1;
            if bucket.awaited == 0 && starts_buckets && !layout.is_rare() {
                self.start_early(place.bucket);
            }
        }
        Ok(())
    }

    fn start_early(&mut self, bucket: usize) {
        // The last one overlaps nothing, and is quicker on the thread that waits for it.
        let mut others = self.buckets.iter().enumerate().filter(|(other, _)| *other != bucket);
        if others.any(|(at, it)| it.awaited > 0 && !self.layout.buckets[at].is_rare()) {
            let reduction = self.reduce(bucket);
            self.buckets[bucket].started = Some(self.worker.spawn(async { Ok(reduction.await?) }));
        }
    }

    pub(super) fn is_used(&self, part: usize) -> bool {
        self.parts[part].is_used
    }

    pub(super) fn is_outdated(&self, bucket: usize) -> bool {
        self.buckets[bucket].is_outdated
    }

    /// The reduction of `bucket` that began during the last shard, if one did.
    pub(super) fn take_started(&mut self, bucket: usize) -> Option<RpcFuture<Array>> {
        self.buckets[bucket].started.take()
    }

    /// The sum of all replicas' `bucket`, as it is now.
    pub(super) fn reduce(&mut self, bucket: usize) -> impl Future<Output = Result<Array>> + use<> {
        let (state, layout) = (&mut self.buckets[bucket], &self.layout.buckets[bucket]);
        let sums = state.sums.get_or_insert_with(|| Arc::new(layout.zeros()));
        for &part in layout.parts.iter().filter(|&&part| !self.parts[part].is_used) {
            let range = self.layout.places[part].range.clone();
            match Arc::make_mut(sums) {
                Array::F32(all) => all[range].fill(0.0),
                Array::F64(all) => all[range].fill(0.0),
            }
        }
        let (sums, all) = (sums.clone(), self.communicators[bucket].clone());
        let mut totals = state.spare.take().unwrap_or_else(|| layout.zeros());
        async move {
            match (&*sums, &mut totals) {
                (Array::F32(own), Array::F32(out)) => {
                    all.all_reduce_into(own, out, Reduction::Sum).await.map(drop)?
                }
                (Array::F64(own), Array::F64(out)) => {
                    all.all_reduce_into(own, out, Reduction::Sum).await.map(drop)?
                }
                _ => unreachable!("both are arrays of one bucket"),
            }
            Ok(totals)
        }
    }
}

fn add<F: Copy + AddAssign + Mul<Output = F>>(sums: &mut [F], term: &[F], weight: F, keep: bool) {
    let pairs = sums.iter_mut().zip(term);
    if keep {
        pairs.for_each(|(sum, &term)| *sum += term * weight);
    } else {
        pairs.for_each(|(sum, &term)| *sum = term * weight);
    }
}
