//! An engine may use the context from its methods, panic in them, and recurse deeply in destructors.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::hint::black_box;
use std::panic::resume_unwind;
use std::slice::from_ref;
use std::sync::Arc;

use futures_util::future::select;
use gradwire_autograd::{Context, Graph};
use gradwire_core::{Error, Worker};
use parking_lot::Mutex;

use super::lab::{Lab, Site};
use super::math::Val;
use super::passes::nested_residual;
use super::watched::{Act, Watched, Watching, watch};
use crate::cases::probe::count;
use crate::harness::{Case, Counter, Fault, Outcome, Rig, case, eventually};

const ACTS: [Act; 10] = [
    Act::Id,
    Act::Role,
    Act::Unit,
    Act::Trace,
    Act::Backward,
    Act::Accumulate,
    Act::Discard,
    Act::Clone,
    Act::Drop,
    Act::DropDecoded,
];

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(engine_may_use_the_context_from_any_method, "GRAD-38"),
        case!(pass_may_run_while_another_adds_a_gradient, "GRAD-38"),
        case!(engines_panic_fails_only_its_own_call_or_pass, "GRAD-26", "GRAD-27"),
        case!(destructors_have_a_large_stack_however_a_context_ends, "GRAD-34").with_faults(),
    ]
}

/// It needs discovery and a sweep that waits, on "a" and on "b". `freed` goes up when its graph is dropped.
async fn forward(site: Site<Watched>, freed: &Counter) -> Outcome<Val<Watched>> {
    let guard = freed.on_drop();
    let hidden = nested_residual(site.clone()).await?.on_backward(move || {
        let _held = &guard;
        Ok(())
    });
    let [further] = site.call("c", [&hidden], async |_, [x]| Ok([x.tanh()])).await?;
    Ok(further + hidden)
}

async fn two_passes(context: &Context<Watched>, loss: &Val<Watched>) -> Outcome {
    context.backward_with(from_ref(loss.tensor()), Graph::Keep).await?;
    Ok(context.backward(loss.tensor()).await?)
}

/// Under a lock of the context, the method would wait for ever.
async fn engine_may_use_the_context_from_any_method(rig: &Rig) -> Outcome {
    let (lab, seen) = (Lab::<Watched>::new(rig, 3).await?, Arc::new(Mutex::new(BTreeSet::new())));
    let expected = lab.expect(&forward(lab.local_site("a"), &Counter::new()).await?)?;
    let watching = lab.open("a", async |site, context| {
        let workers: Vec<_> = lab.workers.iter().map(Worker::non_owning).collect();
        let (id, seen) = (context.id(), seen.clone());
        let watching = watch(move |act| {
            for worker in &workers {
                // It may not have come yet, or have closed.
                let _ = Context::<Watched>::find(worker, id).and_then(|found| found.report());
            }
            seen.lock().insert(act);
        });
        two_passes(&context, &forward(site.clone(), &Counter::new()).await?).await?;
        lab.compare(id, &expected, 2.0)?;
        assert!(context.take_gradient(site.parameter("x").tensor())?.is_some());
        Ok(watching)
    });
    let _watching = watching.await?;
    lab.sync().await?;
    assert!(ACTS.iter().all(|act| seen.lock().contains(act)), "{seen:?}");
    Ok(())
}

async fn pass_may_run_while_another_adds_a_gradient(rig: &Rig) -> Outcome {
    let lab = Lab::<Watched>::new(rig, 1).await?;
    let (site, sums) = (lab.site("a"), Counter::new());
    let loss = site.layer("w", &site.parameter("x")).sum();
    let expected = lab.expect(&loss)?;
    Ok(Context::<Watched>::open_blocking(lab.worker("a"), |context| {
        context.backward_blocking(loss.tensor())?;
        let (inner, again) = (context.clone(), Arc::new(loss.clone()));
        let _watching = watch(move |act| {
            if act == Act::Accumulate && sums.add() == 1 {
                inner.backward_blocking(again.tensor()).expect("the inner pass succeeds");
            }
        });
        context.backward_blocking(loss.tensor())?;
        lab.compare(context.id(), &expected, 3.0)
    })?)
}

/// Panics in the `nth` `act` from now on. `acts` counts them.
fn panic_at(act: Act, nth: usize, acts: &Counter) -> Watching {
    let acts = acts.clone();
    watch(move |seen| {
        if seen == act && acts.add() == nth {
            // Not `panic!`, whose hook may spend long on a backtrace.
            resume_unwind(Box::new("on purpose"));
        }
    })
}

/// Each call that a step makes of the engine panics in turn.
async fn engines_panic_fails_only_its_own_call_or_pass(rig: &Rig) -> Outcome {
    let lab = Lab::<Watched>::new(rig, 3).await?;
    let expected = lab.expect(&forward(lab.local_site("a"), &Counter::new()).await?)?;
    for act in ACTS {
        let mut failures = 0;
        for nth in 1.. {
            let (acts, freed) = (Counter::new(), Counter::new());
            let step = lab.open("a", async |site, context| {
                // The forward pass clones and drops tensors in the case's own code too.
                let early = !matches!(act, Act::Clone | Act::Drop | Act::DropDecoded);
                let watching = early.then(|| panic_at(act, nth, &acts));
                let loss = forward(site, &freed).await?;
                let watching = watching.unwrap_or_else(|| panic_at(act, nth, &acts));
                let outcome = two_passes(&context, &loss).await;
                drop(watching);
                outcome?;
                lab.compare(context.id(), &expected, 2.0)
            });
            if let Err(error) = step.await.map_err(Error::from) {
                assert!(error.to_string().contains("on purpose"), "{act:?} {nth}: {error}");
                failures += 1;
            }
            lab.sync().await?;
            let passes: u64 = lab.workers.iter().map(|one| count(one, "backward_passes")).sum();
            assert_eq!((lab.contexts(), passes), (vec![0; 3], 0), "{act:?} {nth}");
            freed.reached(1).await;
            if acts.get() < nth {
                break;
            }
        }
        // What a context lets go of belongs to no call.
        assert_eq!(failures > 0, act != Act::Discard, "{act:?}");
    }
    lab.check(nested_residual).await.map(drop)
}

/// Needs more stack than any thread has.
fn recurse(depth: usize) {
    let frame = black_box([0u8; 64 << 10]);
    if depth < 512 {
        recurse(depth + 1);
    }
    black_box(&frame);
}

async fn destructors_have_a_large_stack_however_a_context_ends(rig: &Rig) -> Outcome {
    thread_local! {
        /// The case's own tensors are dropped on its own stack.
        static IS_EXEMPT: Cell<bool> = const { Cell::new(false) };
    }
    for stopped in [None, Some("a"), Some("b")] {
        let (lab, drops) = (Lab::<Watched>::new(rig, 3).await?, Counter::new());
        let watching = lab.open("a", async |site, context| {
            // One pass leaves gradients, and the next waits on "b" until it fails.
            let loss = nested_residual(site).await?;
            context.backward_with(from_ref(loss.tensor()), Graph::Keep).await?;
            let held = rig.faults().on_request("b", "gradwire.grad.backward", Fault::Hold, 1);
            let (pass, is_held) =
                (Box::pin(context.backward(loss.tensor())), Box::pin(held.hits().reached(1)));
            let waiting = select(pass, is_held).await;
            let drops = drops.clone();
            let watching = watch(move |act| {
                if act == Act::Drop && !IS_EXEMPT.get() {
                    recurse(0);
                    drops.add();
                }
            });
            stopped.inspect(|name| lab.worker(name).stop());
            drop(waiting);
            IS_EXEMPT.set(true);
            drop(loss);
            IS_EXEMPT.set(false);
            Ok((watching, held))
        });
        // The gradient stays held for as long, since the engine drops its seeds where it runs.
        let _watching_and_held = watching.await?;
        // Each worker has an edge and a gradient, at least.
        drops.reached(6).await;
        let passes = || lab.workers.iter().map(|one| count(one, "backward_passes")).sum::<u64>();
        eventually("all is freed", || lab.contexts() == [0; 3] && passes() == 0).await?;
    }
    Ok(())
}
