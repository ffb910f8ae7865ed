//! Turns gradients that arrive into sweeps, and sweeps into gradients that leave.

use std::collections::BTreeMap;
use std::future::ready;
use std::pin::pin;

use event_listener::{Event as Signal, EventListener};
use futures_util::future::{Either, FutureExt, select};
use futures_util::stream::{FuturesUnordered, StreamExt};
use gradwire_core::{BoxFuture, Error, ErrorKind, Result, WorkerInfo};

use super::protocol::{Functions, Gradients, LIVE};
use super::state::{Awaited, Group, Pass};
use super::sweep::{Output, Overlap, Running, Step, SweepState};
use crate::context::plan::Plan;
use crate::engine::{Engine, Held, Wired};
use crate::ids::{Edge, EdgeSerial};
use crate::parameter::Moment;

/// Edges in the order of time, each with its gradient if that has come.
type Members<E> = Vec<(EdgeSerial, Option<<E as Engine>::Tensor>)>;

/// Work that one gradient message has caused, and must outlast.
type Job<'a, E> = BoxFuture<'a, Result<Event<E>>>;

enum Event<E: Engine> {
    /// Gradients for this worker's edges.
    Arrived(Gradients<E>),
    /// Gradients for other workers' edges, and the sweep that gave them unless it has ended.
    Swept(Output<E>, Option<Running<E>>),
    /// Which edges the losses reach in the group that begins with that serial.
    Discovered(EdgeSerial, Vec<EdgeSerial>),
}

impl<E: Engine> Pass<E> {
    /// Does all the work that `gradients` cause, on whichever worker.
    ///
    /// If the last of it is a message to `caller`, that is returned to go with the reply.
    pub(super) async fn drive(
        &self,
        gradients: Gradients<E>,
        caller: Option<&WorkerInfo>,
    ) -> Result<Gradients<E>> {
        let (mut fresh, mut jobs) = (Vec::new(), FuturesUnordered::new());
        let mut event = Event::Arrived(gradients);
        loop {
            match event {
                Event::Arrived(gradients) => self.accept(gradients, &mut fresh)?,
                Event::Discovered(group, live) => self.settle(group, &live, &mut fresh)?,
                Event::Swept(output, running) => {
                    fresh.extend(running.map(advance));
                    let mut messages = into_messages(output);
                    // With other work left the caller may be needed for it, and cannot be kept waiting.
                    if jobs.is_empty()
                        && fresh.is_empty()
                        && matches!(&messages[..], [(to, _)] if Some(to) == caller)
                    {
                        return Ok(messages.remove(0).1);
                    }
                    fresh.extend(messages.into_iter().map(|(to, batch)| self.send(&to, batch)));
                }
            }
            let next = match fresh.len() {
                1 if jobs.is_empty() => Some(fresh.remove(0).await),
                _ => {
                    jobs.extend(fresh.drain(..));
                    jobs.next().await
                }
            };
            match next {
                Some(next) => event = next?,
                None => return Ok(Vec::new()),
            }
        }
    }

    fn send(&self, to: &WorkerInfo, gradients: Gradients<E>) -> Job<'_, E> {
        if to == self.context.worker.info() {
            return ready(Ok(Event::Arrived(gradients))).boxed();
        }
        let heading = (self.context.tape.id, self.origin.clone(), self.serial, self.graph);
        let call = self.context.worker.call(to, Functions::<E>::BACKWARD, (heading, gradients));
        call.map(|reply| reply.map(Event::Arrived)).boxed()
    }

    fn accept<'a>(&'a self, gradients: Gradients<E>, jobs: &mut Vec<Job<'a, E>>) -> Result<()> {
        if gradients.is_empty() {
            return Ok(());
        }
        let over_edges = gradients.iter().filter(|(serial, _)| !serial.is_loss()).count();
        self.context.tape.with(|recorded| recorded.gradients_in += over_edges as u64)?;
        let progress = &mut *self.progress.lock();
        let plan = match &progress.plan {
            Some(plan) => plan.clone(),
            None => progress.plan.insert(self.plan()?).clone(),
        };
        let mut alone = Vec::new();
        let mut grouped = BTreeMap::<_, BTreeMap<_, _>>::new();
        for (serial, Wired(gradient)) in gradients {
            if let Some((sweep, place)) = progress.awaited.remove(&serial) {
                sweep.supply(place, gradient);
            } else if let Some(group) = plan.group(serial) {
                grouped.entry(group[0]).or_default().insert(serial, gradient);
            } else {
                alone.push((serial, Some(gradient)));
            }
        }
        for (first, new) in grouped {
            let members = plan.group(first).unwrap_or_default();
            let gathering = || Group::Gathering { arrived: BTreeMap::new(), complete: None };
            match progress.groups.entry(first).or_insert_with(gathering) {
                Group::Settled(live) => self.start_live(live, new, &mut progress.awaited, jobs)?,
                Group::Gathering { arrived, complete } => {
                    arrived.extend(new);
                    if arrived.len() == members.len() {
                        let all = std::mem::take(arrived).into_iter();
                        let all = all.map(|(serial, gradient)| (serial, Some(gradient)));
                        if let Some(complete) = complete {
                            complete.notify(1);
                        }
                        progress.groups.remove(&first);
                        jobs.push(self.start(
                            all.collect(),
                            Overlap::Possible,
                            &mut progress.awaited,
                        )?);
                    } else if complete.is_none() {
                        let complete = complete.insert(Signal::new()).listen();
                        jobs.push(self.ask(members.to_vec(), complete).boxed());
                    }
                }
            }
        }
        if !alone.is_empty() {
            alone.sort_unstable_by_key(|(serial, _)| *serial);
            jobs.push(self.start(alone, Overlap::None, &mut progress.awaited)?);
        }
        Ok(())
    }

    /// Finds out which of `members` to wait for, unless all their gradients come first.
    async fn ask(&self, members: Vec<EdgeSerial>, complete: EventListener) -> Result<Event<E>> {
        let (worker, first) = (&self.context.worker, members[0]);
        let live = async {
            if self.origin == *worker.info() {
                return self.live(self.origin.incarnation(), members).await;
            }
            let question = (self.context.tape.id, self.serial, members);
            worker.call(&self.origin, LIVE, question).await
        };
        match select(complete, pin!(live)).await {
            Either::Left(_) => Ok(Event::Arrived(Vec::new())),
            Either::Right((live, _)) => Ok(Event::Discovered(first, live?)),
        }
    }

    fn settle<'a>(
        &'a self,
        first: EdgeSerial,
        live: &[EdgeSerial],
        jobs: &mut Vec<Job<'a, E>>,
    ) -> Result<()> {
        let progress = &mut *self.progress.lock();
        let Some(Group::Gathering { arrived, .. }) = progress.groups.remove(&first) else {
            return Ok(());
        };
        if !live.is_sorted_by(|earlier, later| earlier < later) {
            return Err(Error::new(ErrorKind::Decode, "a pass's live edges are out of order"));
        }
        let live = self.partition(live.iter().copied())?;
        self.start_live(&live, arrived, &mut progress.awaited, jobs)?;
        progress.groups.insert(first, Group::Settled(live));
        Ok(())
    }

    /// Begins the sweeps that `arrived` belong to. Every edge in `live` is sure to get a gradient.
    fn start_live<'a>(
        &'a self,
        live: &Plan,
        mut arrived: BTreeMap<EdgeSerial, E::Tensor>,
        awaited: &mut Awaited<E>,
        jobs: &mut Vec<Job<'a, E>>,
    ) -> Result<()> {
        while let Some((&serial, _)) = arrived.last_key_value() {
            let alone = [serial];
            let group = live.group(serial).unwrap_or(&alone);
            let members = group.iter().map(|serial| (*serial, arrived.remove(serial))).collect();
            let overlap = if group.len() == 1 { Overlap::None } else { Overlap::Possible };
            jobs.push(self.start(members, overlap, awaited)?);
        }
        Ok(())
    }

    /// Begins one sweep.
    fn start(
        &self,
        members: Members<E>,
        overlap: Overlap,
        awaited: &mut Awaited<E>,
    ) -> Result<Job<'_, E>> {
        let (mut roots, mut oldest) = (Held::<E>::default(), Moment::MAX);
        self.each_root(members.iter().map(|(serial, _)| *serial), |_, root| {
            if let Some((root, at)) = root {
                roots.extend(root);
                oldest = oldest.min(at);
            }
        })?;
        if roots.len() < members.len() {
            let message = "an earlier backward pass has freed this part of the graph: \
                           give that pass `Graph::Keep`";
            return Err(Error::new(ErrorKind::Stale, message));
        }
        let (serials, seeds): (Vec<_>, Vec<_>) = members.into_iter().unzip();
        let missing: Vec<_> = (0..seeds.len()).filter(|&place| seeds[place].is_none()).collect();
        let sweep = SweepState::new(self.context.clone(), roots, seeds, oldest, overlap)?;
        awaited.extend(missing.into_iter().map(|place| (serials[place], (sweep.clone(), place))));
        Ok(advance(sweep.run(serials, self.graph)))
    }
}

fn advance<'a, E: Engine>(mut running: Running<E>) -> Job<'a, E> {
    Box::pin(async move {
        let Step { output, ended } = running.next().await?;
        Ok(Event::Swept(output, (!ended).then_some(running)))
    })
}

/// Gradients go back together if their tensors came together. No message is then larger than one
/// that has already passed the limits, and micro-batches go back one by one, as they came.
fn into_messages<E: Engine>(mut output: Output<E>) -> Vec<(WorkerInfo, Gradients<E>)> {
    let message = |edge: &Edge| (edge.sender.incarnation(), edge.message);
    output.sort_by_key(|(edge, _)| (edge.sender.rank(), message(edge), edge.serial));
    let (mut messages, mut last) = (Vec::<(_, Vec<_>)>::new(), None);
    for (edge, gradient) in output {
        let gradient = (edge.serial, Wired(gradient));
        match messages.last_mut().filter(|_| last == Some(message(&edge))) {
            Some((_, gradients)) => gradients.push(gradient),
            None => messages.push((edge.sender.clone(), vec![gradient])),
        }
        last = Some(message(&edge));
    }
    messages
}
