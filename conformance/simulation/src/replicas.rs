//! One run of replicas in an elastic group: no step is half applied, no two sides both go on, and
//! whoever finishes has the weights of a run alone.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use gradwire_collectives::replica::{Options, Replica, Shard, State, Totals};
use gradwire_conformance::tiny::Exact;
use gradwire_core::{BoxFuture, Builder, ErrorKind, Failure, Result, Worker, WorkerInfo};
use parking_lot::Mutex;

use crate::cluster::{self, Cluster, Program};
use crate::scenario::SILENCE_LIMIT;
use crate::summary::Summary;
use crate::upheaval::{self, Outlook};
use crate::witness::Witness;

/// What a shard fails with, if it is the run's bad one.
const BAD_SHARD: &str = "the shard is bad";

/// Runs the training and the upheaval that `seed` picks, and says which promise was broken, if any.
pub fn simulate_replicas(seed: u64) -> Result<Summary, String> {
    cluster::direct(seed, |witness| {
        let mut rng = witness.executor.rng();
        let (steps, shards) = (rng.u64(1..=10), rng.usize(1..=7));
        let bad = (rng.u8(..4) == 0).then(|| (rng.u64(..steps), rng.usize(..shards)));
        let training = Arc::new(Training {
            witness: witness.clone(),
            steps,
            shards,
            bad,
            seen: Mutex::default(),
        });
        let cluster = Cluster::new(&witness, true, training.clone(), &mut rng);
        (cluster.clone(), async move {
            cluster.found().await;
            let outlook = upheaval::inflict(&cluster, rng).await;
            training.conclude(&cluster, &outlook).await;
            cluster.wind_down().await;
        })
    })
}

struct Training {
    witness: Arc<Witness>,
    steps: u64,
    shards: usize,
    /// A step, and its shard that fails wherever it is computed.
    bad: Option<(u64, usize)>,
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    /// The founders' own weights.
    firsts: Vec<Exact>,
    /// The state after each number of steps, as a run alone has it, and each step's loss.
    alone: Vec<(Exact, Option<f64>)>,
    /// For each step, the replicas with which each one has made it.
    sides: BTreeMap<u64, BTreeMap<WorkerInfo, Vec<WorkerInfo>>>,
    /// Who has begun each step's shards.
    computed: BTreeSet<(u64, usize, WorkerInfo)>,
    ends: BTreeMap<WorkerInfo, Result<()>>,
}

/// Everything that it does takes time, in which faults can strike.
struct Slow(Exact, Worker, fastrand::Rng);

async fn work(worker: &Worker, rng: &mut fastrand::Rng) {
    worker.sleep(SILENCE_LIMIT.mul_f64(0.1 * rng.f64().powi(4))).await;
}

impl State for Slow {
    async fn apply(&mut self, totals: Totals<'_>) -> Result<(), Failure> {
        work(&self.1, &mut self.2).await;
        self.0.apply(totals).await
    }

    async fn save(&mut self) -> Result<Vec<u8>, Failure> {
        work(&self.1, &mut self.2).await;
        self.0.save().await
    }

    async fn load(&mut self, saved: Vec<u8>) -> Result<(), Failure> {
        work(&self.1, &mut self.2).await;
        self.0.load(saved).await
    }

    async fn digest(&mut self) -> Result<u64, Failure> {
        self.0.digest().await
    }
}

impl Program for Training {
    fn configure(&self, builder: Builder) -> Builder {
        gradwire_collectives::install(builder)
    }

    fn run(self: Arc<Self>, worker: Worker) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            let outcome = self.train(&worker).await;
            let end = outcome.as_ref().map(drop).map_err(Clone::clone);
            self.seen.lock().ends.insert(worker.info().clone(), end);
            // Some leave at once, and some stay with their replicas until the run ends.
            if self.witness.executor.rng().bool() {
                return drop(worker.shutdown().await);
            }
            std::future::pending().await
        })
    }
}

impl Training {
    async fn train(&self, worker: &Worker) -> Result<Replica<Slow>> {
        let (me, mut rng) = (worker.info(), self.witness.executor.rng());
        work(worker, &mut rng).await;
        let state = Slow(Exact::new(rng.u64(..)), worker.clone(), rng.fork());
        self.seen.lock().firsts.extend(worker.is_founder().then(|| state.0.clone()));
        let options = Options::new().timeout(None);
        let mut replica = Replica::join(worker, state, &Exact::parts(), options).await?;
        self.check_state(me, &replica);
        self.witness.record.lock().summary.copies += u64::from(replica.steps() > 0);
        while replica.steps() < self.steps {
            let (step, model) = (replica.steps(), &replica.state().0.clone());
            let made = replica.step(self.shards, |shard| self.compute(worker, model, step, shard));
            let loss = match made.await {
                Err(error) if !error.message().contains(BAD_SHARD) => return Err(error),
                outcome => outcome.ok(),
            };
            if replica.steps() == step {
                // It has lost its group, and has given the shard's error as the first that it had.
                return Err(worker.view().await.expect_err("it has left"));
            }
            self.check_state(me, &replica);
            self.check_step(me, step, loss, replica.members());
            work(worker, &mut rng).await;
        }
        replica.finish().await?;
        self.check_state(me, &replica);
        Ok(replica)
    }

    async fn compute(
        &self,
        worker: &Worker,
        model: &Exact,
        step: u64,
        shard: Shard,
    ) -> Result<f64, Failure> {
        let (me, index, mut rng) = (worker.info(), shard.index(), self.witness.executor.rng());
        let is_new = self.seen.lock().computed.insert((step, index, me.clone()));
        self.witness.require(is_new, || format!("{me} repeats shard {index} of step {step}"));
        let (weight, loss, terms) = model.shard(step, index);
        shard.set_weight(weight)?;
        for term in terms {
            work(worker, &mut rng).await;
            term.add_to(&shard)?;
        }
        if self.bad == Some((step, index)) { Err(BAD_SHARD.into()) } else { Ok(loss) }
    }

    fn check_state(&self, me: &WorkerInfo, replica: &Replica<Slow>) {
        let (steps, own, mut seen) = (replica.steps(), &replica.state().0, self.seen.lock());
        // A founder may take its own for the first weights and then be lost before any other has them.
        if steps == 0 {
            let is_a_founders = seen.firsts.contains(own);
            return self
                .witness
                .require(is_a_founders, || format!("{me} has a newcomer's weights"));
        }
        if seen.alone.is_empty() {
            let runs = seen.firsts.iter().map(|first| self.run_alone(first.clone()));
            seen.alone = { runs }.find(|run| run[steps as usize].0 == *own).unwrap_or_default();
        }
        let is_right = seen.alone.get(steps as usize).is_some_and(|(alone, _)| alone == own);
        self.witness.require(is_right, || {
            format!("a step is half applied: after {steps}, {me} differs from a run alone")
        });
    }

    fn run_alone(&self, mut model: Exact) -> Vec<(Exact, Option<f64>)> {
        let mut run = vec![(model.clone(), None)];
        for step in 0..self.steps {
            let is_good = self.bad.is_none_or(|(bad, _)| bad != step);
            let loss = is_good.then(|| model.step_alone(step, self.shards));
            run.push((model.clone(), loss));
        }
        run
    }

    fn check_step(&self, me: &WorkerInfo, step: u64, loss: Option<f64>, members: &[WorkerInfo]) {
        let seen = &mut *self.seen.lock();
        let is_right = seen.alone.get(step as usize + 1).is_some_and(|(_, alone)| *alone == loss);
        self.witness.require(is_right, || format!("{me} has the loss {loss:?} in step {step}"));
        seen.sides.entry(step).or_default().insert(me.clone(), members.to_vec());
        // One that is dropped may still apply the step that it has voted for, but never a later one.
        for (middle, sides) in &seen.sides {
            let [before, after] = [seen.sides.range(..middle), seen.sides.range(middle + 1..)]
                .map(|steps| BTreeSet::from_iter(steps.flat_map(|(_, sides)| sides.keys())));
            for replica in before.intersection(&after) {
                self.witness.require(sides.values().all(|side| side.contains(replica)), || {
                    format!(
                        "two sides go on: {replica} does, though step {middle} was made without it"
                    )
                });
            }
        }
        self.witness.record.lock().summary.steps += 1;
    }

    /// Waits until every replica has ended, which must happen, and checks how.
    async fn conclude(&self, cluster: &Cluster, outlook: &Outlook) {
        let witness = &self.witness;
        let deadline = witness.executor.elapsed() + 120 * SILENCE_LIMIT;
        let is_busy = |worker: &Worker| !self.seen.lock().ends.contains_key(worker.info());
        while let Some((_, busy)) = cluster.running().into_iter().find(|(_, it)| is_busy(it)) {
            if witness.executor.elapsed() > deadline {
                return witness.require(false, || format!("{} waits for ever", busy.info()));
            }
            witness.executor.sleep(Duration::from_millis(100)).await;
        }
        let seen = self.seen.lock();
        let has_finished = seen.ends.values().any(Result::is_ok);
        witness.require(has_finished || !outlook.is_one_loss(), || "none has finished".to_owned());
        for (host, worker) in cluster.running() {
            let (me, is_founder) = (worker.info(), host < cluster.size as usize);
            let Err(error) = &seen.ends[me] else {
                witness.record.lock().summary.finishers += 1;
                continue;
            };
            let is_due = match error.kind() {
                ErrorKind::NoQuorum => outlook.may_stop(host),
                ErrorKind::Stale => !is_founder,
                _ => false,
            };
            witness.require(is_due, || format!("{me} has stopped: {error:?}"));
        }
    }
}
