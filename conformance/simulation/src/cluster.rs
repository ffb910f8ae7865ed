//! A changing group on simulated machines, whose processes can be started, killed and asked to leave.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::{AbortHandle, Abortable};
use gradwire_core::{Address, BoxFuture, Builder, Error, Group, Worker};
use parking_lot::Mutex;

use crate::executor::{Executor, Host};
use crate::network::Network;
use crate::scenario::SILENCE_LIMIT;
use crate::summary::Summary;
use crate::witness::Witness;

/// Longer than founding takes, and than a newcomer can be kept out by faults that have ended.
pub(crate) const JOIN_TIMEOUT: Duration = Duration::from_secs(3);

/// What each process does.
pub(crate) trait Program: Send + Sync + 'static {
    fn configure(&self, builder: Builder) -> Builder {
        builder
    }

    /// Runs once the worker has joined. The worker lives on after it.
    fn run(self: Arc<Self>, worker: Worker) -> BoxFuture<'static, ()>;
}

#[derive(Clone)]
pub(crate) enum Phase {
    Joining,
    Refused(Error),
    Running(Worker),
    Leaving(Worker),
    /// It has left, or been killed.
    Ended,
}

pub(crate) struct Process {
    pub(crate) rank: u32,
    pub(crate) phase: Phase,
    kill: AbortHandle,
}

pub(crate) struct Cluster {
    pub(crate) witness: Arc<Witness>,
    /// Its hosts are machines.
    pub(crate) network: Network,
    pub(crate) is_elastic: bool,
    /// How many found the group.
    pub(crate) size: u32,
    pub(crate) machines: usize,
    /// Whether each knows where the others listen, and not only where rank 0 does.
    pub(crate) has_addresses: bool,
    /// By [`Host`].
    pub(crate) processes: Mutex<Vec<Process>>,
    program: Arc<dyn Program>,
}

/// Runs `script`, and says which promise was broken, if any.
pub(crate) fn direct<F: Future<Output = ()> + Send + 'static>(
    seed: u64,
    script: impl FnOnce(Arc<Witness>) -> (Arc<Cluster>, F),
) -> Result<Summary, String> {
    let executor = Executor::new(seed);
    let witness = Witness::new(&executor);
    let (cluster, script) = script(witness.clone());
    let outcome = executor.run(Duration::from_secs(120), script);
    let hosts = cluster.processes.lock().len();
    (0..hosts).for_each(|host| cluster.kill(host));
    executor.drop_tasks();
    let record = witness.record.lock();
    record.violation.clone().map_or(outcome, Err)?;
    Ok(Summary { fingerprint: executor.fingerprint(), ..record.summary.clone() })
}

impl Cluster {
    pub(crate) fn new(
        witness: &Arc<Witness>,
        is_elastic: bool,
        program: Arc<dyn Program>,
        rng: &mut Rng,
    ) -> Arc<Self> {
        // A few are too large for a star.
        let size = if rng.u8(..40) == 0 { rng.u32(10..=12) } else { rng.u32(2..=5) };
        let longest_delay = Duration::from_micros(rng.u64(100..30_000));
        Arc::new(Self {
            witness: witness.clone(),
            network: Network::new(&witness.executor, Duration::ZERO..=longest_delay),
            is_elastic,
            size,
            machines: [1, 2, 3, 16, 16][rng.usize(..5)],
            has_addresses: is_elastic && rng.u8(..4) > 0,
            processes: Mutex::default(),
            program,
        })
    }

    pub(crate) fn machine_of(&self, rank: u32) -> usize {
        rank as usize % self.machines
    }

    /// Starts the founders, and waits until they have joined.
    pub(crate) async fn found(self: &Arc<Self>) {
        (0..self.size).for_each(|rank| self.start(rank));
        self.wait_while(|phase| matches!(phase, Phase::Joining)).await;
        let joined = self.running().len();
        self.witness.require(joined == self.size as usize, || format!("{joined} have joined"));
    }

    pub(crate) async fn wait_while(&self, holds: impl Fn(&Phase) -> bool) {
        while self.processes.lock().iter().any(|process| holds(&process.phase)) {
            self.witness.executor.sleep(Duration::from_millis(20)).await;
        }
    }

    pub(crate) fn running(&self) -> Vec<(Host, Worker)> {
        let processes = self.processes.lock();
        let running = processes.iter().enumerate().filter_map(|(host, it)| match &it.phase {
            Phase::Running(worker) => Some((host, worker.clone())),
            _ => None,
        });
        running.collect()
    }

    pub(crate) fn start(self: &Arc<Self>, rank: u32) {
        let (executor, mut processes) = (&self.witness.executor, self.processes.lock());
        let (host, (kill, killed)) = (processes.len(), AbortHandle::new_pair());
        tracing::info!(host, rank, machine = self.machine_of(rank), "start");
        processes.push(Process { rank, phase: Phase::Joining, kill });
        executor.place(host, self.machine_of(rank));
        let address = |rank| format!("sim://rank-{rank}").parse::<Address>().expect("an address");
        let mut builder = Builder::new(format!("w{rank}"))
            .runtime(executor.runtime(host))
            .transport(self.network.transport(self.machine_of(rank)))
            .silence_limit(SILENCE_LIMIT)
            .polling(Duration::ZERO)
            .timeout(None);
        let mut group = match self.is_elastic {
            true => Group::elastic(address(0), rank, self.size),
            false => Group::open(address(0), rank),
        };
        if self.has_addresses {
            group = group.seeds((1..self.size).map(address));
            builder = if rank > 0 { builder.listen(address(rank)) } else { builder };
        }
        let joining = self.program.configure(builder).join(group.join_timeout(JOIN_TIMEOUT));
        let cluster = self.clone();
        let life = async move {
            let joined = joining.await;
            cluster.enter(host, joined.clone().map_or_else(Phase::Refused, Phase::Running));
            if let Ok(worker) = joined {
                cluster.witness.record.lock().summary.newcomers +=
                    u64::from(host >= cluster.size as usize);
                cluster.program.clone().run(worker).await;
            }
        };
        executor.spawn(host, Box::pin(async { _ = Abortable::new(life, killed).await }));
    }

    pub(crate) fn kill(&self, host: Host) {
        tracing::info!(host, "kill");
        self.processes.lock()[host].kill.abort();
        self.witness.executor.end(host);
        if let Phase::Running(worker) | Phase::Leaving(worker) = self.enter(host, Phase::Ended) {
            worker.stop();
        }
    }

    /// Has a worker shut down, after which its process ends.
    pub(crate) fn dismiss(self: &Arc<Self>, host: Host, worker: Worker) {
        tracing::info!(host, "dismiss");
        self.enter(host, Phase::Leaving(worker.clone()));
        let cluster = self.clone();
        let leave = async move {
            drop(worker.shutdown().await);
            // That returns at once if the program is shutting down by itself.
            drop(worker.serve_until_stopped().await);
            cluster.kill(host);
        };
        self.witness.executor.spawn(host, Box::pin(leave));
    }

    /// Has every worker leave, and checks that nothing of them is left.
    pub(crate) async fn wind_down(self: &Arc<Self>) {
        self.running().into_iter().for_each(|(host, worker)| self.dismiss(host, worker));
        self.wait_while(|phase| matches!(phase, Phase::Leaving(_))).await;
        self.witness.executor.sleep(2 * SILENCE_LIMIT).await;
        let tasks = self.witness.executor.tasks_on_hosts();
        self.witness.require(tasks == 0, || format!("{tasks} tasks outlive their workers"));
    }

    fn enter(&self, host: Host, phase: Phase) -> Phase {
        std::mem::replace(&mut self.processes.lock()[host].phase, phase)
    }
}
