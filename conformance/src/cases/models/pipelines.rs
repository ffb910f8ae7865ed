//! Micro-batches through three stages.

use gradwire_autograd::candle::candle_core::{self, CpuStorage, CustomOp1, Layout, Shape, Tensor};
use gradwire_autograd::candle::candle_nn::loss::mse;
use gradwire_autograd::candle::{Context, WorkerExt};
use gradwire_autograd::nn::{Linear, Model, Module, Pipeline};
use gradwire_core::{ErrorKind, block_on};

use super::team::{Placed, Team, assert_close, dense, flat, matrix};
use crate::harness::{Case, Counter, Outcome, Rig, case, fails_with};

/// The inputs and outputs of each stage.
const WIDTHS: [(usize, usize); 3] = [(2, 256), (256, 32), (32, 1)];

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(micro_batches_give_the_gradients_of_the_whole_batch, "OPT-13"),
        case!(stages_work_at_once_on_a_bounded_number_of_micro_batches, "OPT-13"),
        case!(a_pipeline_reports_what_went_wrong, "OPT-13"),
    ]
}

fn stage(index: usize) -> candle_core::Result<Model> {
    dense(&format!("stage{index}"), WIDTHS[index].0, WIDTHS[index].1)
}

async fn place(
    team: &Team,
    stage: impl Fn(usize) -> candle_core::Result<Model>,
) -> Outcome<(Pipeline, Vec<Placed>)> {
    let mut stages = Vec::new();
    for index in 0..3 {
        stages.push(team.place(index as u32 + 1, stage(index)?).await?);
    }
    Ok((Pipeline::new(stages.iter().map(|stage| stage.module.clone())), stages))
}

async fn micro_batches_give_the_gradients_of_the_whole_batch(rig: &Rig) -> Outcome {
    // Eight does not divide it, so the micro-batches differ in weight.
    const ROWS: usize = 35;
    let team = Team::new(rig, 4).await?;
    let (pipeline, stages) = place(&team, stage).await?;
    let (inputs, targets) = (matrix(ROWS, 2, 0), matrix(ROWS, 1, 1));
    let local = [stage(0)?, stage(1)?, stage(2)?];
    let outputs = local.iter().try_fold(inputs.clone(), |x, stage| stage.forward(&x))?;
    let loss = mse(&outputs, &targets)?;
    let expected = loss.backward()?;

    let step = team.driver().autograd(async |context| {
        let own_loss = pipeline.backward(&context, &inputs, &targets, mse).await?;
        assert_close("the loss", &[own_loss], &flat(&loss), 1e-6);
        for ((stage, local), owner) in stages.iter().zip(&local).zip(&team.workers[1..]) {
            let context = Context::find(owner, context.id())?;
            for (weight, local) in stage.weights.iter().zip(local.parameters()) {
                let gradient =
                    context.gradient(weight.tensor())?.ok_or("no gradient")?.to_dense()?;
                let expected = flat(expected.get(local.tensor()).unwrap());
                assert_close(weight.name(), &flat(&gradient), &expected, 1e-6);
            }
        }
        Ok(())
    });
    step.await?;

    let moved = |with_driver: bool| -> u64 {
        let ends = team.workers.iter().flat_map(|worker| {
            worker.snapshot().traffic.into_iter().map(|traffic| (worker.info().rank(), traffic))
        });
        ends.filter(|(_, traffic)| !traffic.function.starts_with("gradwire.group"))
            .filter(|(rank, traffic)| (*rank == 0 || traffic.peer.rank() == 0) == with_driver)
            .map(|(_, traffic)| traffic.bytes_sent + traffic.bytes_received)
            .sum()
    };
    let activations = (ROWS * WIDTHS[0].1 * 4) as u64;
    assert!(moved(true) < activations, "{} bytes went through the driver", moved(true));
    assert!(moved(false) >= 2 * activations, "{} bytes went between stages", moved(false));
    assert_close("the outputs", &flat(&pipeline.forward(&inputs).await?), &flat(&outputs), 1e-6);
    Ok(())
}

/// Passes a tensor on, and counts its backward passes.
struct Tap(Counter);

impl CustomOp1 for Tap {
    fn name(&self) -> &'static str {
        "tap"
    }

    fn cpu_fwd(
        &self,
        all: &CpuStorage,
        layout: &Layout,
    ) -> candle_core::Result<(CpuStorage, Shape)> {
        Ok((all.clone(), layout.shape().clone()))
    }

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        gradient: &Tensor,
    ) -> candle_core::Result<Option<Tensor>> {
        self.0.add();
        Ok(Some(gradient.clone()))
    }
}

async fn stages_work_at_once_on_a_bounded_number_of_micro_batches(rig: &Rig) -> Outcome {
    let team = Team::new(rig, 4).await?;
    let (at_work, finished) = (Counter::new(), Counter::new());
    let stage = |index: usize| {
        let (at_work, finished, begun) = (at_work.clone(), finished.clone(), Counter::new());
        let model = Model::build(&format!("stage{index}"), 0, |weights| {
            let linear = Linear::new(weights, 2, 2)?;
            Ok(move |x: &Tensor| {
                let count = begun.add();
                if count > finished.get() + 3 {
                    candle_core::bail!("micro-batch {count} began with three unfinished")
                }
                // Each stage stops inside a different micro-batch, until all three have.
                if count == 3 - index {
                    at_work.add();
                    block_on(at_work.reached(3));
                }
                let y = linear.forward(x)?;
                if index == 0 { y.apply_op1(Tap(finished.clone())) } else { Ok(y) }
            })
        });
        model.map(Model::blocking)
    };
    let pipeline = place(&team, stage).await?.0.in_flight(3);
    let batch = matrix(16, 2, 0);
    let step = async |context| Ok(pipeline.backward(context, &batch, &batch, mse).await?);
    team.driver().autograd(step).await?;
    assert_eq!((at_work.get(), finished.get()), (3, 8));
    Ok(())
}

async fn a_pipeline_reports_what_went_wrong(rig: &Rig) -> Outcome {
    let team = Team::new(rig, 4).await?;
    let misfit = |index| if index == 1 { dense("misfit", 7, 32) } else { stage(index) };
    let (pipeline, _) = place(&team, misfit).await?;
    let backward = async |pipeline: Pipeline, rows| {
        let (inputs, targets) = (matrix(8, 2, 0), matrix(rows, 1, 0));
        let step = async |context| Ok(pipeline.backward(context, &inputs, &targets, mse).await?);
        team.driver().autograd(step).await
    };
    let failure = backward(pipeline.clone(), 8).await.unwrap_err();
    assert!(failure.to_string().contains("does not fit Weight(misfit.weight"), "{failure}");
    fails_with(backward(pipeline.clone(), 7).await, ErrorKind::Invalid, &["differ in rows"]);
    fails_with(
        backward(pipeline.clone().in_flight(0), 8).await,
        ErrorKind::Invalid,
        &["in flight"],
    );
    fails_with(backward(Pipeline::new([]), 8).await, ErrorKind::Invalid, &["needs a stage"]);
    fails_with(pipeline.forward(&matrix(0, 2, 0)).await, ErrorKind::Invalid, &["no rows"]);
    Ok(())
}
