//! What a run put to the test.

use std::fmt;

/// What happened in a run, or in many. It shows that the checks had something to check.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    /// Calls that ended, the library's own included.
    pub calls: u64,
    /// Those that failed.
    pub failed_calls: u64,
    /// Values that were made behind references.
    pub values: u64,
    /// Items that were taken from streams.
    pub streamed_items: u64,
    /// Backward passes that succeeded and were compared.
    pub passes: u64,
    /// Returns from `sync` without an error.
    pub syncs: u64,
    /// Broken links, partitions, freezes and crashes.
    pub faults: u64,
    /// Runs in which a worker died, or was taken for dead.
    pub runs_with_deaths: u64,
    /// Destructors that panicked.
    pub panics: u64,
    /// Large replies whose calls were given up after their handlers had ended.
    pub cancelled_replies: u64,
    /// Members that left an open group while they were being called.
    pub departures: u64,
    /// Views that a changing group agreed on.
    pub views: u64,
    /// Workers that joined a group that was running.
    pub newcomers: u64,
    /// Workers that stopped for want of a quorum.
    pub minorities: u64,
    /// Barriers and all-gathers that a worker of a changing group passed.
    pub rounds: u64,
    /// Steps that a replica made, each compared with a run alone.
    pub steps: u64,
    /// Replicas that entered after the first step.
    pub copies: u64,
    /// Replicas that trained to the end.
    pub finishers: u64,
    /// Sums up which task ran when.
    pub fingerprint: u64,
}

impl Summary {
    /// Adds another run's.
    pub fn add(&mut self, other: &Self) {
        self.calls += other.calls;
        self.failed_calls += other.failed_calls;
        self.values += other.values;
        self.streamed_items += other.streamed_items;
        self.passes += other.passes;
        self.syncs += other.syncs;
        self.faults += other.faults;
        self.runs_with_deaths += other.runs_with_deaths;
        self.panics += other.panics;
        self.cancelled_replies += other.cancelled_replies;
        self.departures += other.departures;
        self.views += other.views;
        self.newcomers += other.newcomers;
        self.minorities += other.minorities;
        self.rounds += other.rounds;
        self.steps += other.steps;
        self.copies += other.copies;
        self.finishers += other.finishers;
        self.fingerprint ^= other.fingerprint;
    }

    /// Each count, and what it counts.
    pub fn counts(&self) -> [(u64, &'static str); 18] {
        [
            (self.calls, "calls"),
            (self.failed_calls, "failed calls"),
            (self.values, "values"),
            (self.streamed_items, "streamed items"),
            (self.passes, "passes"),
            (self.syncs, "syncs"),
            (self.faults, "faults"),
            (self.runs_with_deaths, "runs with deaths"),
            (self.panics, "destructors that panicked"),
            (self.cancelled_replies, "cancelled large replies"),
            (self.departures, "departures under load"),
            (self.views, "views"),
            (self.newcomers, "newcomers"),
            (self.minorities, "workers without a quorum"),
            (self.rounds, "rounds in changing groups"),
            (self.steps, "steps"),
            (self.copies, "replicas that entered late"),
            (self.finishers, "replicas that finished"),
        ]
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = self.counts().into_iter().filter(|(count, _)| *count > 0);
        let counts = Vec::from_iter(counts.map(|(count, what)| format!("{count} {what}")));
        write!(f, "{}; fingerprint {:016x}", counts.join(", "), self.fingerprint)
    }
}
