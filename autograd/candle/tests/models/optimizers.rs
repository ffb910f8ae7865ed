//! What fine-tuning asks of an optimizer, in one process.

use gradwire::Failure;
use gradwire_candle::Gradient;
use gradwire_candle::candle_core::{DType, Device, Tensor};
use gradwire_candle::checkpoint::Checkpoints;
use gradwire_candle::nn::{Embedding, Linear, Module, Weight, Weights};
use gradwire_candle::optim::{LocalOptimizer, Schedule, Sgd, SparseAdam};

use crate::{are_close, assert_close, assert_fails, flat, varied};

type Outcome<T = ()> = Result<T, Failure>;

fn vector(elements: &[f32]) -> Tensor {
    Tensor::new(elements, &Device::Cpu).unwrap()
}

#[test]
fn groups_have_their_own_rules_and_one_norm() -> Outcome {
    let (a, b) = (Weight::new("a", &vector(&[1.0]))?, Weight::new("b", &vector(&[1.0]))?);
    let optimizer = LocalOptimizer::new([a.clone()], Sgd::new(1.0))?;
    let mut optimizer =
        optimizer.add_group([b.clone()], Sgd::new(0.1).weight_decay(1.0))?.clip_norm(1.0);
    optimizer.step(&((a.tensor() * 3.0)? + (b.tensor() * 4.0)?)?.backward()?)?;
    let values = [flat(a.tensor())?, flat(b.tensor())?].concat();
    assert!(are_close(&values, &[1.0 - 0.6, 1.0 - 0.1 * (0.8 + 1.0)], 1e-6), "{values:?}");
    assert_fails(optimizer.add_group([b], Sgd::new(1.0)), "`b` is in another group");
    Ok(())
}

#[test]
fn a_late_group_joins_the_schedule_where_it_is() -> Outcome {
    let (a, b) = (Weight::new("a", &vector(&[1.0]))?, Weight::new("b", &vector(&[1.0]))?);
    let mut first =
        LocalOptimizer::new([a.clone()], Sgd::new(1.0))?.schedule(Schedule::cosine(2, 0.0));
    first.step(&a.tensor().backward()?)?;
    first.add_group([b.clone()], Sgd::new(1.0))?.step(&b.tensor().backward()?)?;
    assert_close(b.tensor(), &vector(&[0.5]), 1e-6);
    Ok(())
}

#[test]
fn a_checkpoint_discards_what_has_been_accumulated() -> Outcome {
    let (folder, weight) = (tempfile::tempdir()?, Weight::new("w", &vector(&[1.0]))?);
    let mut optimizer = LocalOptimizer::new([weight.clone()], Sgd::new(1.0))?;
    let checkpoints = Checkpoints::new(folder.path());
    checkpoints.save_local([&optimizer], &())?;
    optimizer.backward(weight.tensor())?;
    checkpoints.load_local::<()>([&mut optimizer])?;
    assert!(optimizer.gradient(&weight)?.is_none());
    Ok(())
}

#[test]
fn a_row_of_bf16_sums_the_gradients_of_all_its_uses() -> Outcome {
    let weights = Weights::seeded(0).to_dtype(DType::BF16);
    let table = Embedding::new(&weights, 1, 1)?;
    let mut optimizer = LocalOptimizer::new(weights.all(), Sgd::new(1.0))?;
    optimizer.backward(&table.forward(&Tensor::zeros(1024, DType::U32, &Device::Cpu)?)?)?;
    let gradient = optimizer.gradient(&weights.all()[0])?.ok_or("no gradient")?;
    assert_eq!(flat(&gradient.to_dense()?)?, [1024.0]);
    Ok(())
}

#[test]
fn gradients_accumulate_and_can_be_read_set_and_added_to() -> Outcome {
    let weight = Weight::new("w", &vector(&[1.0, 2.0]))?;
    let mut optimizer = LocalOptimizer::new([weight.clone()], Sgd::new(1.0))?;
    optimizer.backward(&weight.tensor().sqr()?)?;
    let first = optimizer.gradient(&weight)?.ok_or("no gradient")?;
    optimizer.backward(weight.tensor())?;
    assert_eq!(flat(&optimizer.gradient(&weight)?.ok_or("no gradient")?.to_dense()?)?, [3.0, 5.0]);
    optimizer.set_gradient(&weight, first.clone())?;
    optimizer.add_gradient(&weight, Gradient::Dense(vector(&[0.5, 0.5])))?;
    assert_fails(optimizer.add_gradient(&weight, Gradient::Dense(vector(&[0.5]))), "does not fit");
    for _ in 0..2 {
        optimizer.step_accumulated()?;
        assert_eq!(flat(weight.tensor())?, [-1.5, -2.5]);
    }
    assert_eq!(flat(&first.to_dense()?)?, [2.0, 4.0], "what was read has changed");
    Ok(())
}

#[test]
fn sparse_adam_leaves_other_rows_and_their_moments() -> Outcome {
    let weights = Weights::seeded(0).to_dtype(DType::F64);
    weights.insert("weight", &Tensor::zeros((3, 1), DType::F64, &Device::Cpu)?)?;
    let table = Embedding::new(&weights, 3, 1)?;
    let mut optimizer = LocalOptimizer::new(weights.all(), SparseAdam::new(0.1))?;
    for ids in [&[0u32, 1, 1][..], &[0], &[1]] {
        optimizer.backward(&table.forward(&Tensor::new(ids, &Device::Cpu)?)?)?;
        optimizer.step_accumulated()?;
    }
    // From torch.optim.SparseAdam.
    let (values, expected) =
        (flat(table.weight().tensor())?, [-0.19999994601096563, -0.18002410438362265, 0.0]);
    assert!(are_close(&values, &expected, 1e-12), "{values:?}");
    Ok(())
}

#[test]
fn steps_below_a_half_weights_last_digit_add_up_and_are_saved() -> Outcome {
    for dtype in [DType::BF16, DType::F16] {
        let folder = tempfile::tempdir()?;
        let checkpoints = Checkpoints::new(folder.path());
        let mut values = Vec::new();
        for _ in 0..16 {
            let weight = Weight::new("w", &vector(&[4.0]).to_dtype(dtype)?)?;
            let mut optimizer = LocalOptimizer::new([weight.clone()], Sgd::new(1.0 / 4096.0))?;
            checkpoints.load_local::<()>([&mut optimizer])?;
            // Each is too small for f16, and all of them together for bf16.
            for _ in 0..16 {
                optimizer.step(&weight.tensor().backward()?)?;
            }
            checkpoints.save_local([&optimizer], &())?;
            values = flat(weight.tensor())?;
        }
        assert_eq!(values, [4.0 - 1.0 / 16.0], "{dtype:?}");
    }
    Ok(())
}

#[test]
fn layers_of_half_precision_train_as_those_of_f32() -> Outcome {
    let trained = |dtype| {
        let weights = Weights::seeded(0).to_dtype(dtype);
        let table = Embedding::new(&weights.pp("table"), 5, 3)?;
        let linear = Linear::new(&weights.pp("linear"), 3, 2)?;
        let mut optimizer = LocalOptimizer::new(weights.all(), Sgd::new(0.05))?;
        let forward = || Tensor::new(&[4u32, 1], &Device::Cpu)?.apply(&table)?.apply(&linear);
        for _ in 0..60 {
            optimizer.backward(&(forward()? - varied((2, 2), 0)?.to_dtype(dtype)?)?.sqr()?)?;
            optimizer.step_accumulated()?;
        }
        assert_eq!(forward()?.dtype(), dtype);
        Outcome::Ok(forward()?)
    };
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        assert_close(&trained(dtype)?, &varied((2, 2), 0)?, 0.02);
    }
    Ok(())
}
