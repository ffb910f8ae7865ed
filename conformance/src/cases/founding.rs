//! Open groups that any rank founds, and that outlive their founder.

use std::collections::VecDeque;
use std::sync::Arc;

use futures_util::future::join;
use gradwire_core::{
    Address, Error, ErrorKind, MeetingPoint, Result, Runtime, Worker, async_trait,
};
use parking_lot::Mutex;

use super::probe::*;
use crate::harness::{
    Case, Fault, Outcome, Rig, Seat, case, eventually, fails_with, family, within,
};

pub(super) fn cases() -> Vec<Case> {
    let cases = [
        case!(any_rank_founds_and_rank_0_joins_later, "GROUP-22"),
        case!(group_grows_after_its_founder_has_left, "GROUP-22"),
        case!(group_grows_after_its_founder_has_died, "GROUP-22"),
        case!(newcomer_hears_of_a_member_that_was_leaving, "GROUP-22").with_faults(),
        case!(founding_is_only_for_open_groups, "GROUP-22"),
    ];
    family("groups", cases)
}

/// Sends newcomers to the oldest member that has not been struck off.
#[derive(Clone)]
struct Registry {
    seats: [Seat; 4],
    announced: Arc<Mutex<VecDeque<Address>>>,
}

#[async_trait]
impl MeetingPoint for Registry {
    async fn host_at(&self, _: &Arc<dyn Runtime>) -> Result<Address> {
        Ok(self.seats[0].meeting.host_at.clone())
    }

    async fn announce(&self, _: &Arc<dyn Runtime>, address: &Address) -> Result<()> {
        self.announced.lock().push_back(address.clone());
        Ok(())
    }

    async fn locate(&self, _: &Arc<dyn Runtime>) -> Result<Address> {
        let oldest = self.announced.lock().front().cloned();
        oldest.ok_or_else(|| Error::new(ErrorKind::Connection, "there is no member"))
    }
}

impl Registry {
    fn new(rig: &Rig) -> Self {
        Self { seats: rig.seats().map(Seat::open), announced: Arc::default() }
    }

    /// The first to enter founds the group.
    async fn enter(&self, rig: &Rig, rank: usize) -> Result<Worker> {
        let (seat, is_founder) = (&self.seats[rank], self.announced.lock().is_empty());
        let builder = Probe::default().serve(rig.builder(&seat.name()));
        let group = seat.group_at(self.clone()).admitting_newcomers();
        rig.start(builder, if is_founder { group.as_founder() } else { group }).await
    }

    fn strike_off_oldest(&self) {
        self.announced.lock().pop_front();
    }
}

fn names(worker: &Worker) -> String {
    worker.roster().iter().map(|member| member.name()).collect()
}

/// Asserts that `members` are one group, whose names are `expected`.
async fn assert_united(members: &[&Worker], expected: &str) -> Outcome {
    for member in members {
        assert_eq!(names(member), expected, "on {}", member.info());
        for other in member.roster() {
            assert_eq!(member.call(&other, WHO, ()).await?, other.name());
        }
    }
    sync_all(members).await
}

async fn any_rank_founds_and_rank_0_joins_later(rig: &Rig) -> Outcome {
    let registry = Registry::new(rig);
    let (c, b) = (registry.enter(rig, 2).await?, registry.enter(rig, 1).await?);
    assert_united(&[&b, &c], "bc").await?;
    let a = registry.enter(rig, 0).await?;
    assert_united(&[&a, &b, &c], "abc").await?;
    fails_with(registry.enter(rig, 0).await, ErrorKind::Invalid, &["name or rank"]);
    b.shutdown().await?;
    assert_united(&[&a, &c], "ac").await
}

async fn group_grows_after_its_founder_has_left(rig: &Rig) -> Outcome {
    let registry = Registry::new(rig);
    let (a, c) = (registry.enter(rig, 0).await?, registry.enter(rig, 2).await?);
    let d = registry.enter(rig, 3).await?;
    a.shutdown().await?;
    registry.strike_off_oldest();
    let b = registry.enter(rig, 1).await?;
    assert_united(&[&b, &c, &d], "bcd").await?;
    let successor = registry.enter(rig, 0).await?;
    assert_united(&[&successor, &b, &c, &d], "abcd").await
}

async fn group_grows_after_its_founder_has_died(rig: &Rig) -> Outcome {
    let registry = Registry::new(rig);
    let (b, c) = (registry.enter(rig, 1).await?, registry.enter(rig, 2).await?);
    b.stop();
    registry.strike_off_oldest();
    eventually("the founder is off the roster", || names(&c) == "c").await?;
    let (d, successor) = (registry.enter(rig, 3).await?, registry.enter(rig, 1).await?);
    assert_united(&[&successor, &c, &d], "bcd").await
}

async fn newcomer_hears_of_a_member_that_was_leaving(rig: &Rig) -> Outcome {
    let registry = Registry::new(rig);
    let (b, c) = (registry.enter(rig, 1).await?, registry.enter(rig, 2).await?);
    let news = rig.faults().on_request("c", "gradwire.group.agree", Fault::Hold, 1);
    let coming = async {
        news.hits().reached(1).await;
        let mut entering = Box::pin(registry.enter(rig, 3));
        let early = within(BRIEF, &mut entering).await;
        drop(news);
        match early {
            Some(entered) => entered,
            None => entering.await,
        }
    };
    let (left, d) = join(c.shutdown(), coming).await;
    left?;
    assert_united(&[&b, &d?], "bd").await
}

async fn founding_is_only_for_open_groups(rig: &Rig) -> Outcome {
    let [seat] = rig.seats();
    let started = rig.start(rig.builder("a"), seat.group().as_founder()).await;
    fails_with(started, ErrorKind::Invalid, &["only for open groups"]);
    Ok(())
}
