//! Models that run their forward pass again in backward.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use gradwire_candle::candle_core::{Result, Tensor};
use gradwire_candle::candle_nn;
use gradwire_candle::nn::{Dropout, Linear, Model, Weights};
use gradwire_candle::optim::{LocalOptimizer, Sgd};

use crate::{assert_close, assert_fails, variable, varied};

/// It takes activations and keys, and gives two floats and an integer. `runs` counts its passes.
fn branching(runs: Arc<AtomicUsize>) -> Result<Model> {
    let weights = Weights::seeded(0).to_dtype(gradwire_candle::candle_core::DType::F64);
    let (ours, dropout) = (Linear::new(&weights.pp("ours"), 3, 4)?, Dropout::new(&weights, 0.5)?);
    let stock = candle_nn::linear(4, 2, weights.var_builder().pp("stock"))?;
    Model::new_multi(&weights, move |inputs: &[Tensor], training| {
        runs.fetch_add(1, Ordering::Relaxed);
        let hidden = dropout.forward(&inputs[0].apply(&ours)?.tanh()?, &inputs[1], training)?;
        Ok(vec![hidden.apply(&stock)?, hidden.argmax(1)?, hidden])
    })
}

#[test]
fn the_gradients_are_those_of_one_pass() -> Result<()> {
    let (runs, x) = (Arc::new(AtomicUsize::new(0)), variable((5, 3), 0)?);
    let gradients = |model: Model| {
        let outputs = model.forward_multi(&[x.sin()?, Dropout::keys(0, 0, 5)?])?;
        let store = (outputs[0].sqr()?.sum_all()? + outputs[2].sum_all()?)?.backward()?;
        let variables = model.parameters().into_iter().map(|weight| weight.tensor().clone());
        let all = variables.chain([x.clone()]).map(|it| store.get(&it).unwrap().flatten_all());
        Tensor::cat(&all.collect::<Result<Vec<_>>>()?, 0)
    };
    let expected = gradients(branching(Arc::default())?)?;
    assert_close(&gradients(branching(runs.clone())?.recompute())?, &expected, 1e-12);
    assert_eq!(runs.load(Ordering::Relaxed), 2);
    Ok(())
}

#[test]
fn a_pass_that_cannot_be_repeated_is_an_error() -> Result<()> {
    let x = varied((8, 8), 0)?;
    let random = Model::build("random", 0, |weights| {
        let linear = Linear::new(weights, 8, 8)?;
        Ok(move |x: &Tensor| candle_nn::ops::dropout(&x.apply(&linear)?, 0.5))
    })?;
    assert_fails(random.recompute().forward(&x)?.backward(), "differs from the first");

    let model = Model::build("line", 0, |weights| Linear::new(weights, 8, 8))?.recompute();
    let (early, late) = (model.forward(&x)?, model.forward(&x)?);
    let mut optimizer = LocalOptimizer::new(model.parameters(), Sgd::new(0.1)).unwrap();
    optimizer.step(&late.backward()?).unwrap();
    assert_fails(early.backward(), "keep its weights");
    Ok(())
}

#[test]
fn statistics_count_each_pass_once_though_passes_overlap() -> Result<()> {
    let norm = || {
        let config = candle_nn::BatchNormConfig { momentum: 0.001, ..Default::default() };
        Model::build("norm", 0, |weights| candle_nn::batch_norm(3, config, weights.var_builder()))
    };
    let (plain, recomputing, x) = (norm()?, norm()?.recompute(), varied((4, 3), 0)?);
    let passes = |model: &Model| (0..200).try_for_each(|_| model.forward(&x)?.backward().map(drop));
    std::thread::scope(|scope| {
        let other = scope.spawn(|| passes(&recomputing));
        passes(&recomputing).and(other.join().unwrap())
    })?;
    passes(&plain).and(passes(&plain))?;
    for (ours, expected) in recomputing.parameters().iter().zip(plain.parameters()) {
        assert_close(ours.tensor(), expected.tensor(), 0.0);
    }
    Ok(())
}
