//! One run of a changing group whose members meet without end: no two sides both go on, no round
//! gives two results, and nobody waits for ever.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join;
use gradwire_core::{BoxFuture, Error, ErrorKind, Incarnation, Result, View, Worker, WorkerInfo};
use parking_lot::Mutex;

use crate::cluster::{self, Cluster, Phase, Program};
use crate::scenario::SILENCE_LIMIT;
use crate::summary::Summary;
use crate::upheaval::{self, Outlook};
use crate::witness::Witness;

/// One worker's entry into one of its rounds.
type Arrival = (Incarnation, u64);

/// Runs the upheaval that `seed` picks, and says which promise was broken, if any.
pub fn simulate_views(seed: u64) -> Result<Summary, String> {
    cluster::direct(seed, |witness| {
        let mut rng = witness.executor.rng();
        let (is_elastic, kind) = (rng.u8(..4) > 0, rng.u8(..4));
        let (witness, seen) = (witness.clone(), Mutex::default());
        let meetings = Arc::new(Meetings { witness: witness.clone(), is_elastic, kind, seen });
        let cluster = Cluster::new(&witness, is_elastic, meetings.clone(), &mut rng);
        (cluster.clone(), async move {
            cluster.found().await;
            let outlook = upheaval::inflict(&cluster, rng).await;
            meetings.conclude(&cluster, &outlook).await;
            cluster.wind_down().await;
        })
    })
}

struct Meetings {
    witness: Arc<Witness>,
    is_elastic: bool,
    /// Chooses among barriers, `sync`s and all-gathers.
    kind: u8,
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    views: BTreeMap<u64, Vec<WorkerInfo>>,
    /// The number of each worker's first. A newcomer may be let in and dropped before it hears of that.
    first: BTreeMap<WorkerInfo, u64>,
    /// Each worker's last view, or why it has none.
    latest: BTreeMap<WorkerInfo, Result<View>>,
    gathered: BTreeMap<Arrival, Vec<Arrival>>,
    /// How each worker's rounds have ended since the faults did.
    outcomes: BTreeMap<WorkerInfo, Vec<Result<()>>>,
}

impl Program for Meetings {
    fn run(self: Arc<Self>, worker: Worker) -> BoxFuture<'static, ()> {
        Box::pin(async move { _ = join(self.follow(&worker), self.meet(&worker)).await })
    }
}

impl Meetings {
    async fn follow(&self, worker: &Worker) {
        loop {
            let view = worker.view().await;
            self.seen.lock().latest.insert(worker.info().clone(), view.clone());
            let Ok(view) = view else { break };
            self.check(worker, &view);
            view.ended().await;
        }
    }

    fn check(&self, worker: &Worker, view: &View) {
        let (number, members, me) = (view.number(), view.members(), worker.info());
        let ranks = BTreeSet::from_iter(members.iter().map(WorkerInfo::rank));
        self.witness.require(members.contains(me) && ranks.len() == members.len(), || {
            format!("{me} has {view:?}")
        });
        let mut seen = self.seen.lock();
        seen.first.entry(me.clone()).or_insert(number);
        let agreed = seen.views.entry(number).or_insert_with(|| members.to_vec());
        if self.is_elastic {
            self.witness.require(agreed == members, || {
                format!("two sides go on: view {number} is {agreed:?}, and also {members:?}")
            });
            for (member, first) in &seen.first {
                let presence = seen.views.range(first..).map(|(_, all)| all.contains(member));
                let after_its_end = presence.skip_while(|is_in| *is_in);
                self.witness.require(!{ after_its_end }.any(|is_in| is_in), || {
                    format!("two sides go on: {member} is in a view after one that dropped it")
                });
            }
        }
    }

    async fn meet(&self, worker: &Worker) {
        let (me, mut rng) = (worker.info(), self.witness.executor.rng());
        for round in 0.. {
            worker.sleep(SILENCE_LIMIT.mul_f64(0.6 * rng.f64().powi(2))).await;
            let arrival = (me.incarnation(), round);
            let outcome = match self.kind {
                0 => worker.barrier(None).await,
                1 => worker.sync(None).await,
                _ => worker.all_gather(arrival, None).await.map(|all| self.compare(arrival, all)),
            };
            self.witness.record.lock().summary.rounds += u64::from(outcome.is_ok());
            self.seen.lock().outcomes.entry(me.clone()).or_default().push(outcome);
        }
    }

    fn compare(&self, own: Arrival, all: BTreeMap<String, Arrival>) {
        let (all, mut seen) = (Vec::from_iter(all.into_values()), self.seen.lock());
        self.witness.require(all.contains(&own), || format!("{own:?} is not in {all:?}"));
        for arrival in &all {
            let first = seen.gathered.entry(*arrival).or_insert_with(|| all.clone());
            self.witness.require(*first == all, || format!("rounds mix: {first:?} and {all:?}"));
        }
    }

    /// Waits until every worker has come to rest, which must happen, and checks where.
    async fn conclude(&self, cluster: &Cluster, outlook: &Outlook) {
        let (witness, running) = (&self.witness, cluster.running());
        // Long enough for every lost link to have been noticed.
        witness.executor.sleep(2 * SILENCE_LIMIT).await;
        self.seen.lock().outcomes.clear();
        let deadline = witness.executor.elapsed() + 40 * SILENCE_LIMIT;
        while let Some(unrest) = running.iter().find_map(|(_, it)| self.unrest(it, &running).err())
        {
            if witness.executor.elapsed() > deadline {
                return witness.require(false, || unrest);
            }
            witness.executor.sleep(Duration::from_millis(100)).await;
        }
        let (seen, mut record) = (self.seen.lock(), witness.record.lock());
        let lacks_quorum = |error: &Error| error.kind() == ErrorKind::NoQuorum;
        let stopped = running.iter().filter_map(|(host, worker)| {
            Some((host, worker.info(), seen.latest.get(worker.info())?.as_ref().err()?))
        });
        record.summary.views = seen.views.len() as u64;
        record.summary.minorities =
            stopped.clone().filter(|(.., it)| lacks_quorum(it)).count() as u64;
        drop(record);
        let goes_on = running.is_empty() || stopped.clone().count() < running.len();
        witness.require(goes_on || !outlook.is_survivable, || "all have stopped".to_owned());
        for (host, worker, error) in stopped {
            let may_stop = outlook.may_stop(*host);
            witness.require(may_stop && lacks_quorum(error) == self.is_elastic, || {
                format!("{worker} has stopped: {error:?}")
            });
        }
        // One that has been there all along could have let any newcomer in.
        let is_gate = |(host, _): &(usize, Worker)| {
            *host == 0 || cluster.has_addresses && *host < cluster.size as usize
        };
        for process in cluster.processes.lock().iter() {
            if let Phase::Refused(error) = &process.phase {
                let may_fail = !outlook.is_survivable || !running.iter().any(is_gate);
                witness
                    .require(may_fail, || format!("rank {} did not get in: {error}", process.rank));
            }
        }
    }

    /// Fails unless `worker` is out of the group and is told so, or passes rounds with the living.
    fn unrest(&self, worker: &Worker, running: &[(usize, Worker)]) -> Result<(), String> {
        let (me, seen) = (worker.info(), self.seen.lock());
        let last = seen.outcomes.get(me).and_then(|outcomes| outcomes.last());
        let last = last.ok_or_else(|| format!("{me} waits in a round"))?;
        let Some(Ok(view)) = seen.latest.get(me) else { return Ok(()) };
        view.check().map_err(|error| format!("{me} waits for a view, since {error}"))?;
        for member in view.members() {
            if running.iter().all(|(_, other)| other.info() != member) {
                return Err(format!("{me} still has {member} in its view"));
            }
        }
        last.clone().map_err(|error| format!("the rounds of {me} still fail: {error}"))
    }
}
