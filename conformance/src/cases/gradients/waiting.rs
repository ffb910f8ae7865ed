//! Sweeps that wait in great numbers take few threads and little address space.

use std::num::NonZero;
use std::thread::available_parallelism;

use futures_util::future::{try_join, try_join_all};

use super::engine_case;
use super::lab::{Lab, Site};
use super::math::{Math, Val};
use super::passes::nested_residual;
use crate::harness::{Case, Fault, Outcome, Rig, usage};

/// What three workers may start for errands of their own, however many passes there are.
const HELPER_THREADS: usize = 3 * 6;
const BACKWARD: &str = "gradwire.grad.backward";

pub(super) fn cases<E: Math>() -> Vec<Case> {
    vec![
        engine_case!(hundreds_of_waiting_passes_share_a_few_threads, "GRAD-32").with_faults(),
        engine_case!(deep_graphs_wait_side_by_side, "GRAD-32", "GRAD-34").with_faults(),
    ]
}

async fn hundreds_of_waiting_passes_share_a_few_threads<E: Math>(rig: &Rig) -> Outcome {
    let (lab, passes) = (Lab::<E>::new(rig, 3).await?, rig.size(500, 3000));
    lab.check(nested_residual).await?;
    let before = (usage::threads()?, usage::address_space()?);
    let held = rig.faults().on_request("b", BACKWARD, Fault::Hold, passes);
    let measure = async {
        held.hits().reached(passes).await;
        let after = (usage::threads()?, usage::address_space()?);
        drop(held);
        Ok((after.0.saturating_sub(before.0), after.1.saturating_sub(before.1) >> 20))
    };
    let all = try_join_all((0..passes).map(|_| lab.check(nested_residual)));
    let (_, (threads, mebibytes)) = try_join(all, measure).await?;
    rig.report(format!(
        "{passes} waiting passes took {threads} threads and {mebibytes} MiB of addresses"
    ));
    let most_threads = available_parallelism().map_or(0, NonZero::get).max(8) + HELPER_THREADS;
    assert!(threads <= most_threads, "{threads} threads");
    // A few large stacks for each worker, and an arena of the allocator for each thread.
    assert!(mebibytes < 2 * passes + 256 * (24 + most_threads), "{mebibytes} MiB");
    Ok(())
}

/// They are more than there are large stacks.
async fn deep_graphs_wait_side_by_side<E: Math>(rig: &Rig) -> Outcome {
    const PASSES: usize = 6;
    let lab = Lab::<E>::new(rig, 3).await?;
    let held = rig.faults().on_request("b", BACKWARD, Fault::Hold, PASSES);
    let on_b = async |site: Site<E>, [x]: [Val<E>; 1]| {
        let one = Val::constant(&[1.0; 3]);
        let hidden = (0..20_000).fold(x, |x, _| x + &one);
        let [same] = site.call("c", [&hidden], async |_, [x]| Ok([x])).await?;
        Ok([same + hidden])
    };
    let pass = |_| {
        lab.open("a", async |site, context| {
            let x = site.parameter("x");
            let [y] = site.call("b", [&x], on_b).await?;
            context.backward(y.sum().tensor()).await?;
            assert_eq!(lab.gradient("a", context.id(), &x)?.ok_or("it has one")?.values, [2.0; 3]);
            Ok(())
        })
    };
    let let_go = async {
        held.hits().reached(PASSES).await;
        drop(held);
        Ok(())
    };
    try_join(try_join_all((0..PASSES).map(pass)), let_go).await.map(drop)
}
