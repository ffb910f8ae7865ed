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
    Mutant {
        bug: "either half of a group has a quorum",
        file: "rpc-core/src/services/group/agreement/leading.rs",
        right: "2 * reached == all && has_first",
        wrong: "2 * reached == all || has_first && false",
        caught_by: Tests::Simulation("views_are_agreed_on"),
    },
    Mutant {
        bug: "a refusal is taken for proof of a death",
        file: "rpc-core/src/services/group/suspicion.rs",
        right: "said_goodbye || has_ended()",
        wrong: "departure.is_some() || has_ended()",
        caught_by: Tests::Simulation("views_are_agreed_on"),
    },
    Mutant {
        bug: "a new leader ignores the view that was accepted from the last",
        file: "rpc-core/src/services/group/agreement/leading.rs",
        right: "earlier.unwrap_or_else(",
        wrong: "earlier.filter(|_| false).unwrap_or_else(",
        caught_by: Tests::Core("a_change_outlives_a_leader"),
    },
    Mutant {
        bug: "a replica applies a step without a vote",
        file: "collectives/src/replica/steps.rs",
        right: "session.run(commit::vote(session, self.steps, motion)).await",
        wrong: "Ok(true)",
        caught_by: Tests::Simulation("replicas_take_the_steps"),
    },
    Mutant {
        bug: "a lone newcomer's weights stand for the group's",
        file: "collectives/src/replica/plan.rs",
        right: "if it.standing != Standing::Newcomer => (first, it)",
        wrong: "=> (first, it)",
        caught_by: Tests::Suite("a_lone_newcomer_does_not_train"),
    },
];
