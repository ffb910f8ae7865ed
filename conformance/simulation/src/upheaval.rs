//! Deaths, joins and partitions in a changing group, a bounded number of them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use gradwire_core::Worker;

use crate::cluster::{Cluster, Phase};
use crate::executor::Host;
use crate::scenario::SILENCE_LIMIT;

/// What the group is owed after a run's faults.
pub(crate) struct Outlook {
    /// Whether the group must go on. Otherwise any member may be dropped, or stop.
    pub(crate) is_survivable: bool,
    /// Those that were frozen or cut off.
    struck: BTreeSet<Host>,
    /// Whether an outage was so near the silence limit that only some may have noticed it.
    is_disputed: bool,
}

impl Outlook {
    /// Whether one member was struck, and the others are enough to go on.
    pub(crate) fn is_one_loss(&self) -> bool {
        self.is_survivable && !self.struck.is_empty()
    }

    /// Whether the process `host` may have lost its place in the group.
    pub(crate) fn may_stop(&self, host: Host) -> bool {
        !self.is_survivable || self.is_disputed || self.struck.contains(&host)
    }
}

/// Makes trouble, and waits until it is over and nobody is joining or leaving.
pub(crate) async fn inflict(cluster: &Arc<Cluster>, mut rng: Rng) -> Outlook {
    let executor = &cluster.witness.executor;
    // One that is never started again, so that the group cannot be founded anew.
    let spared = rng.u32(..cluster.size);
    let mut upheaval = Upheaval {
        cluster,
        spared,
        struck: BTreeSet::new(),
        is_disputed: false,
        over: Duration::ZERO,
        rng,
    };
    let is_survivable = match upheaval.rng.u8(..4) {
        0 => upheaval.one_loss().await,
        1 => upheaval.churn().await,
        _ => upheaval.anything().await,
    };
    executor.sleep(upheaval.over.saturating_sub(executor.elapsed())).await;
    cluster.wait_while(|phase| matches!(phase, Phase::Joining | Phase::Leaving(_))).await;
    Outlook { is_survivable, struck: upheaval.struck, is_disputed: upheaval.is_disputed }
}

struct Upheaval<'a> {
    cluster: &'a Arc<Cluster>,
    spared: u32,
    struck: BTreeSet<Host>,
    is_disputed: bool,
    /// When the last freeze or partition ends.
    over: Duration,
    rng: Rng,
}

impl Upheaval<'_> {
    /// One member dies, freezes or is cut off, which any three survive.
    async fn one_loss(&mut self) -> bool {
        self.pause().await;
        let (cluster, host) = (self.cluster, self.rng.usize(..self.cluster.size as usize));
        match self.rng.u8(..3) {
            0 if cluster.machines >= cluster.size as usize => self.cut(&|machine| machine == host),
            1 => self.freeze(host),
            _ => cluster.kill(host),
        }
        self.struck.insert(host);
        cluster.size >= 3
    }

    /// Members come and go in ways that need no quorum.
    async fn churn(&mut self) -> bool {
        for _ in 0..self.rng.u8(1..8) {
            self.pause().await;
            match self.rng.u8(..5) {
                0 | 1 if self.cluster.machines == 1 => self.kill(),
                0 | 2 => self.dismiss(),
                3 => self.cluster.network.break_any(&mut self.rng),
                _ => self.start(),
            }
        }
        true
    }

    async fn anything(&mut self) -> bool {
        for _ in 0..self.rng.u8(1..8) {
            self.pause().await;
            let (hosts, sides) = (self.cluster.processes.lock().len(), self.rng.u32(..));
            match self.rng.u8(..10) {
                0 | 1 => self.kill(),
                2 => self.dismiss(),
                3 | 4 => self.start(),
                5 => self.freeze(sides as usize % hosts),
                6 | 7 => self.cut(&|machine| sides >> machine & 1 == 1),
                8 => {
                    let pair = [(); 2]
                        .map(|()| self.cluster.machine_of(self.rng.u32(..self.cluster.size)));
                    self.separate(&[pair]);
                }
                _ => self.cluster.network.break_any(&mut self.rng),
            }
        }
        false
    }

    /// Mostly short, so that one fault falls into the change that the last has begun.
    async fn pause(&mut self) {
        self.cluster.witness.record.lock().summary.faults += 1;
        self.cluster
            .witness
            .executor
            .sleep(SILENCE_LIMIT.mul_f64(1.5 * self.rng.f64().powi(5)))
            .await;
    }

    fn duration(&mut self) -> Duration {
        let limits = 3.0 * self.rng.f64();
        // Silence begins up to a heartbeat before an outage, and ends up to a few delays after it.
        self.is_disputed |= (0.7..1.25).contains(&limits);
        let duration = SILENCE_LIMIT.mul_f64(limits);
        self.over = self.over.max(self.cluster.witness.executor.elapsed() + duration);
        duration
    }

    /// The first of those who run leads the changes, so it is the likeliest.
    fn victim(&mut self) -> Option<(Host, Worker)> {
        let mut running = self.cluster.running();
        running.sort_by_key(|(_, worker)| worker.info().rank());
        running.truncate(if self.rng.u8(..3) == 0 { 1 } else { usize::MAX });
        self.rng.choice(running)
    }

    fn kill(&mut self) {
        self.victim().inspect(|(host, _)| self.cluster.kill(*host));
    }

    fn dismiss(&mut self) {
        self.victim().into_iter().for_each(|(host, worker)| self.cluster.dismiss(host, worker));
    }

    /// Starts a rank that has no process, be it a founder's or a further one.
    fn start(&mut self) {
        let cluster = self.cluster;
        let is_free = |rank: &u32| {
            let processes = cluster.processes.lock();
            let mut same = processes.iter().filter(|process| process.rank == *rank);
            // A new rank 0 founds a new open group.
            *rank != self.spared
                && (cluster.is_elastic || *rank != 0)
                && same.all(|process| matches!(process.phase, Phase::Ended))
        };
        let free = Vec::from_iter((0..cluster.size + 2).filter(is_free));
        let founder = free.first().copied().filter(|_| self.rng.bool());
        founder.or_else(|| self.rng.choice(free)).into_iter().for_each(|rank| cluster.start(rank));
    }

    fn freeze(&mut self, host: Host) {
        let duration = self.duration();
        self.cluster.witness.executor.freeze(host, duration);
    }

    /// Parts the machines into two sides.
    fn cut(&mut self, side: &(dyn Fn(usize) -> bool + Sync)) {
        let machines = self.cluster.machines;
        let pairs = (0..machines).flat_map(|a| (0..a).map(move |b| [a, b]));
        self.separate(&Vec::from_iter(pairs.filter(|[a, b]| side(*a) != side(*b))));
    }

    fn separate(&mut self, pairs: &[[usize; 2]]) {
        let (network, duration, refuses) =
            (&self.cluster.network, self.duration(), self.rng.bool());
        for &pair in pairs.iter().filter(|[a, b]| a != b) {
            if refuses { network.refuse(pair, duration) } else { network.partition(pair, duration) }
        }
    }
}
