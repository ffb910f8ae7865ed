//! The shipped layers against candle's own, on the same weights.

use gradwire_candle::candle_core::{DType, Device, Result, Tensor, Var};
use gradwire_candle::candle_nn::{self, ops::layer_norm_slow};
use gradwire_candle::nn::{Embedding, Init, LayerNorm, Linear, Model, Module, Weights};

use crate::{are_close, flat, varied};

/// Asserts equal outputs, and equal gradients for `weights` and for `input` if it is a variable.
fn assert_alike(
    weights: &Weights,
    input: &Tensor,
    ours: impl Module,
    stock: impl Module,
) -> Result<()> {
    let (ours, stock) = (ours.forward(input)?, stock.forward(input)?);
    assert_eq!(ours.dims(), stock.dims());
    assert!(are_close(&flat(&ours)?, &flat(&stock)?, 1e-5));
    let backward =
        |y: Tensor| (varied(y.shape(), 3)?.to_dtype(y.dtype())? * y)?.sum_all()?.backward();
    let (ours, stock, weights) = (backward(ours)?, backward(stock)?, weights.all());
    let variables = weights.iter().map(|weight| weight.tensor()).chain([input]);
    for variable in variables.filter(|tensor| tensor.is_variable()) {
        let (ours, stock) = (ours.get(variable).unwrap(), stock.get(variable).unwrap());
        assert!(are_close(&flat(ours)?, &flat(stock)?, 1e-4), "{ours} is not {stock}");
    }
    Ok(())
}

#[test]
fn linear_agrees_with_candles_for_any_rank_layout_and_type() -> Result<()> {
    for dtype in [DType::F32, DType::F64] {
        let input = |shape: &[usize]| varied(shape, 0)?.to_dtype(dtype);
        let views = [input(&[3, 5])?.t()?, input(&[5, 3])?.narrow(0, 2, 2)?, input(&[1, 3])?];
        let variables = [&[4, 3][..], &[2, 4, 3], &[2, 1, 2, 3]]
            .map(|shape| Var::from_tensor(&input(shape).unwrap()).unwrap().into_inner());
        for x in views.iter().chain(&variables) {
            let weights = Weights::seeded(0).to_dtype(dtype);
            let ours = Linear::without_bias(&weights, 3, 2)?;
            assert_alike(
                &weights,
                x,
                ours,
                candle_nn::linear_no_bias(3, 2, weights.var_builder())?,
            )?;
            let ours = Linear::new(&weights, 3, 2)?;
            assert_alike(&weights, x, ours, candle_nn::linear(3, 2, weights.var_builder())?)?;
        }
    }
    Ok(())
}

#[test]
fn linear_takes_a_vector_or_an_empty_batch() -> Result<()> {
    let linear = Linear::new(&Weights::seeded(0), 3, 2)?;
    for (shape, expected, bias) in [(&[3][..], &[2][..], 1.0), (&[0, 3], &[0, 2], 0.0)] {
        let y = linear.forward(&varied(shape, 0)?)?;
        assert_eq!(y.dims(), expected);
        let gradients = y.backward()?;
        assert_eq!(flat(gradients.get(linear.bias().unwrap().tensor()).unwrap())?, [bias; 2]);
    }
    Ok(())
}

#[test]
fn linear_computes_no_gradient_that_is_not_needed() -> Result<()> {
    let (linear, x) = (Linear::new(&Weights::seeded(0), 3, 2)?, varied((4, 3), 0)?);
    linear.weight().set_frozen(true);
    let gradients = linear.forward(&x)?.sum_all()?.backward()?;
    assert!(gradients.get(&x).is_none() && gradients.get(linear.weight().tensor()).is_none());
    assert!(gradients.get(linear.bias().unwrap().tensor()).is_some());
    Ok(())
}

#[test]
fn embedding_and_layer_norm_agree_with_candles() -> Result<()> {
    let (weights, ids) = (Weights::seeded(0), Tensor::new(&[[4u32, 0], [4, 2]], &Device::Cpu)?);
    let ours = Embedding::new(&weights, 5, 3)?;
    assert_alike(&weights, &ids, ours, candle_nn::embedding(5, 3, weights.var_builder())?)?;

    let (weights, x) = (Weights::seeded(0), Var::from_tensor(&varied((2, 3, 4), 0)?)?);
    let weight = weights.insert("weight", &varied(4, 1)?)?;
    let bias = weights.insert("bias", &varied(4, 2)?)?;
    let stock = |x: &Tensor| layer_norm_slow(x, weight.tensor(), bias.tensor(), 1e-5);
    assert_alike(&weights, &x, LayerNorm::new(&weights, 4, 1e-5)?, stock)
}

#[test]
fn what_does_not_fit_is_refused_by_name() -> Result<()> {
    let weights = Weights::seeded(0);
    let linear = Linear::new(&weights.pp("linear"), 3, 2)?;
    let table = Embedding::new(&weights.pp("table"), 5, 3)?;
    let norm = LayerNorm::new(&weights.pp("norm"), 4, 1e-5)?;
    let (ids, zero) = (|id: i64| Tensor::new(&[id], &Device::Cpu), Init::Const(0.0));
    for (outcome, cause) in [
        (linear.forward(&varied((2, 4), 0)?).map(drop), "does not fit Weight(linear.weight"),
        (linear.forward(&varied((), 0)?).map(drop), "does not fit Weight(linear.weight"),
        (norm.forward(&varied((2, 1), 0)?).map(drop), "does not fit Weight(norm.weight"),
        (table.forward(&ids(5)?).map(drop), "no row 5 in Weight(table.weight"),
        (table.forward(&ids(-1)?).map(drop), "no row -1"),
        (table.forward(&varied(2, 0)?).map(drop), "not integers"),
        (Linear::new(&weights, 0, 2).map(drop), "needs inputs and outputs"),
        (weights.get(7, "linear.bias", zero).map(drop), "Weight(linear.bias: F32 [2]) exists"),
        (weights.insert("linear.bias", &varied(2, 0)?).map(drop), "exists already"),
        (weights.get(1, "a#b", zero).map(drop), "cannot name a weight"),
        (weights.get((usize::MAX, 2), "huge", zero).map(drop), "address space"),
        (weights.to_dtype(DType::U8).get(1, "bytes", zero).map(drop), "not F32, F64, BF16 or F16"),
    ] {
        let failure = outcome.unwrap_err().to_string();
        assert!(failure.contains(cause), "{failure}");
    }
    Ok(())
}

#[test]
fn a_model_gives_its_module_back() -> Result<()> {
    let model = Model::build("model", 0, |weights| Linear::new(weights, 3, 2))?;
    assert_eq!(model.module::<Linear>().unwrap().weight().name(), "model.weight");
    assert!(model.module::<Embedding>().is_none());
    Ok(())
}
