//! Forward passes that are to give no gradients.

use gradwire_autograd::candle::candle_core::Tensor;
use gradwire_autograd::candle::{Context, WorkerExt, candle_nn};
use gradwire_autograd::nn::{Batch, MeanSquaredError, Model, Pipeline, RemoteModule};
use gradwire_autograd::{is_grad_enabled, no_grad};
use gradwire_core::{ErrorKind, RemoteFn};

use super::team::{Team, assert_close, dense, flat, gradients_alone, matrix};
use crate::harness::{Case, Outcome, Rig, case, fails_with};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(the_scope_without_gradients_follows_calls_and_tasks, "OPT-19"),
        case!(no_backward_pass_enters_a_frozen_stage, "OPT-20"),
        case!(a_constant_loss_is_refused_unless_all_is_frozen, "OPT-20").once(),
        case!(evaluation_mode_alone_gives_gradients, "OPT-20").once(),
    ]
}

async fn the_scope_without_gradients_follows_calls_and_tasks(rig: &Rig) -> Outcome {
    /// Runs the module from a task, and gives what tells that gradients are on.
    const RELAY: RemoteFn<(RemoteModule, Tensor), [bool; 5]> = RemoteFn::new("relay");
    let team = Team::with(rig, 3, |_, builder| {
        builder.serve(RELAY, |call, (module, x)| async move {
            let (worker, is_tracked) = (call.worker(), x.track_op());
            let y = worker.spawn(async move { Ok(module.forward(&x).await?) }).await?;
            let on_pool = worker.spawn_blocking(|| Ok(is_grad_enabled())).await?;
            let in_context = Context::current(worker).is_some();
            Ok([is_grad_enabled(), on_pool, in_context, is_tracked, y.track_op()])
        })
    });
    let team = team.await?;
    let (module, x) = (team.place(2, dense("far", 3, 2)?).await?.module, matrix(1, 3, 0));
    let x = dense("near", 3, 3)?.forward(&x)?;
    let relay = async || team.driver().call(1, RELAY, (module.clone(), x.clone())).await;
    let step = team.driver().autograd(async |_| Ok([no_grad(relay).await?, relay().await?]));
    assert_eq!(step.await?, [[false; 5], [true; 5]]);

    // What a module keeps from one call to the next, as a cache of keys, holds no graph.
    let inner = dense("cached", 3, 3)?;
    let probe = move |x: &Tensor| Tensor::new(u8::from(inner.forward(x)?.track_op()), x.device());
    let probe = team.place(2, Model::build("probe", 0, |_| Ok(probe))?).await?.module;
    assert_eq!(flat(&no_grad(|| probe.forward(&x)).await?), [0.0]);
    assert_eq!(flat(&probe.forward(&x).await?), [1.0]);
    Ok(())
}

async fn no_backward_pass_enters_a_frozen_stage(rig: &Rig) -> Outcome {
    // candle has no gradient for windows that overlap.
    let pooled = |x: Tensor| x.reshape((2, 1, 5, 5))?.max_pool2d_with_stride(3, 2)?.flatten_from(1);
    let candles = || {
        Model::build("body", 0, |weights| {
            let linear = candle_nn::linear(3, 25, weights.frozen_var_builder())?;
            Ok(move |x: &Tensor| pooled(x.apply(&linear)?))
        })
    };
    let ours = || {
        let body = dense("body", 3, 25)?;
        body.parameters().iter().for_each(|weight| weight.set_frozen(true));
        Model::build("outer", 0, |_| Ok(move |x: &Tensor| pooled(body.forward(x)?)))
    };
    let (team, x, target) = (Team::new(rig, 3).await?, matrix(2, 3, 0), matrix(2, 1, 1));
    for (body, local) in [(candles()?, candles()?), (ours()?, ours()?)] {
        let local = [local, dense("head", 4, 1)?];
        let loss = (local[1].forward(&local[0].forward(&x)?)? - &target)?.sqr()?.mean_all()?;
        let pipeline = team.chain([body, dense("head", 4, 1)?]).await?;
        let batch = Batch::new().input("input", &x).target(&target);
        let (_, gradients) = team.learn(&pipeline, &[batch], &MeanSquaredError).await?;
        assert_eq!(gradients.len(), 5);
        assert_close("the gradients", &gradients, &gradients_alone(&local[1..], &loss)?, 1e-6);
    }
    Ok(())
}

async fn a_constant_loss_is_refused_unless_all_is_frozen(rig: &Rig) -> Outcome {
    let (team, x, target) = (Team::new(rig, 3).await?, matrix(2, 3, 0), matrix(2, 1, 1));
    let cut = Model::build("cut", 0, |_| Ok(|x: &Tensor| Ok(x.detach())))?;
    let pipeline = team.chain([dense("body", 3, 1)?, cut]).await?;
    let batch = [Batch::new().input("input", &x).target(&target)];
    let on_the_driver = || {
        team.driver().autograd(async |context| {
            Ok(pipeline.backward(&context, &x, &target, candle_nn::loss::mse).await?)
        })
    };
    let on_the_stage = || team.learn(&pipeline, &batch, &MeanSquaredError);
    fails_with(on_the_driver().await, ErrorKind::Invalid, &["needs no gradient"]);
    fails_with(on_the_stage().await, ErrorKind::Invalid, &["needs no gradient"]);
    for module in pipeline.stages() {
        module.set_frozen(true).await?;
    }
    assert_close("the loss", &[on_the_driver().await?], &[on_the_stage().await?.0], 1e-6);
    Ok(())
}

async fn evaluation_mode_alone_gives_gradients(rig: &Rig) -> Outcome {
    let team = Team::new(rig, 2).await?;
    let pipeline: Pipeline = team.chain([dense("only", 3, 1)?]).await?;
    let batch = [Batch::new().input("input", &matrix(2, 3, 0)).target(&matrix(2, 1, 1))];
    let in_training = team.learn(&pipeline, &batch, &MeanSquaredError).await?;
    pipeline.set_training(false).await?;
    assert_eq!(team.learn(&pipeline, &batch, &MeanSquaredError).await?, in_training);
    assert_eq!(in_training.1.len(), 4);
    Ok(())
}
