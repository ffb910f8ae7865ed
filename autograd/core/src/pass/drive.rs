//! Turns gradients that arrive into sweeps, and sweeps into gradients that leave.

use std::future::ready;
use std::pin::pin;

use event_listener::EventListener;
use futures_util::future::{Either, FutureExt, select};
use futures_util::stream::{FuturesUnordered, StreamExt};
use gradwire_core::{BoxFuture, Error, ErrorKind, Result, WorkerInfo};

use super::progress::Actions;
use super::protocol::{Functions, Gradients, LIVE};
use super::state::Pass;
use super::sweep::{Output, Running, Step, SweepState};
use crate::context::overlaps::Span;
use crate::engine::Engine;
use crate::ids::{Edge, EdgeSerial};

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
                Event::Discovered(group, live) => {
                    let plan = self.plan(live)?;
                    let actions = self.progress.lock().settle(group, plan);
                    self.perform(actions, &mut fresh)?;
                }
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

    fn accept<'a>(&'a self, mut gradients: Gradients<E>, jobs: &mut Vec<Job<'a, E>>) -> Result<()> {
        if gradients.is_empty() {
            return Ok(());
        }
        self.find_overlaps()?;
        let over_edges = gradients.iter().filter(|(serial, _)| !serial.is_loss()).count();
        let mut progress = self.progress.lock();
        let actions = self.context.tape.with(|recorded| {
            recorded.gradients_in += over_edges as u64;
            progress.accept(&mut gradients, &recorded.overlaps)
        });
        drop(progress);
        self.perform(actions?, jobs)
    }

    fn perform<'a>(&'a self, mut actions: Actions<E>, jobs: &mut Vec<Job<'a, E>>) -> Result<()> {
        if !actions.repeated.is_empty() {
            return Err(Error::new(ErrorKind::Decode, "two gradients came for one edge"));
        }
        actions.supplies.into_iter().for_each(|(seeds, place, seed)| seeds.supply(place, seed));
        let ask = |(span, complete)| self.ask(span, complete).boxed();
        jobs.extend(actions.questions.into_iter().map(ask));
        for (serials, seeds) in actions.sweeps {
            let (roots, oldest) = self.roots(&serials)?;
            let sweep = SweepState::new(self.context.clone(), roots, oldest, self.graph, seeds);
            jobs.push(advance(sweep.run(serials)));
        }
        if !actions.alone.is_empty() {
            actions.alone.sort_unstable_by_key(|(serial, _)| *serial);
            let (serials, gradients): (Vec<_>, _) = actions.alone.into_iter().unzip();
            let (roots, oldest) = self.roots(&serials)?;
            let sweep =
                SweepState::disjoint(self.context.clone(), roots, oldest, self.graph, gradients)?;
            jobs.push(advance(sweep.run(serials)));
        }
        Ok(())
    }

    /// Finds out which edges of `span` to wait for, unless all their gradients come first.
    async fn ask(&self, span: Span, complete: EventListener) -> Result<Event<E>> {
        let (worker, first, last) = (&self.context.worker, *span.start(), *span.end());
        let live = async {
            if self.origin == *worker.info() {
                return self.live(self.origin.incarnation(), span).await;
            }
            worker.call(&self.origin, LIVE, (self.context.tape.id, self.serial, first, last)).await
        };
        match select(complete, pin!(live)).await {
            Either::Left(_) => Ok(Event::Arrived(Vec::new())),
            Either::Right((live, _)) => Ok(Event::Discovered(first, live?)),
        }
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
        let gradient = (edge.serial, gradient);
        match messages.last_mut().filter(|_| last == Some(message(&edge))) {
            Some((_, gradients)) => gradients.push(gradient),
            None => messages.push((edge.sender.clone(), vec![gradient])),
        }
        last = Some(message(&edge));
    }
    messages
}
