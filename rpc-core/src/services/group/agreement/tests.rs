//! The agreement among a few machines, whose messages are delivered by hand.

use std::collections::VecDeque;

use super::*;
use crate::kernel::identity::Contact;

const UNPROVEN: Suspicion = Suspicion { said_goodbye: false, is_proven: false };
const PROVEN: Suspicion = Suspicion { said_goodbye: false, is_proven: true };

fn info(rank: usize) -> WorkerInfo {
    WorkerInfo::new(&format!("w{rank}"), rank as u32, Incarnation(rank as u64 + 1)).unwrap()
}

fn member(rank: usize) -> Member {
    Member { contact: Contact::new(info(rank), Vec::new()), process: None }
}

struct Group {
    /// By rank. The last is yet to join.
    machines: Vec<Agreement>,
    in_flight: VecDeque<(usize, usize, Envelope)>,
    /// The ranks in each view that each has had after the first.
    views: Vec<Vec<Vec<u32>>>,
    parted: Vec<(usize, usize)>,
}

impl Group {
    fn new(size: usize, needs_quorum: bool) -> Self {
        let machines = (0..=size).map(|rank| Agreement::new(info(rank), needs_quorum)).collect();
        let (in_flight, parted) = Default::default();
        let mut group = Self { machines, in_flight, views: vec![Vec::new(); size + 1], parted };
        let first = ViewId { serial: 0, author: info(0).incarnation() };
        for machine in &mut group.machines[..size] {
            machine.welcome(first, (0..size).map(member).collect(), None);
            machine.advance();
        }
        group
    }

    fn part(&mut self, left: &[usize], right: &[usize], suspicion: Suspicion) {
        for (&a, &b) in left.iter().flat_map(|a| right.iter().map(move |b| (a, b))) {
            self.parted.extend([(a, b), (b, a)]);
            self.machines[a].suspect(&info(b), suspicion);
            self.machines[b].suspect(&info(a), suspicion);
        }
    }

    /// Delivers messages until none is left, or the next is one that `stops`.
    fn run_until(&mut self, stops: impl Fn(usize, &Body) -> bool) {
        loop {
            (0..self.machines.len()).for_each(|rank| self.advance(rank));
            let next = self.in_flight.pop_front_if(|(_, to, envelope)| !stops(*to, &envelope.body));
            let Some((from, to, envelope)) = next else { return };
            if !self.parted.contains(&(from, to)) {
                self.machines[to].receive(&info(from), envelope);
            }
        }
    }

    fn run(&mut self) {
        self.run_until(|_, _| false);
    }

    fn advance(&mut self, rank: usize) {
        for output in self.machines[rank].advance() {
            let members = match output {
                Output::Send(to, envelope) => {
                    self.in_flight.push_back((rank, to.rank() as usize, envelope));
                    continue;
                }
                Output::Installed(_, members) => members,
                Output::Welcomed(_, members, _) => {
                    members.iter().map(|member| member.info().clone()).collect()
                }
                Output::Watch(_) | Output::Exited(_) => continue,
            };
            self.views[rank].push(members.iter().map(WorkerInfo::rank).collect());
        }
    }

    fn exit(&self, rank: usize) -> Option<Exit> {
        self.machines[rank].exit
    }
}

#[test]
fn of_two_halves_only_that_of_the_first_member_goes_on() {
    let mut group = Group::new(4, true);
    group.part(&[0, 3], &[1, 2], UNPROVEN);
    group.run();
    assert_eq!(group.views[..4], [vec![vec![0, 3]], vec![], vec![], vec![vec![0, 3]]]);
    let minority = Some(Exit::NoQuorum(Minority { reached: 2, of: 4 }));
    assert_eq!([0, 1, 2, 3].map(|rank| group.exit(rank)), [None, minority, minority, None]);
}

#[test]
fn a_minority_goes_on_only_if_the_others_are_certainly_gone_or_no_quorum_is_needed() {
    for (needs_quorum, suspicion) in [(true, PROVEN), (false, UNPROVEN), (true, UNPROVEN)] {
        let mut group = Group::new(3, needs_quorum);
        group.part(&[0, 1], &[2], suspicion);
        group.run();
        let goes_on = suspicion.is_proven || !needs_quorum;
        assert_eq!(group.views[2] == [[2]], goes_on);
        assert_eq!(group.exit(2).is_none(), goes_on);
    }
}

#[test]
fn a_change_outlives_a_leader_that_has_told_nobody_or_only_some() {
    for first_untold in [1, 2] {
        let mut group = Group::new(4, true);
        group.machines[3].leave();
        group.run_until(|to, body| to == first_untold && matches!(body, Body::Install(_)));
        assert_eq!(group.views[0], [[0, 1, 2]]);
        group.part(&[0], &[1, 2, 3], UNPROVEN);
        group.run();
        for rank in [1, 2] {
            assert_eq!(group.views[rank], [vec![0, 1, 2], vec![1, 2]]);
        }
    }
}

#[test]
fn any_member_can_sponsor_and_all_know_a_newcomer_before_it_is_welcomed() {
    let mut group = Group::new(3, true);
    group.machines[2].sponsor(member(3));
    group.run_until(|_, body| matches!(body, Body::Welcome { .. }));
    assert!(group.views[..3].iter().all(|views| *views == [[0, 1, 2, 3]]));
    assert!(group.views[3].is_empty());
    group.run();
    assert_eq!(group.views[3], [[0, 1, 2, 3]]);
    assert!(group.machines.iter().all(Agreement::is_settled));
}

#[test]
fn one_that_cannot_reach_several_is_dropped_in_their_place() {
    let mut group = Group::new(4, true);
    group.part(&[1], &[2, 3], UNPROVEN);
    group.run();
    assert_eq!(group.views[0], [[0, 2, 3]]);
    assert_eq!(group.exit(1), Some(Exit::Dropped));
}
