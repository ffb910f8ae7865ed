//! The fused operations against their formulas in candle's plain operators, and against central differences.

use gradwire_candle::candle_core::{D, DType, Device, Result, Tensor, Var};
use gradwire_candle::candle_nn::{self, rotary_emb};
use gradwire_candle::nn::{Attention, Dropout, Linear, Rotary, Weights, check_gradients, ops};

use crate::{assert_close, assert_fails, flat, variable, varied};

/// Checks values and gradients in `f64`, and then that the narrower types agree with those.
fn check(
    shapes: &[&[usize]],
    fused: impl Fn(&[Tensor]) -> Result<Tensor>,
    formula: impl Fn(&[Tensor]) -> Result<Tensor>,
) -> Result<()> {
    let inputs = (0..).zip(shapes).map(|(salt, &shape)| variable(shape, salt));
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    assert_close(&fused(&inputs)?, &formula(&inputs)?, 1e-9);
    if inputs.iter().all(|input| input.elem_count() < 1000) {
        check_gradients(&Vec::from_iter(&inputs), || fused(&inputs))?;
    }
    let results = |function: &dyn Fn(&[Tensor]) -> Result<Tensor>, dtype| {
        let convert = |x: &Tensor| Ok(Var::from_tensor(&x.detach().to_dtype(dtype)?)?.into_inner());
        let inputs = inputs.iter().map(convert).collect::<Result<Vec<_>>>()?;
        let y = function(&inputs)?;
        let gradients = (varied(y.shape(), 9)?.to_dtype(y.dtype())? * &y)?.backward()?;
        let gradients = inputs.iter().map(|x| gradients.get(x).unwrap().clone());
        Result::Ok(Vec::from_iter(gradients.chain([y])))
    };
    let exact = results(&fused, DType::F64)?;
    for (actual, expected) in exact.iter().zip(results(&formula, DType::F64)?) {
        assert_close(actual, &expected, 1e-4);
    }
    for (dtype, share) in [(DType::F32, 1e-5), (DType::F16, 1e-2), (DType::BF16, 1e-1)] {
        for (actual, expected) in results(&fused, dtype)?.iter().zip(&exact) {
            assert_close(actual, expected, share * flat(&expected.abs()?.max_all()?)?[0]);
        }
    }
    Ok(())
}

/// The last is large enough to be shared among threads.
const ROWS: [&[usize]; 3] = [&[3], &[2, 3, 37], &[3, 45_001]];

#[test]
fn activations() -> Result<()> {
    type Function = fn(&Tensor) -> Result<Tensor>;
    let pairs: [(Function, Function); 4] = [
        (ops::gelu, Tensor::gelu_erf),
        (ops::gelu_tanh, Tensor::gelu),
        (ops::silu, Tensor::silu),
        (ops::softmax_last_dim, |x| candle_nn::ops::softmax(x, D::Minus1)),
    ];
    for ((fused, formula), shape) in pairs.into_iter().flat_map(|it| ROWS.map(|rows| (it, rows))) {
        check(&[shape], |x| fused(&(&x[0] * 4.0)?), |x| formula(&(&x[0] * 4.0)?))?;
    }
    for (fused, _) in &pairs[..3] {
        let x = Var::new(&[-1e30f32, -200.0, 200.0, 1e30], &Device::Cpu)?;
        assert_eq!(flat(&fused(&x)?)?, flat(&x.relu()?)?);
        assert_eq!(flat(fused(&x)?.backward()?.get(&x).unwrap())?, [0.0, 0.0, 1.0, 1.0]);
    }
    Ok(())
}

#[test]
fn a_part_of_an_empty_tensor_goes_through() -> Result<()> {
    let (x, weights) = (Tensor::zeros((0, 8), DType::F32, &Device::Cpu)?, Weights::seeded(0));
    let (part, linear) = (x.narrow(1, 4, 4)?, Linear::new(&weights, 4, 2)?);
    assert_eq!(ops::silu(&part)?.dims(), [0, 4]);
    let y = part.apply(&linear)?;
    assert_eq!(y.dims(), [0, 2]);
    let gradients = y.backward()?;
    assert_eq!(flat(gradients.get(weights.all()[1].tensor()).unwrap())?, [0.0; 8]);
    Ok(())
}

#[test]
fn norms() -> Result<()> {
    let scaled = |x: &Tensor, weight: &Tensor| {
        x.broadcast_div(&(x.sqr()?.mean_keepdim(D::Minus1)? + 1e-3)?.sqrt()?)?.broadcast_mul(weight)
    };
    for shape in ROWS {
        let width = &shape[shape.len() - 1..];
        check(&[shape, width], |x| ops::rms_norm(&x[0], &x[1], 1e-3), |x| scaled(&x[0], &x[1]))?;
        let centred = |x: &Tensor| x.broadcast_sub(&x.mean_keepdim(D::Minus1)?);
        let formula = |x: &[Tensor]| scaled(&centred(&x[0])?, &x[1])?.broadcast_add(&x[2]);
        check(&[shape, width, width], |x| ops::layer_norm(&x[0], &x[1], &x[2], 1e-3), formula)?;
    }
    Ok(())
}

#[test]
fn cross_entropy_leaves_ignored_labels_out() -> Result<()> {
    let labels = Tensor::new(&[[36i64, -100], [0, 5]], &Device::Cpu)?;
    let formula = |x: &[Tensor]| {
        let rows =
            x[0].flatten_to(1)?.index_select(&Tensor::new(&[0u32, 2, 3], &Device::Cpu)?, 0)?;
        candle_nn::loss::cross_entropy(&rows, &Tensor::new(&[36u32, 0, 5], &Device::Cpu)?)
    };
    check(&[&[2, 2, 37]], |x| ops::cross_entropy(&x[0], &labels, -100), formula)?;

    let (x, label) = (Tensor::new(&[1e4f32, -1e4], &Device::Cpu)?, Tensor::new(1u8, &Device::Cpu)?);
    assert_eq!(flat(&ops::cross_entropy(&x, &label, -100)?)?, [2e4]);
    assert_eq!(flat(&ops::cross_entropy(&x, &label, 1)?)?, [0.0]);
    assert_fails(ops::cross_entropy(&varied((2, 2, 36), 0)?, &labels, -100), "label 36 is none");
    assert_fails(ops::cross_entropy(&x, &labels, -100), "do not fit logits");
    Ok(())
}

#[test]
fn binary_cross_entropy_is_finite_for_large_logits() -> Result<()> {
    let formula = |x: &[Tensor]| ((x[0].exp()? + 1.0)?.log()? - (&x[0] * &x[1])?)?.mean_all();
    check(&[ROWS[1], ROWS[1]], |x| ops::binary_cross_entropy_with_logits(&x[0], &x[1]), formula)?;

    let x = Var::new(&[17f32, 1000.0, -1000.0, 1000.0], &Device::Cpu)?;
    let targets = Tensor::new(&[0f32, 0.0, 1.0, 1.0], &Device::Cpu)?;
    let loss = ops::binary_cross_entropy_with_logits(&x, &targets)?;
    assert_eq!(flat(&loss)?, [2017.0 / 4.0]);
    let expected = Tensor::new(&[0.25, 0.25, -0.25, 0.0], &Device::Cpu)?;
    assert_close(loss.backward()?.get(&x).unwrap(), &expected, 1e-6);
    Ok(())
}

fn heads_first(x: &Tensor, width: usize) -> Result<Tensor> {
    x.reshape((x.dim(0)?, x.dim(1)?, (), width))?.transpose(1, 2)?.contiguous()
}

#[test]
fn rotary_embeddings() -> Result<()> {
    let positions = Tensor::new(&[0u32, 1, 700], &Device::Cpu)?;
    let frequencies = Tensor::new(&[[1.0, 0.1]], &Device::Cpu)?;
    let angles = positions.to_dtype(DType::F64)?.unsqueeze(1)?.matmul(&frequencies)?;
    let rotary = Rotary::new(4, 100.0)?;
    type Slow = fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>;
    let pairs: [(_, Slow); 2] =
        [(rotary.clone(), rotary_emb::rope_slow), (rotary.interleaved(), rotary_emb::rope_i_slow)];
    for (rotary, slow) in pairs {
        let formula = |x: &[Tensor]| {
            let turned = slow(&heads_first(&x[0], 4)?, &angles.cos()?, &angles.sin()?)?;
            turned.transpose(1, 2)?.flatten_from(2)
        };
        for positions in [positions.clone(), positions.broadcast_left(2)?] {
            check(&[&[2, 3, 8]], |x| rotary.forward(&x[0], &positions), formula)?;
        }
        assert_fails(rotary.forward(&varied((2, 3, 6), 0)?, &positions), "does not fit heads");
    }
    Ok(())
}

/// Attention with heads of width 2, where `sees(row, query, key)`.
fn plain_attention(x: &[Tensor], sees: impl Fn(usize, usize, usize) -> bool) -> Result<Tensor> {
    let ((batch, queries, width), keys) = (x[0].dims3()?, x[1].dim(1)?);
    let shared = (0..width / 2).map(|head| (head / (width / x[1].dims()[2])) as u32);
    let shared = Tensor::from_iter(shared, &Device::Cpu)?;
    let [key, value] = [1, 2].map(|index| heads_first(&x[index], 2)?.index_select(&shared, 1));
    let places = (0..batch * queries * keys).map(|at| (at / keys / queries, at / keys, at % keys));
    let mask = places.map(|(row, query, key)| f64::from(sees(row, query % queries, key)).ln());
    let mask = Tensor::from_iter(mask, &Device::Cpu)?.reshape((batch, 1, queries, keys))?;
    let scores =
        (heads_first(&x[0], 2)?.matmul(&key?.t()?)? / 2f64.sqrt())?.broadcast_add(&mask)?;
    candle_nn::ops::softmax(&scores, D::Minus1)?.matmul(&value?)?.transpose(1, 2)?.flatten_from(2)
}

#[test]
fn attention_with_masks_groups_and_a_cache() -> Result<()> {
    let mask = Tensor::new(&[[1u8, 0, 1, 1, 1], [1, 1, 1, 0, 0]], &Device::Cpu)?;
    let is_text = mask.to_vec2::<u8>()?;
    for (queries, key_width) in [(5, 8), (2, 8), (5, 4), (1, 2)] {
        let shapes: [&[usize]; 3] = [&[2, queries, 8], &[2, 5, key_width], &[2, 5, key_width]];
        let check = |attention: Attention, sees: &dyn Fn(usize, usize, usize) -> bool| {
            check(&shapes, |x| attention.forward(&x[0], &x[1], &x[2]), |x| plain_attention(x, sees))
        };
        check(Attention::causal(4), &|_, query, key| key + queries <= query + 5)?;
        check(Attention::full(4).key_mask(&mask), &|row, _, key| is_text[row][key] == 1)?;
    }
    let x = varied((2, 5, 8), 0)?;
    assert_fails(Attention::full(3).forward(&x, &x, &x), "do not divide into 3 heads");
    assert_fails(Attention::full(4).key_mask(&x).forward(&x, &x, &x), "a mask of shape");
    Ok(())
}

#[test]
fn packed_attention_over_several_blocks_of_queries() -> Result<()> {
    let formula = |x: &[Tensor]| plain_attention(&x[0].chunk(3, 2)?, |_, query, key| key <= query);
    for shape in [[1, 3, 12], [2, 200, 12]] {
        check(&[&shape], |x| Attention::causal(2).forward_packed(&x[0]), formula)?;
    }
    Ok(())
}

#[test]
fn dropout_depends_on_the_seed_step_layer_and_row() -> Result<()> {
    let ones = Tensor::ones((2, 20_000), DType::F32, &Device::Cpu)?;
    let drop = |layer, seed, step| {
        let dropout = Dropout::new(&Weights::seeded(0).pp(layer), 0.2)?;
        dropout.forward(&ones, &Dropout::keys(seed, step, 2)?, true)
    };
    let first = drop("a", 0, 0)?;
    assert_close(&first, &drop("a", 0, 0)?, 0.0);
    assert!(flat(&first)?.iter().all(|value| [0.0, 1.25].contains(value)));
    assert!((flat(&first.mean_all()?)?[0] - 1.0).abs() < 0.01);
    // The mean of a product is 1 for masks that are independent, and 1.25 for equal ones.
    for other in [drop("b", 0, 0)?, drop("a", 1, 0)?, drop("a", 0, 1)?, first.roll(1, 0)?] {
        assert!((flat(&(&first * other)?.mean_all()?)?[0] - 1.0).abs() < 0.02);
    }
    Ok(())
}

#[test]
fn dropout_goes_backward_with_the_same_mask() -> Result<()> {
    let (dropout, keys) = (Dropout::new(&Weights::seeded(0), 0.5)?, Dropout::keys(0, 0, 2)?);
    let x = variable((2, 4, 12), 0)?;
    check_gradients(&[&x], || dropout.forward(&x, &keys, true))?;
    let attend =
        |training| Attention::causal(2).dropout(&dropout, &keys, training).forward_packed(&x);
    check_gradients(&[&x], || attend(true))?;
    assert_ne!(flat(&attend(true)?)?, flat(&attend(false)?)?);
    assert_close(&dropout.forward(&x, &keys, false)?, &x, 0.0);
    assert_fails(dropout.forward(&x.get(0)?, &keys, true), "a key for each row");
    assert_fails(Dropout::new(&Weights::seeded(0), 1.0), "less than 1");
    Ok(())
}

#[test]
fn the_check_names_a_wrong_gradient_and_puts_the_variable_back() -> Result<()> {
    let x = variable(3, 0)?;
    assert_fails(check_gradients(&[&x], || &x * x.detach()), "element 0 of variable 0");
    assert_close(&x, &variable(3, 0)?, 0.0);
    assert_fails(check_gradients(&[&x.detach()], || x.sqr()), "needs variables");
    Ok(())
}
