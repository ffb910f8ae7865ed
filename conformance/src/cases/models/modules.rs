//! Modules on other workers, and several trainers on one.

use std::slice;

use gradwire_autograd::candle::candle_core::{self, Tensor, Var};
use gradwire_autograd::candle::{self, Context, WorkerExt, candle_nn};
use gradwire_autograd::nn::{LayerNorm, Linear, Model, Module, ModuleT, RemoteModule};
use gradwire_autograd::optim::{DistributedOptimizer, LocalOptimizer, Sgd};
use gradwire_core::{ErrorKind, RRef, RemoteFn, Result, Worker};

use super::team::{Placed, Team, assert_close, dense, flat, matrix, scaling, values, vector};
use crate::harness::{Case, Outcome, Rig, case, fails_with};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(an_ordinary_module_trains_through_its_handle, "OPT-8"),
        case!(a_module_that_cannot_be_built_or_run_says_why, "OPT-8"),
        case!(a_blocking_module_may_call_another, "OPT-8"),
        case!(blocking_passes_and_steps_are_refused_on_the_executor, "OPT-8"),
        case!(a_cut_graph_is_warned_of_once, "OPT-8").once(),
        case!(handles_on_other_workers_drive_the_same_module, "OPT-9"),
        case!(shipped_layers_give_the_gradients_of_the_weights_they_saw, "OPT-10"),
        case!(other_modules_refuse_unless_they_are_lock_free, "OPT-10"),
        case!(a_module_that_recomputes_refuses_too, "OPT-10").once(),
    ]
}

/// Stock layers, one of which behaves differently in training.
struct Stock(candle_nn::Linear, candle_nn::BatchNorm);

impl ModuleT for Stock {
    fn forward_t(&self, x: &Tensor, train: bool) -> candle_core::Result<Tensor> {
        self.1.forward_t(&self.0.forward(x)?.tanh()?, train)
    }
}

const STOCK: RemoteFn<usize, Model> = RemoteFn::opaque("stock");

fn stock(width: usize) -> candle_core::Result<Model> {
    if width == 0 {
        candle_core::bail!("a stock module needs a width")
    }
    Model::build("stock", 3, |weights| {
        let builder = weights.var_builder();
        let norm = candle_nn::batch_norm(width, 1e-5, builder.pp("norm"))?;
        Ok(Stock(candle_nn::linear(3, width, builder.pp("linear"))?, norm))
    })
}

async fn stock_owners(rig: &Rig) -> Outcome<[Worker; 2]> {
    rig.workers(|builder| {
        candle::install(builder).serve_blocking(STOCK, |_, width| Ok(stock(width)?))
    })
    .await
}

async fn an_ordinary_module_trains_through_its_handle(rig: &Rig) -> Outcome {
    let [a, _b] = stock_owners(rig).await?;
    let (remote, local) = (RemoteModule::new(&a, "b", STOCK, 2)?, stock(2)?);
    let parameters = remote.parameters().await?;
    assert!(parameters.iter().all(|parameter| parameter.owner().name() == "b"));
    let names = Vec::from_iter(remote.named_parameters().await?.into_keys());
    assert_eq!((parameters.len(), names.len(), &*names[0]), (6, 6, "stock.linear.bias"));

    let x = Var::from_tensor(&matrix(4, 3, 0))?;
    let loss = |y: Tensor| (y - matrix(4, 2, 1))?.sqr()?.mean_all();
    let expected = loss(local.forward(&x)?)?.backward()?;
    LocalOptimizer::new(local.parameters(), Sgd::new(0.5))?.step(&expected)?;
    let optimizer = DistributedOptimizer::new(&a, parameters, Sgd::new(0.5)).await?;
    let gradient = a.autograd_blocking(|context| {
        context.backward_blocking(&loss(remote.forward(&x).wait()?)?)?;
        optimizer.step_blocking(&context)?;
        Ok(context.gradient(&x)?.ok_or("the input has no gradient")?.to_dense()?)
    })?;
    assert_close("the input's gradient", &flat(&gradient), &flat(expected.get(&x).unwrap()), 1e-6);
    let trained = Vec::from_iter(remote.values().await?.values().flat_map(flat));
    assert_close("the weights", &trained, &values(&local.parameters()), 1e-6);

    let mut outputs = Vec::new();
    for training in [false, true] {
        remote.set_training(training).await?;
        local.set_training(training);
        let output = flat(&remote.forward(&x).await?);
        assert_close("the output", &output, &flat(&local.forward(&x)?), 1e-5);
        outputs.push(output);
    }
    assert_ne!(outputs[0], outputs[1]);
    assert!(!rig.logs().contains("no gradient has reached"));
    Ok(())
}

async fn blocking_passes_and_steps_are_refused_on_the_executor(rig: &Rig) -> Outcome {
    let [a, _b] = stock_owners(rig).await?;
    let module = RemoteModule::new(&a, "b", STOCK, 2)?;
    let optimizer =
        DistributedOptimizer::new(&a, module.parameters().await?, Sgd::new(0.5)).await?;
    let outcomes = a.autograd(async |context| {
        let loss = module.forward(&matrix(4, 3, 0)).await?.sum_all()?;
        let task = async move {
            Ok([context.backward_blocking(&loss), optimizer.step_blocking(&context)])
        };
        Ok(a.spawn(task).await?)
    });
    for outcome in outcomes.await? {
        fails_with(outcome, ErrorKind::Invalid, &["would stall the executor"]);
    }
    Ok(())
}

async fn a_module_that_cannot_be_built_or_run_says_why(rig: &Rig) -> Outcome {
    let [a, _b] = stock_owners(rig).await?;
    let failure =
        RemoteModule::new(&a, "b", STOCK, 0)?.forward(&matrix(4, 3, 0)).await.unwrap_err();
    assert!(failure.to_string().contains("needs a width"), "{failure}");
    let module = RemoteModule::new(&a, "b", STOCK, 2)?;
    fails_with(module.forward(&matrix(4, 5, 0)).await, ErrorKind::Failed, &["shape mismatch"]);
    assert_eq!(module.forward(&matrix(4, 3, 0)).await?.dims(), [4, 2]);
    Ok(())
}

async fn a_blocking_module_may_call_another(rig: &Rig) -> Outcome {
    const WRAP: RemoteFn<RemoteModule, Model> = RemoteFn::opaque("wrap");
    let team = Team::with(rig, 3, |_, builder| {
        builder.serve_blocking(WRAP, |_, inner| {
            let doubled =
                move |x: &Tensor| inner.forward(x).wait().map_err(candle_core::Error::msg)? * 2.0;
            Ok(Model::build("outer", 0, |_| Ok(doubled))?.blocking())
        })
    });
    let team = team.await?;
    let inner = team.place(2, scaling("inner", &vector(&[1.0]))?).await?;
    let module = RemoteModule::new(team.driver(), "b", WRAP, inner.module.clone())?;
    let optimizer = team.optimizer(&[&inner], Sgd::new(1.0)).await?;
    team.step(&optimizer, &[&Placed { module, weights: vec![] }], &vector(&[3.0])).await?;
    assert_eq!(inner.values(), [-5.0]);
    Ok(())
}

async fn a_cut_graph_is_warned_of_once(rig: &Rig) -> Outcome {
    let team = Team::new(rig, 2).await?;
    let model = Model::build("cut", 0, |weights| {
        let before = Linear::without_bias(&weights.pp("before"), 3, 3)?;
        let after = Linear::without_bias(&weights.pp("after"), 3, 1)?;
        Ok(move |x: &Tensor| after.forward(&candle_nn::ops::softmax_last_dim(&before.forward(x)?)?))
    });
    let b = team.place(1, model?).await?;
    let optimizer = team.optimizer(&[&b], Sgd::new(0.1)).await?;
    for _ in 0..3 {
        team.step(&optimizer, &[&b], &matrix(2, 3, 0)).await?;
    }
    let logs = rig.logs();
    assert_eq!(logs.matches("no gradient has reached").count(), 1, "{logs}");
    assert!(logs.contains("no gradient has reached [\"cut.before.weight\"]"), "{logs}");
    Ok(())
}

async fn handles_on_other_workers_drive_the_same_module(rig: &Rig) -> Outcome {
    const TRAIN: RemoteFn<RemoteModule, ()> = RemoteFn::new("train");
    const RUN: RemoteFn<RRef<Model>, Tensor> = RemoteFn::new("run");
    let team = Team::with(rig, 3, |_, builder| {
        builder
            .serve(TRAIN, |call, module| async move {
                let (worker, weights) = (call.worker(), module.parameters().await?);
                let optimizer = DistributedOptimizer::new(worker, weights, Sgd::new(0.1)).await?;
                Ok(train(worker, &module, &optimizer, &matrix(1, 64, 0)).await?)
            })
            .serve(RUN, |_, model| async move {
                Ok(RemoteModule::from(model).forward(&matrix(1, 64, 0)).await?)
            })
    });
    let team = team.await?;
    let (a, b) = (team.driver(), team.place(1, dense("b", 64, 64)?).await?);
    let output =
        async || Ok::<_, gradwire_core::Error>(flat(&b.module.forward(&matrix(1, 64, 0)).await?));
    let before = output().await?;
    a.call("c", TRAIN, b.module.clone()).await?;
    let after = output().await?;
    assert_ne!(before, after);
    assert_eq!(flat(&a.call("c", RUN, b.module.reference().clone()).await?), after);
    let traffic = team.workers.iter().flat_map(|worker| worker.snapshot().traffic);
    let own = traffic.filter(|traffic| !traffic.function.starts_with("gradwire.group"));
    let moved: u64 = own.map(|traffic| traffic.bytes_sent + traffic.bytes_received).sum();
    assert!(moved < 64 * 64 * 4, "{moved} bytes have moved, which is room for the weights");
    Ok(())
}

async fn train(
    worker: &Worker,
    module: &RemoteModule,
    optimizer: &DistributedOptimizer,
    input: &Tensor,
) -> Result<()> {
    let step = worker.autograd(async |context| {
        context.backward(&module.forward(input).await?.sqr()?.sum_all()?).await?;
        Ok(optimizer.step(context).await?)
    });
    step.await
}

/// A runs `model` forward on B, C steps it, and A runs backward. It gives the gradients of the input
/// and of each weight.
async fn interrupted(rig: &Rig, model: Model, x: &Var) -> Outcome<Result<Vec<f64>>> {
    const STEP: RemoteFn<(RemoteModule, DistributedOptimizer), ()> = RemoteFn::new("step");
    let team = Team::with(rig, 3, |_, builder| {
        builder.serve(STEP, |call, (module, optimizer)| async move {
            Ok(train(call.worker(), &module, &optimizer, &matrix(2, 3, 5)).await?)
        })
    });
    let team = team.await?;
    let (a, b) = (team.driver(), team.place(1, model).await?);
    let (before, optimizer) = (b.values(), team.optimizer(&[&b], Sgd::new(0.5)).await?);
    // It runs on another thread, so that the call does not carry the context.
    let step = || a.call_blocking("c", STEP, (b.module.clone(), optimizer.clone()));
    Ok(a.autograd_blocking(|context| {
        let loss = b.module.forward(x).wait()?.sqr()?.sum_all()?;
        std::thread::scope(|scope| scope.spawn(step).join()).expect("the step does not panic")?;
        assert_ne!(b.values(), before);
        context.backward_blocking(&loss)?;
        let on_b = Context::find(&team.workers[1], context.id())?;
        let mut gradients = vec![context.gradient(x)?];
        for weight in &b.weights {
            gradients.push(on_b.gradient(weight.tensor())?);
        }
        let dense = gradients.into_iter().flatten().map(|gradient| gradient.to_dense());
        Ok(dense.collect::<candle_core::Result<Vec<_>>>()?.iter().flat_map(flat).collect())
    }))
}

async fn shipped_layers_give_the_gradients_of_the_weights_they_saw(rig: &Rig) -> Outcome {
    let model = || {
        Model::build("shipped", 0, |weights| {
            let first = Linear::new(&weights.pp("first"), 3, 4)?;
            let norm = LayerNorm::new(&weights.pp("norm"), 4, 1e-5)?;
            let last = Linear::without_bias(&weights.pp("last"), 4, 2)?;
            Ok(move |x: &Tensor| x.apply(&first)?.apply(&norm)?.apply(&last))
        })
    };
    let (local, x) = (model()?, Var::from_tensor(&matrix(2, 3, 0))?);
    let store = local.forward(&x)?.sqr()?.sum_all()?.backward()?;
    let weights = Vec::from_iter(local.parameters().iter().map(|weight| weight.tensor().clone()));
    let variables = [slice::from_ref(x.as_tensor()), &weights].concat();
    let expected = Vec::from_iter(variables.iter().flat_map(|own| flat(store.get(own).unwrap())));
    assert_close("the gradients", &interrupted(rig, model()?, &x).await??, &expected, 1e-6);
    Ok(())
}

async fn other_modules_refuse_unless_they_are_lock_free(rig: &Rig) -> Outcome {
    let model =
        || Model::build("stock", 0, |weights| candle_nn::linear(3, 2, weights.var_builder()));
    let x = Var::from_tensor(&matrix(2, 3, 0))?;
    let refused = interrupted(rig, model()?, &x).await?;
    fails_with(refused, ErrorKind::Stale, &["updated in place", "lock-free"]);
    assert_eq!(interrupted(rig, model()?.lock_free(), &x).await??.len(), 6 + 2 + 6);
    Ok(())
}

async fn a_module_that_recomputes_refuses_too(rig: &Rig) -> Outcome {
    let (model, x) = (dense("line", 3, 2)?.recompute(), Var::from_tensor(&matrix(2, 3, 0))?);
    let refused = interrupted(rig, model, &x).await?.unwrap_err().to_string();
    assert!(refused.contains("was updated before its forward pass"), "{refused}");
    Ok(())
}
