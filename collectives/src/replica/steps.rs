//! A replica's steps, from its entry to the end of training.
//!
//! A replica applies a step when the vote ends, or when it hears in a later view that another has. All had
//! then voted, so all hold the result. One that holds a result which no member of its new view has applied
//! can discard it: whoever else may have applied it is out of the group for ever.

use std::fmt;
use std::mem;
use std::sync::Arc;

use futures_util::future::{AbortHandle, FutureExt, abortable};
use gradwire_core::{Error, ErrorKind, Failure, Result, Worker, WorkerInfo};
use parking_lot::Mutex;

use super::commit::{self, Motion, Prepared, Work};
use super::layout::{Layout, Part};
use super::options::Options;
use super::plan::{self, Action, Plan, Standing, Status};
use super::recovery;
use super::session::{Session, Stop};
use super::shard::Shard;
use super::sums::Sums;
use super::totals::{State, Totals};

/// It keeps a status small, and the sums in a tally exact.
const MOST_SHARDS: usize = 1 << 16;

/// One of the copies of a [`State`] that a group trains together.
///
/// In an [elastic](gradwire_core::Group::elastic) group the others go on when it dies. If it cannot go on
/// itself, it [leaves](Worker::abandon) the group, so that they do not wait for it.
pub struct Replica<S> {
    worker: Worker,
    options: Options,
    state: S,
    layout: Arc<Layout>,
    standing: Standing,
    steps: u64,
    sums: Arc<Mutex<Sums>>,
    work: Work,
    /// From its vote until it knows the outcome.
    prepared: Option<Prepared>,
    /// The outcome of the latest step, until it has been reported.
    outcome: Option<Result<f64>>,
    /// While it has not seen the view end.
    session: Option<Arc<Session>>,
    last_view: Option<u64>,
    members: Vec<WorkerInfo>,
    /// For each member, the shards of this step that it held when the view began.
    held: Vec<Vec<usize>>,
    /// Why it takes no more steps.
    end: Option<Error>,
    answering: Option<AbortOnDrop>,
}

struct AbortOnDrop(AbortHandle);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

impl<S: State> Replica<S> {
    /// Meets the other replicas. `parts` are what each step sums.
    ///
    /// The founders of a group all take the state of one of them. A later worker takes that of a live replica,
    /// so look at [`steps`](Self::steps) for where to go on. It fails if there is none, or if training has
    /// ended. The others wait from when `worker` joins the group, so do slow things before that.
    pub async fn join(worker: &Worker, state: S, parts: &[Part], options: Options) -> Result<Self> {
        if !(options.is_replica)(worker.info()) {
            return Err(invalid(format!("{} is not among the replicas", worker.info())));
        }
        let layout = Arc::new(Layout::new(parts)?);
        let mut replica = Self {
            worker: worker.clone(),
            state,
            standing: if worker.is_founder() { Standing::Founder } else { Standing::Newcomer },
            steps: options.steps,
            sums: Arc::new(Mutex::new(Sums::new(worker, &layout))),
            options,
            layout,
            work: Work::default(),
            prepared: None,
            outcome: None,
            session: None,
            last_view: None,
            members: Vec::new(),
            held: Vec::new(),
            end: None,
            answering: None,
        };
        loop {
            match replica.session().await {
                Ok(_) => return Ok(replica),
                Err(Stop::ViewEnded) => {}
                Err(Stop::Failed(cause)) => return Err(replica.leave(cause).await),
            }
        }
    }

    /// Makes one step over a batch of so many `shards`, and gives their mean loss, by weight.
    ///
    /// `compute` [adds](Shard::add) the gradients of a shard's loss, and gives that loss. Any replica may be
    /// asked for any shard, so it must depend only on [`steps`](Self::steps) and the shard's index.
    ///
    /// If it fails anywhere, or a loss is not finite, the step fails on every replica. It changes no
    /// weight but is counted, and the next may follow. After any other error this replica is out.
    /// So it is if the future is dropped, and the others then wait until its worker stops.
    pub async fn step<F>(
        &mut self,
        shards: usize,
        mut compute: impl FnMut(Shard) -> F,
    ) -> Result<f64>
    where
        F: Future<Output = Result<f64, Failure>>,
    {
        if !(1..=MOST_SHARDS).contains(&shards) {
            return Err(invalid(format!("a step has 1 to {MOST_SHARDS} shards, not {shards}")));
        }
        self.begin("an earlier step of this replica was cut short")?;
        loop {
            if let Err(Stop::Failed(cause)) = self.try_step(shards, &mut compute).await {
                return Err(self.leave(cause).await);
            }
            if let Some(outcome) = self.outcome.take() {
                self.end = None;
                return outcome;
            }
        }
    }

    async fn try_step<F: Future<Output = Result<f64, Failure>>>(
        &mut self,
        shards: usize,
        compute: &mut impl FnMut(Shard) -> F,
    ) -> Result<(), Stop> {
        let session = self.session().await?;
        if self.outcome.is_some() {
            return Ok(());
        }
        let own = plan::deal(shards, &self.held, session.all.position());
        for (place, &index) in own.iter().enumerate() {
            session.check()?;
            if self.work.failure.is_none() {
                let ticket = self.sums.lock().open_shard(place + 1 == own.len());
                let loss = compute(Shard { sums: self.sums.clone(), ticket, index }).await;
                self.record(index, loss);
            }
        }
        session.check()?;
        self.agree(&session, Motion::Step { shards }).await?;
        Ok(self.apply().await?)
    }

    fn record(&mut self, shard: usize, loss: Result<f64, Failure>) {
        let weight = self.sums.lock().close_shard();
        self.work.shards.push(shard);
        let cause = match loss {
            Ok(_) if weight == 0.0 => return,
            Ok(loss) if loss.is_finite() => {
                self.work.loss += loss * weight;
                self.work.weight += weight;
                return;
            }
            Ok(loss) => Error::new(ErrorKind::Failed, format!("its loss is {loss}")),
            Err(failure) => failure.into_error(),
        };
        let (step, own) = (self.steps, self.worker.info());
        self.work.failure = Some(cause.context(format_args!(
            "step {step} changed no weight, because shard {shard} failed on {own}"
        )));
    }

    /// Gives whether the replicas' digests are equal.
    async fn agree(&mut self, session: &Session, motion: Motion) -> Result<bool, Stop> {
        let prepare = commit::prepare(session, (&self.layout, &self.sums), &self.work, motion);
        self.prepared = Some(session.run(prepare).await?);
        session.run(commit::vote(session, self.steps, motion)).await
    }

    async fn apply(&mut self) -> Result<()> {
        let Some(Prepared { buckets, is_used, weight, outcome }) = self.prepared.take() else {
            return Ok(());
        };
        if outcome.is_ok() {
            let totals =
                Totals { layout: &self.layout, buckets: &buckets, is_used: &is_used, weight };
            let applied = self.state.apply(totals).await.map_err(Failure::into_error);
            applied.map_err(|cause| cause.context(format_args!("applying step {}", self.steps)))?;
        }
        self.sums.lock().clear(buckets);
        self.held.iter_mut().for_each(Vec::clear);
        (self.work, self.outcome) = (Work::default(), Some(outcome));
        self.steps = self.steps.saturating_add(1);
        Ok(())
    }

    /// Waits until all replicas have made their last step, so that none leaves while another needs it.
    ///
    /// It fails if their weights differ. From then on, and for as long as this value lives, newcomers are told
    /// that training has ended. If the future is dropped, the others wait until the worker stops.
    pub async fn finish(&mut self) -> Result<()> {
        self.begin("this replica has finished")?;
        let digest = match self.state.digest().await {
            Ok(digest) => digest,
            Err(cause) => return Err(self.leave(cause.into()).await),
        };
        let (session, are_equal) = loop {
            let attempt = async {
                let session = self.session().await?;
                let is_over = self.standing == Standing::Finished;
                let are_equal = is_over || self.agree(&session, Motion::Finish { digest }).await?;
                Ok((session, are_equal))
            };
            match attempt.await {
                Ok(done) => break done,
                Err(Stop::ViewEnded) => {}
                // The others may just have finished and gone, and no step is left to disagree on.
                Err(Stop::Failed(cause)) if cause.kind() == ErrorKind::NoQuorum => return Ok(()),
                Err(Stop::Failed(cause)) => return Err(self.leave(cause).await),
            }
        };
        (self.standing, self.session) = (Standing::Finished, None);
        let (worker, options) = (self.worker.non_owning(), self.options.clone());
        let (answer, handle) =
            abortable(recovery::answer(worker, options, session.view.clone(), self.status()));
        // It is no task of the worker's, since `sync` and shutdown would wait for that.
        self.worker.runtime().spawn(Box::pin(answer.map(drop)));
        self.answering = Some(AbortOnDrop(handle));
        are_equal.then_some(()).ok_or_else(|| {
            invalid("the replicas' weights differ: something other than a step has changed them")
        })
    }

    /// The present view's, in which all replicas have caught up with the furthest.
    async fn session(&mut self) -> Result<Arc<Session>, Stop> {
        if let Some(session) = self.session.take().filter(|it| it.check().is_ok()) {
            return Ok(self.session.insert(session).clone());
        }
        self.sums.lock().cancel_reductions();
        let session = Arc::new(Session::open(&self.worker, &self.options, self.last_view).await?);
        self.last_view = Some(session.view.number());
        let statuses = session.run(session.gather(&self.status())).await?;
        match plan::plan(&statuses) {
            Plan::GoOn { steps, actions } => {
                self.catch_up(&session, steps, &actions).await?;
                let held = statuses.into_iter().zip(actions).map(|(status, action)| {
                    if action == Action::Keep { status.shards } else { Vec::new() }
                });
                self.held = held.collect();
            }
            Plan::Finished if self.prepared.is_some() => self.standing = Standing::Finished,
            Plan::Finished => {
                let message = "training has ended: the other replicas have finished";
                return Err(Error::new(ErrorKind::Stale, message).into());
            }
            Plan::NoSource => {
                let message = "no replica that has the weights is left, and a newcomer's own cannot \
                    stand for them: training has ended, or must start again from a checkpoint";
                return Err(Error::new(ErrorKind::Stale, message).into());
            }
        }
        let (view, replicas) = (session.view.number(), session.all.size());
        tracing::info!(view, replicas, step = self.steps, "the replicas go on");
        self.sums.lock().enter(&session);
        self.members = session.members().to_vec();
        Ok(self.session.insert(session).clone())
    }

    async fn catch_up(
        &mut self,
        session: &Session,
        steps: u64,
        actions: &[Action],
    ) -> Result<(), Stop> {
        let own = actions[session.all.position()];
        if own == Action::Leave {
            return Err(invalid(
                "this replica's model differs from the others': in its number of weights, their \
                 sizes or their types, or in which are frozen",
            )
            .into());
        }
        if let Some(at) = actions.iter().position(|action| *action == Action::Leave) {
            let cause = invalid(format!("{} has another model", session.members()[at]));
            return Err(session.next_view_or(cause).await);
        }
        match own {
            Action::Apply => self.apply().await?,
            // It cannot happen, since a vote needs every member. `compute` would be of another step.
            Action::Copy { .. } if self.standing == Standing::Member => {
                let own = self.steps;
                return Err(
                    invalid(format!("this replica is at step {own}, others at {steps}")).into()
                );
            }
            Action::Copy { donor } => {
                recovery::copy(session, (actions, donor), &mut self.state).await?;
                self.steps = steps;
            }
            Action::Keep | Action::Leave => {}
        }
        (self.standing, self.prepared) = (Standing::Member, None);
        recovery::donate(session, actions, &mut self.state).await
    }

    fn status(&self) -> Status {
        Status {
            standing: self.standing,
            fingerprint: self.layout.fingerprint,
            steps: self.steps,
            is_prepared: self.prepared.is_some(),
            shards: self.work.shards.clone(),
        }
    }

    /// Fails if it takes no more steps. Until it is told otherwise it then takes none, because of `why`.
    fn begin(&mut self, why: &str) -> Result<()> {
        self.end.clone().map_or(Ok(()), Err)?;
        self.end = Some(invalid(why));
        Ok(())
    }

    async fn leave(&mut self, cause: Error) -> Error {
        // A shard that has stopped the worker knows best why.
        let failure = mem::take(&mut self.work).failure;
        let cause = failure.filter(|_| cause.kind() == ErrorKind::NotRunning).unwrap_or(cause);
        self.end = Some(cause.clone());
        self.sums.lock().cancel_reductions();
        // A shutdown that is under way may still have to tell the others of their next view.
        let end = self.worker.view().now_or_never().and_then(Result::err);
        if end.is_none_or(|end| end.kind() != ErrorKind::NotRunning) {
            self.worker.abandon(&cause).await;
        }
        cause
    }
}

impl<S> Replica<S> {
    /// How many steps the replicas have made, failed ones included. It is the number of the next.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// The replicas by rank, as this one last knew them. Have the first do what only one should.
    pub fn members(&self) -> &[WorkerInfo] {
        &self.members
    }

    /// Its copy of the state.
    pub fn state(&self) -> &S {
        &self.state
    }

    /// The same. Change it only as every other replica does, between the same two steps.
    pub fn state_mut(&mut self) -> &mut S {
        &mut self.state
    }
}

impl<S> fmt::Debug for Replica<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Replica").field("steps", &self.steps).field("members", &self.members))
            .finish_non_exhaustive()
    }
}
