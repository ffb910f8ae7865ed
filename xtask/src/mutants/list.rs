//! The bugs to plant, each with the test that must catch it.

pub(super) struct Mutant {
    pub(super) bug: &'static str,
    pub(super) file: &'static str,
    /// Text that the file has exactly once.
    pub(super) right: &'static str,
    pub(super) wrong: &'static str,
    pub(super) caught_by: Tests,
}

/// The tests whose names contain a filter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Tests {
    /// Among the core's own.
    Core(&'static str),
    /// Among the suite's, on one pair.
    Suite(&'static str),
    /// Among the simulation's.
    Simulation(&'static str),
}

impl Tests {
    pub(super) fn target(self) -> &'static [&'static str] {
        match self {
            Self::Core(_) => &["-p=gradwire-core", "--lib"],
            Self::Simulation(_) => &["-p=gradwire-simulation", "--test=seeds"],
            Self::Suite(_) => &[
                "-p=gradwire-matrix",
                "--test=conformance",
                "--no-default-features",
                "--features=tcp,tokio",
            ],
        }
    }

    pub(super) fn filter(self) -> &'static str {
        let (Self::Core(filter) | Self::Suite(filter) | Self::Simulation(filter)) = self;
        filter
    }
}

pub(super) const MUTANTS: &[Mutant] = &[
    Mutant {
        bug: "the incarnation is not compared",
        file: "rpc-core/src/link/agent/accept.rs",
        right: "theirs.wanted.is_some_and(|wanted| wanted != ours.incarnation())",
        wrong: "false",
        caught_by: Tests::Suite("request_never_reaches_a_successor"),
    },
    Mutant {
        bug: "a cancelled request's credit is not given back",
        file: "rpc-core/src/link/protocol/serving.rs",
        right: ".waiting.remove(&id).is_some() {\n            self.refund(lane, cost, outbox);",
        wrong: ".waiting.remove(&id).is_some() {",
        caught_by: Tests::Core("it_never_starts_and_its_credit_comes_back"),
    },
    Mutant {
        bug: "a handler's budget is not given back",
        file: "rpc-core/src/link/protocol/serving.rs",
        right: "self.budgets.give_back(lane, cost)",
        wrong: "_ = Budgets::give_back",
        caught_by: Tests::Core("the_budget_comes_back_however_a_request_ends"),
    },
    Mutant {
        bug: "a repeated call id is accepted",
        file: "rpc-core/src/link/protocol/serving.rs",
        right: "self.requests.contains_key(&id)",
        wrong: "false",
        caught_by: Tests::Core("a_repeated_call_id_is_ignored"),
    },
    Mutant {
        bug: "an abandoned request is ignored",
        file: "rpc-core/src/link/protocol/session.rs",
        right: "self.serving.refund(lane, cost, outbox)",
        wrong: "_ = (lane, cost)",
        caught_by: Tests::Core("partly_sent_it_is_abandoned"),
    },
    Mutant {
        bug: "a call that was never sent stays outstanding",
        file: "rpc-core/src/link/protocol/calls.rs",
        right: "queue.outstanding.saturating_sub(cost)",
        wrong: "queue.outstanding",
        caught_by: Tests::Core("never_sent_it_is_no_longer_outstanding"),
    },
    Mutant {
        bug: "an inherited scope is not marked as nested",
        file: "rpc-core/src/kernel/tasks.rs",
        right: "RequestState { nested, holds_thread, is_late, ..self.request_state() }",
        wrong: "RequestState { nested: nested && false, holds_thread, is_late, ..self.request_state() }",
        caught_by: Tests::Suite("work_that_a_handler_starts_makes_nested_calls"),
    },
    Mutant {
        bug: "a shared future's continuation loses its context",
        file: "rpc-core/src/kernel/future.rs",
        right: "tasks.inherited_scope(), async move { Ok(continuation(outcome.await)",
        wrong: "Default::default(), async move { Ok(continuation(outcome.await)",
        caught_by: Tests::Suite("continuation_of_a_shared_future_keeps_its_context"),
    },
    Mutant {
        bug: "a dead holder's claim is accepted",
        file: "rpc-core/src/services/references/table.rs",
        right: "holder.check_present().is_err()",
        wrong: "false",
        caught_by: Tests::Suite("claim_of_a_dead_holder_is_ignored"),
    },
    Mutant {
        bug: "a worker never resigns as a sponsor",
        file: "autograd/core/src/context/release.rs",
        right: "worker.deliver(&callee, RESIGN, (peer.clone(), serials)).detach()",
        wrong: "drop((callee, serials))",
        caught_by: Tests::Suite("openers_death_is_passed_along"),
    },
    Mutant {
        bug: "there are no tombstones",
        file: "rpc-core/src/services/references/table.rs",
        right: "owned.tombstones.contains(&copy)",
        wrong: "false",
        caught_by: Tests::Suite("release_overtakes_creation"),
    },
    Mutant {
        bug: "there are no fences",
        file: "rpc-core/src/services/peer_state.rs",
        right: "call < state.fence",
        wrong: "false",
        caught_by: Tests::Suite("nothing_starts_after_it"),
    },
];
