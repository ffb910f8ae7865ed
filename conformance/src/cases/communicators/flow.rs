//! Links that break, and members that lag.

use std::pin::pin;

use futures_util::FutureExt;
use futures_util::future::{join, try_join};
use gradwire_collectives::Reduction::Sum;
use gradwire_collectives::{Communicator, install};
use gradwire_core::join_all;

use super::{EARLY, LARGE, POST, SMALL, ramp, sum_of_ramps, team};
use crate::cases::probe::{BRIEF, count};
use crate::harness::{Case, Fault, Frames, Outcome, Rig, Seat, case, eventually, usage, within};

const MIB: usize = 1 << 20;

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(operations_outlast_broken_links, "COLL-11").with_faults(),
        case!(little_waits_for_a_member_that_has_not_begun, "COLL-12").with_faults(),
        case!(a_slow_member_holds_its_sender_back, "COLL-12").with_faults(),
        case!(all_reduce_needs_little_memory, "COLL-13").with_process(measured).measures_memory(),
    ]
}

async fn operations_outlast_broken_links(rig: &Rig) -> Outcome {
    let (_workers, all) = team::<3>(rig).await?;
    let losses = [Frames::Requests(POST), Frames::RepliesTo(POST)];
    let losses = losses.into_iter().flat_map(|frames| [(frames, SMALL), (frames, LARGE)]);
    for (frames, count) in losses.chain([(Frames::Chunks, 8 * LARGE)]) {
        let rule = rig.faults().on("a", frames, Fault::Break, 2);
        let sums = join_all(all.iter().map(|one| one.all_reduce(ramp(one.position(), count), Sum)));
        assert!(sums.await? == vec![sum_of_ramps(3, count); 3]);
        rule.hits().reached(1).await;
    }
    Ok(())
}

async fn little_waits_for_a_member_that_has_not_begun(rig: &Rig) -> Outcome {
    const OPERATIONS: usize = 300;
    let ([_a, b], [on_a, on_b]) = team(rig).await?;
    let posts = rig.faults().on_request("a", POST, Fault::Count, usize::MAX);
    let flood = |one: &Communicator| {
        let own = |turn| vec![if one.position() == 0 { turn as u8 } else { 0 }; 32 << 10];
        join_all(Vec::from_iter((0..OPERATIONS).map(|turn| one.broadcast(own(turn), 0))))
    };
    let late = async {
        // More messages than operations show that some have been turned away.
        posts.hits().reached(OPERATIONS + 1).await;
        assert!((7 * MIB..=8 * MIB).contains(&(count(&b, EARLY) as usize)));
        flood(&on_b).await
    };
    let (sent, received) = try_join(flood(&on_a), late).await?;
    assert!(sent == received);
    Ok(())
}

async fn a_slow_member_holds_its_sender_back(rig: &Rig) -> Outcome {
    let ([_a, b], [on_a, on_b]) = team(rig).await?;
    let posts = rig.faults().on_request("a", POST, Fault::Count, usize::MAX);
    let mut slow = pin!(on_b.broadcast(vec![0u8; 12 * MIB], 0));
    assert!((&mut slow).now_or_never().is_none());
    let mut root = pin!(on_a.broadcast(vec![7u8; 12 * MIB], 0));
    // The agreement, and then a window in the mailbox and one that lacks its receipts.
    let stuck = eventually("the window is full", || count(&b, "work.active") >= 8);
    futures_util::future::select(&mut root, pin!(stuck)).await;
    assert!(within(BRIEF, &mut root).await.is_none());
    assert_eq!(posts.hits().get(), 16);
    let (sent, received) = try_join(root, slow).await?;
    assert!(sent == received);
    Ok(())
}

/// The size of the buffer, and by how much the all-reduce has raised this process's peak of memory.
async fn extra_memory(rig: &Rig, seat: &Seat) -> Outcome<(usize, usize)> {
    let worker = rig.join(seat, install).await?;
    let (all, bytes) = (Communicator::new(&worker).await?, rig.size(16 * MIB, 64 * MIB));
    all.all_reduce(vec![0f32; MIB / 4], Sum).await?;
    let mut buffer = [1f32].repeat(bytes / 4);
    let before = usage::peak_memory()?;
    all.all_reduce(&mut buffer, Sum).await?;
    assert!(buffer.iter().step_by(1021).all(|sum| *sum == 2.0));
    Ok((bytes, usage::peak_memory()? - before))
}

async fn measured(rig: &Rig, seat: Seat) -> Outcome {
    rig.parent().send(&extra_memory(rig, &seat).await?)
}

async fn all_reduce_needs_little_memory(rig: &Rig) -> Outcome {
    let [a, b] = rig.seats();
    let other = rig.process(&b)?;
    let (own, others) = join(extra_memory(rig, &a), other.receive()).await;
    for (bytes, extra) in [own?, others?] {
        assert!(extra <= bytes * 3 / 4, "an all-reduce of {bytes} bytes took {extra} more");
    }
    Ok(())
}
