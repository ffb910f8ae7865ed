//! Decides which gradients start a sweep, which go to one that has begun, and which must wait.
//!
//! This runs under locks, so it only moves gradients. It drops none, and never calls the engine.

use std::collections::BTreeMap;
use std::sync::Arc;

use event_listener::{Event as Signal, EventListener};
use rustc_hash::FxHashMap;

use super::protocol::{EdgeGradient, Gradients};
use super::seeds::Seeds;
use crate::context::overlaps::{Overlaps, Plan, Span};
use crate::engine::Engine;
use crate::ids::EdgeSerial;

/// The edges for which a sweep has begun, and their places in it.
type Awaited<E> = FxHashMap<EdgeSerial, (Arc<Seeds<E>>, usize)>;

/// What a pass is waiting for on this worker.
pub(super) struct Progress<E: Engine> {
    /// By the serial at which they begin. No two share an edge.
    groups: BTreeMap<EdgeSerial, Group<E>>,
    awaited: Awaited<E>,
}

/// The edges of a span, as that was when the first of their gradients came.
struct Group<E: Engine> {
    last: EdgeSerial,
    arrived: BTreeMap<EdgeSerial, EdgeGradient<E>>,
    stage: Stage,
}

enum Stage {
    /// Nobody knows yet whether the other gradients will come. Those before `next` have.
    Gathering {
        next: EdgeSerial,
        complete: Option<Signal>,
    },
    Settled(Plan),
}

/// What is to be done once the locks are free.
pub(super) struct Actions<E: Engine> {
    /// Gradients for sweeps that have begun, and their places there.
    pub(super) supplies: Vec<(Arc<Seeds<E>>, usize, EdgeGradient<E>)>,
    /// Gradients whose graphs overlap no other.
    pub(super) alone: Gradients<E>,
    /// Edges that share a sweep, in the order of time.
    pub(super) sweeps: Vec<(Vec<EdgeSerial>, Arc<Seeds<E>>)>,
    /// Groups that need discovery, unless all their gradients come first.
    pub(super) questions: Vec<(Span, EventListener)>,
    /// Gradients for edges that already had one.
    pub(super) repeated: Vec<EdgeGradient<E>>,
}

impl<E: Engine> Default for Progress<E> {
    fn default() -> Self {
        Self { groups: BTreeMap::new(), awaited: Awaited::default() }
    }
}

impl<E: Engine> Default for Actions<E> {
    fn default() -> Self {
        let (supplies, alone, sweeps, questions, repeated) = Default::default();
        Self { supplies, alone, sweeps, questions, repeated }
    }
}

impl<E: Engine> Progress<E> {
    /// Has the edges of `span`, which are in no group yet, wait for each other.
    pub(super) fn gather(&mut self, span: Span) {
        let (first, last) = span.into_inner();
        let stage = Stage::Gathering { next: first, complete: None };
        self.groups.insert(first, Group { last, arrived: BTreeMap::new(), stage });
    }

    pub(super) fn accept(
        &mut self,
        gradients: &mut Gradients<E>,
        overlaps: &Overlaps,
    ) -> Actions<E> {
        let (mut actions, mut changed) = (Actions::default(), Vec::new());
        for (serial, gradient) in gradients.drain(..) {
            if let Some((seeds, place)) = self.awaited.remove(&serial) {
                actions.supplies.push((seeds, place, gradient));
            } else if let Some((first, group)) = self.group_of(serial, overlaps) {
                actions.repeated.extend(group.arrived.insert(serial, gradient));
                changed.push(first);
            } else {
                actions.alone.push((serial, gradient));
            }
        }
        changed.sort_unstable();
        changed.dedup();
        changed.into_iter().for_each(|first| self.advance(first, overlaps, &mut actions));
        actions
    }

    /// Takes the plan of the group that begins at `first`. Each edge in it is sure to get a gradient.
    pub(super) fn settle(&mut self, first: EdgeSerial, live: Plan) -> Actions<E> {
        let mut actions = Actions::default();
        if let Some(group) = self.groups.get_mut(&first) {
            start_live(&live, &mut group.arrived, &mut self.awaited, &mut actions);
            group.stage = Stage::Settled(live);
        }
        actions
    }

    fn group_of(
        &mut self,
        serial: EdgeSerial,
        overlaps: &Overlaps,
    ) -> Option<(EdgeSerial, &mut Group<E>)> {
        if !serial.is_loss() && !overlaps.held().contains(&serial) {
            return None;
        }
        let before = self.groups.range(..=serial).next_back();
        let first = match before.map(|(first, group)| (*first, group.last)) {
            Some((first, last)) if serial <= last => first,
            before => {
                // Later edges may have joined spans since this pass made groups of them.
                let (mut first, mut last) = overlaps.span(serial).into_inner();
                first = before.map_or(first, |(_, end)| first.max(end.next()));
                if let Some((after, _)) = self.groups.range(serial..).next() {
                    last = last.min(after.previous());
                }
                if first == last {
                    return None;
                }
                self.gather(first..=last);
                first
            }
        };
        Some((first, self.groups.get_mut(&first)?))
    }

    fn advance(&mut self, first: EdgeSerial, overlaps: &Overlaps, actions: &mut Actions<E>) {
        let Some(Group { last, arrived, stage }) = self.groups.get_mut(&first) else { return };
        let (next, complete) = match stage {
            Stage::Settled(live) => return start_live(live, arrived, &mut self.awaited, actions),
            Stage::Gathering { next, complete } => (next, complete),
        };
        // The losses are not among these, but all come at once.
        let mut members = overlaps.held().range(*next..=*last);
        if let Some(missing) = members.find(|member| !arrived.contains_key(member)) {
            *next = *missing;
            if complete.is_none() {
                actions.questions.push((first..=*last, complete.insert(Signal::new()).listen()));
            }
            return;
        }
        if let Some(complete) = complete {
            complete.notify(1);
        }
        let all = std::mem::take(arrived);
        self.groups.remove(&first);
        if all.len() == 1 {
            actions.alone.extend(all);
        } else {
            let (serials, seeds) = all.into_iter().map(|(serial, it)| (serial, Some(it))).unzip();
            actions.sweeps.push((serials, Arc::new(Seeds::new(seeds))));
        }
    }
}

/// Begins the sweeps that `arrived` belong to.
fn start_live<E: Engine>(
    live: &Plan,
    arrived: &mut BTreeMap<EdgeSerial, EdgeGradient<E>>,
    awaited: &mut Awaited<E>,
    actions: &mut Actions<E>,
) {
    while let Some((&latest, _)) = arrived.last_key_value() {
        let Some(serials) = live.group(latest) else {
            actions.alone.extend(arrived.pop_last());
            continue;
        };
        let seeds: Vec<_> = serials.iter().map(|serial| arrived.remove(serial)).collect();
        let missing: Vec<_> = (0..seeds.len()).filter(|&place| seeds[place].is_none()).collect();
        let seeds = Arc::new(Seeds::new(seeds));
        awaited.extend(missing.into_iter().map(|place| (serials[place], (seeds.clone(), place))));
        actions.sweeps.push((serials, seeds));
    }
}
