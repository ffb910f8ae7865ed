//! Building an optimizer on several owners, and what its steps do and refuse.

use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{Either, select};
use gradwire_autograd::Engine;
use gradwire_autograd::candle::candle_core::{self, DType, Device, Tensor};
use gradwire_autograd::candle::{Candle, WorkerExt};
use gradwire_autograd::nn::{Linear, Model, RemoteModule};
use gradwire_autograd::optim::{
    self, Adam, DistributedOptimizer, Float, Rule, Schedule, Sgd, Update,
};
use gradwire_core::wire::Packed;
use gradwire_core::{ErrorKind, Failure, RemoteFn, block_on, join_all};
use serde::{Deserialize, Serialize};

use super::team::{Placed, Team, matrix, references, scaling, vector};
use crate::harness::{Case, Counter, Fault, Frames, Gate, Outcome, Rig, case, fails_with, within};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(each_owner_updates_its_share_in_place, "OPT-1", "OPT-2"),
        case!(a_large_share_is_updated_before_the_step_returns, "OPT-2").once(),
        case!(frozen_and_unused_weights_stay, "OPT-3"),
        case!(building_fails_with_an_owners_error, "OPT-4"),
        case!(a_failed_step_waits_for_every_owner, "OPT-5"),
        case!(a_step_in_a_closed_context_is_refused, "OPT-6"),
        case!(steps_on_one_owner_never_overlap, "OPT-7"),
        case!(a_step_waits_for_no_message, "OPT-2", "CALL-8").with_faults(),
    ]
}

// A rule travels as plain data, so these are how a case, alone in its process, watches one.
static ENTERED: LazyLock<Counter> = LazyLock::new(Counter::new);
static RELEASED: LazyLock<Gate> = LazyLock::new(Gate::new);
static UPDATING: AtomicBool = AtomicBool::new(false);

/// A user's rule: descent at rate 1 on a weight's first two elements, with a twist.
#[derive(Clone, Copy, Serialize, Deserialize)]
enum Odd {
    Unbuildable,
    /// It fails on a weight of one element, and waits to be released on any other.
    FailsOrWaits,
    /// It fails if another update is under way.
    Jealous,
}

impl Rule for Odd {
    const NAME: &'static str = "odd";

    fn learning_rate(&self) -> f64 {
        1.0
    }

    fn check(&self) -> Result<(), Failure> {
        if matches!(self, Self::Unbuildable) { Err("this rule declines".into()) } else { Ok(()) }
    }

    fn update<F: Float>(&self, update: Update<'_, '_, F>) -> Result<(), Failure> {
        if let Self::FailsOrWaits = self {
            ENTERED.add();
            if update.weights.len() == 1 {
                return Err("too short".into());
            }
            block_on(RELEASED.opened());
        } else if UPDATING.swap(true, SeqCst) {
            return Err("two updates overlap".into());
        } else {
            // This only makes an overlap likely, if one is possible.
            std::thread::sleep(Duration::from_micros(200));
            UPDATING.store(false, SeqCst);
        }
        let pairs = update.weights.iter_mut().zip(update.gradients);
        pairs.take(2).for_each(|(weight, &gradient)| *weight -= gradient);
        Ok(())
    }
}

/// Enough elements that their update leaves the executor, where a rule may not wait.
fn large() -> candle_core::Result<Tensor> {
    Tensor::ones((1 << 20) + 1, DType::F32, &Device::Cpu)
}

async fn pair(team: &Team, owner: u32, name: &str) -> Outcome<Placed> {
    team.place(owner, scaling(name, &vector(&[1.0, 2.0]))?).await
}

async fn each_owner_updates_its_share_in_place(rig: &Rig) -> Outcome {
    let team = Team::new(rig, 3).await?;
    let mut models = Vec::new();
    for owner in [0, 1, 1, 2] {
        models.push(pair(&team, owner, "pair").await?);
    }
    let models = Vec::from_iter(&models);
    let given_twice = [&models[..], &models[1..2]].concat();
    let optimizer = team.optimizer(&given_twice, Sgd::new(0.5).momentum(0.5)).await?;
    for expected in [[0.0, 0.0], [-1.5, -3.0]] {
        team.step(&optimizer, &models, &vector(&[2.0, 4.0])).await?;
        models.iter().for_each(|model| assert_eq!(model.values(), expected));
    }
    let traffic = team.driver().snapshot().traffic;
    for (function, calls) in [("gradwire.optim.sgd", 1), ("gradwire.optim.step", 2)] {
        let made = traffic.iter().filter(|traffic| traffic.function == function);
        assert_eq!(Vec::from_iter(made.map(|traffic| traffic.calls)), [calls; 3], "{function}");
    }
    Ok(())
}

async fn a_large_share_is_updated_before_the_step_returns(rig: &Rig) -> Outcome {
    let team = Team::new(rig, 2).await?;
    let b = team.place(1, scaling("b", &large()?)?).await?;
    let optimizer = team.optimizer(&[&b], Sgd::new(0.25)).await?;
    team.step(&optimizer, &[&b], &large()?).await?;
    assert!(b.values().iter().all(|&value| value == 0.75));
    let traffic = team.driver().snapshot().traffic;
    let own = traffic.iter().filter(|traffic| traffic.function.starts_with("gradwire.optim"));
    let moved: u64 = own.map(|traffic| traffic.bytes_sent + traffic.bytes_received).sum();
    assert!((1..1024).contains(&moved), "the optimizer moved {moved} bytes");
    Ok(())
}

async fn frozen_and_unused_weights_stay(rig: &Rig) -> Outcome {
    let team = Team::new(rig, 4).await?;
    let (used, unused) = (pair(&team, 1, "used").await?, pair(&team, 1, "unused").await?);
    let (frozen, untouched) = (pair(&team, 2, "frozen").await?, pair(&team, 3, "untouched").await?);
    frozen.module.set_frozen(true).await?;
    // Weight decay would show an update that had a gradient of zero.
    let rule = Sgd::new(0.5).weight_decay(1.0);
    let optimizer = team.optimizer(&[&used, &unused, &frozen, &untouched], rule).await?;
    team.step(&optimizer, &[&used, &frozen], &vector(&[1.0, 4.0])).await?;
    assert_eq!(used.values(), [0.0, -1.0]);
    for model in [&unused, &frozen, &untouched] {
        assert_eq!(model.values(), [1.0, 2.0]);
    }
    frozen.module.set_frozen(false).await?;
    team.step(&optimizer, &[&frozen], &vector(&[1.0, 4.0])).await?;
    assert_eq!(frozen.values(), [0.0, -1.0]);
    assert!(!rig.logs().contains("no gradient has reached"));
    Ok(())
}

async fn building_fails_with_an_owners_error(rig: &Rig) -> Outcome {
    let only_b = |rank, builder| if rank == 1 { optim::serve::<Odd>(builder) } else { builder };
    let team = Team::with(rig, 3, only_b).await?;
    let (b, c) = (pair(&team, 1, "b").await?, pair(&team, 2, "c").await?);
    let failure =
        |built: gradwire_core::Result<DistributedOptimizer>| built.unwrap_err().to_string();
    for (failure, cause) in [
        (failure(team.optimizer(&[&b, &c], Sgd::new(-1.0)).await), "learning rate is -1"),
        (failure(team.optimizer(&[&b, &c], Adam::new(0.1).betas(1.0, 0.9)).await), "first beta"),
        (failure(team.optimizer(&[&b, &c], Sgd::new(0.1).nesterov(true)).await), "Nesterov"),
        (failure(team.optimizer(&[&b], Odd::Unbuildable).await), "this rule declines"),
        (failure(team.optimizer(&[&b, &c], Odd::Jealous).await), "no function \"odd\""),
        (failure(team.optimizer(&[], Sgd::new(0.1)).await), "at least one weight"),
    ] {
        assert!(failure.contains(cause), "{failure}");
    }
    Ok(())
}

async fn a_failed_step_waits_for_every_owner(rig: &Rig) -> Outcome {
    let team = Team::with(rig, 3, |_, builder| optim::serve::<Odd>(builder)).await?;
    let b = team.place(1, scaling("b", &vector(&[1.0]))?).await?;
    // Only the first element of the large weight counts, which keeps its tensors off the wire.
    let first = Model::build("c", 0, |weights| {
        let weight = weights.insert("weight", &large()?)?;
        Ok(move |x: &Tensor| x * weight.tensor().narrow(0, 0, 1)?)
    });
    let c = team.place(2, first?).await?;
    let (models, input) = ([&b, &c], vector(&[3.0]));
    let optimizer = team.optimizer(&models, Odd::FailsOrWaits).await?;
    let mut step = Box::pin(team.step(&optimizer, &models, &input));
    let both_began = Box::pin(ENTERED.reached(2));
    let began = select(step.as_mut(), both_began).await;
    assert!(matches!(began, Either::Right(_)), "the step ended early");
    drop(began);
    let early = within(Duration::from_millis(20), step.as_mut()).await;
    RELEASED.open();
    assert!(early.is_none(), "the step ended while an owner was at work");
    fails_with(step.await, ErrorKind::Failed, &["too short", "b.weight"]);
    assert_eq!(b.values(), [1.0]);
    assert_eq!(c.weights[0].tensor().narrow(0, 0, 2)?.to_vec1::<f32>()?, [-2.0, 1.0]);
    Ok(())
}

async fn a_step_in_a_closed_context_is_refused(rig: &Rig) -> Outcome {
    let team = Team::new(rig, 2).await?;
    let b = pair(&team, 1, "b").await?;
    let optimizer = team.optimizer(&[&b], Sgd::new(1.0)).await?;
    let closed = team.driver().autograd(async |context| {
        context.backward(&b.module.forward(&vector(&[1.0, 1.0])).await?.sum_all()?).await?;
        let step = optimizer.clone().schedule(Schedule::cosine(0, 0.0)).step(&context).await;
        fails_with(step, ErrorKind::Invalid, &["schedule's length"]);
        Ok(context)
    });
    let closed = closed.await?;
    for optimizer in [optimizer.clone(), optimizer.clip_norm(1.0)] {
        fails_with(optimizer.step(&closed).await, ErrorKind::Stale, &[&closed.id().to_string()]);
    }
    assert_eq!(b.values(), [1.0, 2.0]);
    Ok(())
}

async fn steps_on_one_owner_never_overlap(rig: &Rig) -> Outcome {
    const STEPS: usize = 6;
    const TRAIN: RemoteFn<(RemoteModule, DistributedOptimizer), ()> = RemoteFn::new("train");
    let team = Team::with(rig, 4, |_, builder| {
        optim::serve::<Odd>(builder).serve(TRAIN, |call, (module, optimizer)| async move {
            let ones = matrix(1, 2, 0).ones_like()?;
            for _ in 0..STEPS {
                let step = call.worker().autograd(async |context| {
                    context.backward(&module.forward(&ones).await?.sum_all()?).await?;
                    Ok(optimizer.step(context).await?)
                });
                step.await?;
            }
            Ok(())
        })
    });
    let team = team.await?;
    let zeros = Model::build("server", 0, |weights| {
        weights.insert("weight", &matrix(1, 2, 0).zeros_like()?)?;
        weights.insert("bias", &vector(&[0.0]))?;
        Linear::new(weights, 2, 1)
    });
    let server = team.place(1, zeros?).await?;
    let mut trainers = Vec::new();
    // Each has an optimizer of its own, so only the owner can keep their steps apart.
    for trainer in [0u32, 2, 3] {
        let weights = references(&[&server]).await?;
        let optimizer = DistributedOptimizer::new(team.driver(), weights, Odd::Jealous).await?;
        trainers.push((trainer, (server.module.clone(), optimizer)));
    }
    let train = |(trainer, job): (u32, _)| team.driver().call(trainer, TRAIN, job);
    join_all(trainers.into_iter().map(train)).await?;
    assert_eq!(server.values(), [-3.0 * STEPS as f64; 3]);
    Ok(())
}

/// The second worker sends views too, although only the first knows the optimizer.
async fn a_step_waits_for_no_message(rig: &Rig) -> Outcome {
    const VIEW: RemoteFn<(), Tensor> = RemoteFn::new("view");
    const FIRST: RemoteFn<Tensor, f32> = RemoteFn::new("first").control();
    let first = |tensor: &Tensor| tensor.get(0)?.to_scalar::<f32>();
    let model = scaling("a", &large()?)?;
    let view = model.parameters()[0].tensor().detach();
    let team = Team::with(rig, 2, |_, builder| {
        let view = view.clone();
        // The stall below keeps heartbeats back too.
        (builder.silence_limit(Duration::from_secs(3600)))
            .serve_blocking(VIEW, move |_, ()| Ok(view.clone()))
            .serve(FIRST, move |_, tensor| async move { Ok(first(&tensor)?) })
    });
    let team = team.await?;
    let (a, b, model) = (&team.workers[0], &team.workers[1], team.place(0, model).await?);

    let stalled = rig.faults().on("b", Frames::Chunks, Fault::Stall, 1);
    let reply = a.call("b", VIEW, ());
    stalled.hits().reached(1).await;
    let (call, packed) = (b.call("a", FIRST, view.clone()), Packed::new(&view)?);
    let mut gather = Box::pin(a.all_gather(view.clone(), None));
    assert!(gather.as_mut().now_or_never().is_none());
    assert!(!Candle::is_lent(&view), "a message has locked the weight");

    let optimizer = team.optimizer(&[&model], Sgd::new(0.25)).await?;
    team.step(&optimizer, &[&model], &large()?).await?;
    drop(stalled);
    b.all_gather(view.clone(), None).await?;
    let gathered = gather.await?;
    let before = [first(&reply.await?)?, call.await?, first(&packed.unpack()?)?];
    assert_eq!(before, [1.0; 3]);
    assert_eq!([first(&gathered["a"])?, first(&gathered["b"])?], [1.0, 0.75]);
    Ok(())
}
