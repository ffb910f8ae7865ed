//! What `gradwire run` does when a rank ends, and the exit status that follows. This does no I/O.

use super::SUCCESS;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Reaction {
    GoOn,
    /// For this time, counted from 1.
    Restart(u32),
    EndOthers,
}

pub(super) struct Policy {
    /// Without it, the first failure ends the job.
    most_restarts: Option<u32>,
    restarts: Vec<u32>,
    has_success: bool,
    is_ending: bool,
    /// The first failure that counts.
    failure: Option<u8>,
}

impl Policy {
    pub(super) fn new(workers: u32, most_restarts: Option<u32>) -> Self {
        let restarts = vec![0; workers as usize];
        Self { most_restarts, restarts, has_success: false, is_ending: false, failure: None }
    }

    /// The user has asked the ranks to end.
    pub(super) fn end(&mut self) {
        self.is_ending = true;
        // Ranks that end in good order then have not finished the job for one that was lost, nor failed it.
        self.failure = self.failure.filter(|_| self.most_restarts.is_none() || self.has_success);
    }

    pub(super) fn exited(&mut self, rank: u32, code: u8) -> Reaction {
        let Some(most) = self.most_restarts.filter(|_| !self.is_ending) else {
            if code == SUCCESS || self.failure.is_some() {
                return Reaction::GoOn;
            }
            self.failure = Some(code);
            return Reaction::EndOthers;
        };
        let restarts = &mut self.restarts[rank as usize];
        if code == SUCCESS {
            // The group has outlived those that failed before it finished.
            self.failure = self.failure.filter(|_| self.has_success);
            self.has_success = true;
        } else if *restarts < most && !self.has_success {
            *restarts += 1;
            return Reaction::Restart(*restarts);
        } else {
            self.failure.get_or_insert(code);
        }
        Reaction::GoOn
    }

    /// The rank could not be started again.
    pub(super) fn lost(&mut self, code: u8) {
        self.failure.get_or_insert(code);
    }

    pub(super) fn failure(&self) -> Option<u8> {
        self.failure
    }
}

#[cfg(test)]
mod tests {
    use super::Reaction::{EndOthers, GoOn, Restart};
    use super::*;

    fn play(restarts: Option<u32>, exits: &[(u32, u8)]) -> (Vec<Reaction>, Option<u8>) {
        let mut policy = Policy::new(3, restarts);
        (exits.iter().map(|(rank, code)| policy.exited(*rank, *code)).collect(), policy.failure())
    }

    #[test]
    fn without_restarts_the_first_failure_ends_the_job() {
        assert_eq!(play(None, &[(0, 0), (1, 7), (2, 9)]), (vec![GoOn, EndOthers, GoOn], Some(7)));
    }

    #[test]
    fn each_rank_has_its_own_restarts() {
        let reactions = vec![Restart(1), Restart(2), Restart(1), GoOn];
        assert_eq!(play(Some(2), &[(0, 5), (0, 6), (1, 7), (0, 8)]), (reactions, Some(8)));
    }

    #[test]
    fn a_success_excuses_only_earlier_failures_and_ends_the_restarts() {
        assert_eq!(play(Some(0), &[(0, 7), (1, 0), (2, 0)]), (vec![GoOn, GoOn, GoOn], None));
        assert_eq!(play(Some(9), &[(0, 0), (1, 7), (2, 0)]), (vec![GoOn, GoOn, GoOn], Some(7)));
    }

    #[test]
    fn once_the_user_ends_the_job_only_the_ranks_that_are_left_count() {
        for (last, expected) in [(0, None), (143, Some(143))] {
            let mut policy = Policy::new(3, Some(0));
            policy.exited(0, 7);
            policy.end();
            policy.exited(1, last);
            policy.exited(2, 0);
            assert_eq!(policy.failure(), expected);
        }
    }
}
