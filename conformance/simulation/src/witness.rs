//! Sees all workers at once, as none of them can, and notes the first promise that is broken.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use gradwire_core::{CallInfo, Extension, Message, RRef, ReplyHook, Result, Worker};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::executor::{Executor, Host};
use crate::summary::Summary;

pub(crate) struct Witness {
    pub(crate) executor: Executor,
    pub(crate) workers: Mutex<Vec<Worker>>,
    /// The references that each worker's program holds. Take one out before dropping it.
    pub(crate) stashes: Mutex<BTreeMap<Host, Vec<Held>>>,
    pub(crate) record: Mutex<Record>,
}

#[derive(Default)]
pub(crate) struct Record {
    pub(crate) summary: Summary,
    pub(crate) violation: Option<String>,
    pub(crate) stopped: BTreeSet<Host>,
    /// The values whose creators have seen their creation fail.
    pub(crate) given_up: BTreeSet<u64>,
    last_id: u64,
    calls_open: u64,
    ran: BTreeSet<u64>,
    succeeded: BTreeSet<u64>,
    running_by_phase: BTreeMap<u32, u32>,
    /// The latest phase for which some worker's `sync` has returned.
    synced: u32,
    values_alive: BTreeSet<u64>,
    /// The lineage of each reference that turned out stale while nobody was dead.
    stale: Vec<Vec<u64>>,
}

/// A value behind references, which says when it is freed.
pub(crate) struct Tracked {
    pub(crate) id: u64,
    owner: Host,
    made_at: Duration,
    _fuse: Fuse,
    witness: Arc<Witness>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Held {
    pub(crate) reference: RRef<Tracked>,
    pub(crate) value: u64,
    /// The calls that made the value and brought the reference here.
    pub(crate) lineage: Vec<u64>,
}

/// A handler or a task of the workload that has started and not ended.
pub(crate) struct Running(Arc<Witness>, u32);

impl Witness {
    pub(crate) fn new(executor: &Executor) -> Arc<Self> {
        let (workers, stashes, record) = Default::default();
        Arc::new(Self { executor: executor.clone(), workers, stashes, record })
    }

    pub(crate) fn workers(&self) -> Vec<Worker> {
        self.workers.lock().clone()
    }

    pub(crate) fn require(&self, holds: bool, violation: impl FnOnce() -> String) {
        if !holds {
            let violation = format!("at {:?}: {}", self.executor.elapsed(), violation());
            self.record.lock().violation.get_or_insert(violation);
        }
    }

    pub(crate) fn next_id(&self) -> u64 {
        let mut record = self.record.lock();
        record.last_id += 1;
        record.last_id
    }

    pub(crate) fn is_anyone_dead(&self) -> bool {
        let declares_a_death = |a: &Worker| self.workers().iter().any(|b| a.is_gone(b.info()));
        self.workers().iter().any(declares_a_death) || !self.record.lock().stopped.is_empty()
    }

    pub(crate) fn start(self: &Arc<Self>, id: u64, phase: u32) -> Running {
        let mut record = self.record.lock();
        *record.running_by_phase.entry(phase).or_default() += 1;
        let (is_first, synced) = (record.ran.insert(id), record.synced);
        drop(record);
        self.require(is_first, || format!("the function of call {id} ran twice"));
        self.require(phase > synced, || {
            format!("call {id} of phase {phase} started after `sync` had returned")
        });
        Running(self.clone(), phase)
    }

    pub(crate) fn succeeded(&self, id: u64) {
        self.record.lock().succeeded.insert(id);
    }

    pub(crate) fn synced(&self, phase: u32) {
        let mut record = self.record.lock();
        record.synced = record.synced.max(phase);
        record.summary.syncs += 1;
        let running: u32 = record.running_by_phase.range(..=phase).map(|(_, count)| count).sum();
        drop(record);
        self.require(running == 0, || {
            format!("`sync` returned with {running} handlers of phase {phase} running")
        });
    }

    pub(crate) fn track(self: &Arc<Self>, id: u64, owner: &Worker) -> Tracked {
        let mut record = self.record.lock();
        record.values_alive.insert(id);
        record.summary.values += 1;
        Tracked {
            id,
            made_at: self.executor.elapsed(),
            _fuse: self.fuse(id),
            owner: owner.info().rank() as Host,
            witness: self.clone(),
        }
    }

    /// One in eight is live.
    pub(crate) fn fuse(self: &Arc<Self>, id: u64) -> Fuse {
        Fuse(id.is_multiple_of(8).then(|| self.clone()))
    }

    pub(crate) fn has_run(&self, call: u64) -> bool {
        self.record.lock().ran.contains(&call)
    }

    pub(crate) fn has_succeeded(&self, call: u64) -> bool {
        self.record.lock().succeeded.contains(&call)
    }

    pub(crate) fn found_stale(&self, held: &Held) {
        if !self.is_anyone_dead() {
            self.record.lock().stale.push(held.lineage.clone());
        }
    }

    /// Checks what can be told only when all is over and no reference is held.
    pub(crate) fn conclude(&self) {
        let record = self.record.lock();
        // A reference may go stale only if a call on its way here failed.
        let was_sound =
            |lineage: &&Vec<u64>| lineage.iter().all(|call| record.succeeded.contains(call));
        let freed_early = record.stale.iter().find(was_sound).cloned();
        let (calls_open, alive) = (record.calls_open, record.values_alive.clone());
        drop(record);
        self.require(freed_early.is_none(), || {
            format!("a value was freed on its way through the calls {freed_early:?}")
        });
        self.require(calls_open == 0, || format!("{calls_open} calls never ended"));
        self.require(alive.is_empty(), || format!("the values {alive:?} were never freed"));
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        *self.0.record.lock().running_by_phase.entry(self.1).or_default() -= 1;
    }
}

/// Panics when it is dropped, unless it has been defused.
pub(crate) struct Fuse(Option<Arc<Witness>>);

impl Fuse {
    pub(crate) fn defuse(&mut self) {
        self.0 = None;
    }
}

impl Drop for Fuse {
    fn drop(&mut self) {
        // A second panic in one value's destructor would abort the process, in any program.
        if let Some(witness) = self.0.take().filter(|_| !std::thread::panicking()) {
            witness.record.lock().summary.panics += 1;
            // It passes the hook by, which would print it.
            std::panic::resume_unwind(Box::new("a destructor panics on purpose"));
        }
    }
}

impl Drop for Tracked {
    fn drop(&mut self) {
        let (witness, mut record) = (&self.witness, self.witness.record.lock());
        record.values_alive.remove(&self.id);
        let (stopped, is_late) = (record.stopped.clone(), record.given_up.contains(&self.id));
        drop(record);
        // A result that comes after its creation was given up is dropped at once. No reference had it.
        if is_late && self.made_at == witness.executor.elapsed() {
            return;
        }
        let workers = witness.workers();
        let Some(owner) = workers.get(self.owner).filter(|_| !stopped.contains(&self.owner)) else {
            return;
        };
        for (holder, stash) in witness.stashes.lock().iter() {
            let holder = workers[*holder].info();
            let claims =
                stash.iter().any(|held| held.value == self.id && held.reference.is_confirmed());
            witness.require(!claims || owner.is_gone(holder), || {
                format!("value {} was freed under {holder}", self.id)
            });
        }
    }
}

/// Counts every call, the library's own too, from its start to its one end.
pub(crate) struct CallCounter(pub(crate) Arc<Witness>);

impl Extension for CallCounter {
    fn on_call(&self, _: &CallInfo<'_>, _: &mut Message) -> Result<Option<ReplyHook>> {
        let witness = self.0.clone();
        witness.record.lock().calls_open += 1;
        Ok(Some(Box::new(move |outcome| {
            let mut record = witness.record.lock();
            record.calls_open -= 1;
            record.summary.calls += 1;
            record.summary.failed_calls += u64::from(outcome.is_err());
            Ok(())
        })))
    }
}
