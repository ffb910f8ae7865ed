//! Elastic groups, and a replica of the exact model that notes what it is asked to do.

use futures_util::future::try_join_all;
use gradwire_collectives::replica::{Options, Replica, Shard, State, Totals};
use gradwire_core::{Builder, Failure, Result, Worker, WorkerInfo};

use crate::harness::{Outcome, Rig, Seat};
use crate::tiny::Exact;

pub(super) const SHARDS: usize = 7;

/// The seats of `N` founders, and workers in them.
pub(super) async fn found<const N: usize>(rig: &Rig) -> Outcome<([Seat; N], [Worker; N])> {
    let seats = rig.seats();
    let workers = try_join_all(seats.iter().map(|seat| enter(rig, seat, |it| it))).await?;
    Ok((seats, workers.try_into().expect("there is one for each seat")))
}

pub(super) async fn enter(
    rig: &Rig,
    seat: &Seat,
    configure: impl FnOnce(Builder) -> Builder,
) -> Result<Worker> {
    let group = seat.group().into_elastic();
    rig.start(configure(gradwire_collectives::install(rig.builder(&seat.name()))), group).await
}

/// Waits until `worker` has a view whose members are as `wanted`.
pub(super) async fn view_of(worker: &Worker, wanted: impl Fn(&[WorkerInfo]) -> bool) -> Result<()> {
    loop {
        let view = worker.view().await?;
        if wanted(view.members()) {
            return Ok(());
        }
        view.ended().await;
    }
}

/// The model after so many `steps` with no replica's help, and their losses.
pub(super) fn alone(seed: u64, steps: u64) -> (Exact, Vec<f64>) {
    let mut model = Exact::new(seed);
    let losses = (0..steps).map(|step| model.step_alone(step, SHARDS)).collect();
    (model, losses)
}

pub(super) struct Watched {
    pub(super) model: Exact,
    pub(super) saves: usize,
    /// Is stopped by the next update.
    pub(super) doomed: Option<Worker>,
    /// Whether it goes wrong in loading.
    pub(super) is_careless: bool,
}

impl Watched {
    pub(super) fn new(seed: u64) -> Self {
        Self { model: Exact::new(seed), saves: 0, doomed: None, is_careless: false }
    }
}

impl State for Watched {
    async fn apply(&mut self, totals: Totals<'_>) -> Result<(), Failure> {
        self.doomed.take().inspect(Worker::stop);
        self.model.apply(totals).await
    }

    async fn save(&mut self) -> Result<Vec<u8>, Failure> {
        self.saves += 1;
        self.model.save().await
    }

    async fn load(&mut self, saved: Vec<u8>) -> Result<(), Failure> {
        if self.is_careless { Ok(()) } else { self.model.load(saved).await }
    }

    async fn digest(&mut self) -> Result<u64, Failure> {
        self.model.digest().await
    }
}

pub(super) struct Trainee {
    pub(super) replica: Replica<Watched>,
    pub(super) losses: Vec<f64>,
    /// The step and the index of each shard that it has begun.
    pub(super) shards: Vec<(u64, usize)>,
}

impl Trainee {
    /// Its first weights depend on its rank.
    pub(super) async fn join(worker: &Worker) -> Result<Self> {
        Self::join_with(worker, Watched::new(worker.info().rank().into()), Options::new()).await
    }

    pub(super) async fn join_with(
        worker: &Worker,
        state: Watched,
        options: Options,
    ) -> Result<Self> {
        let replica = Replica::join(worker, state, &Exact::parts(), options).await?;
        Ok(Self { replica, losses: Vec::new(), shards: Vec::new() })
    }

    /// One on each of `workers`, after so many `steps`.
    pub(super) async fn after<const N: usize>(
        workers: &[Worker; N],
        steps: u64,
    ) -> Result<[Self; N]> {
        let all = try_join_all(workers.iter().map(async |worker| {
            let mut trainee = Self::join(worker).await?;
            trainee.train(steps).await.map(|()| trainee)
        }));
        Ok(all.await?.try_into().ok().expect("there is one for each worker"))
    }

    pub(super) fn model(&self) -> &Exact {
        &self.replica.state().model
    }

    pub(super) fn ranks(&self) -> Vec<u32> {
        self.replica.members().iter().map(|member| member.rank()).collect()
    }

    /// One step. Once a shard has been computed, `after` may do more, or give another loss.
    pub(super) async fn step_with(
        &mut self,
        after: impl AsyncFn(&Shard, f64) -> Result<f64, Failure>,
    ) -> Result<f64> {
        let (step, model, after) = (self.replica.steps(), &self.model().clone(), &after);
        let loss = self.replica.step(SHARDS, |shard| {
            self.shards.push((step, shard.index()));
            async move { after(&shard, model.compute(step, &shard)?).await }
        });
        loss.await.inspect(|loss| self.losses.push(*loss))
    }

    pub(super) async fn train(&mut self, until: u64) -> Result<()> {
        while self.replica.steps() < until {
            self.step_with(async |_, loss| Ok(loss)).await?;
        }
        Ok(())
    }

    pub(super) async fn finish_after(&mut self, steps: u64) -> Result<()> {
        self.train(steps).await?;
        self.replica.finish().await
    }
}
