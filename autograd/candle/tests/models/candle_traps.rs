//! The operators of candle's that docs/layers.md warns of, and safe forms of them.
//!
//! When one of these tests fails after an upgrade of candle, that operator has been mended: take it
//! off the list there.

use gradwire_candle::candle_core::{D, Device, Module, Result, Tensor, Var};
use gradwire_candle::candle_nn::{self, ops, rotary_emb};

use crate::{are_close, flat, varied};

/// Whether candle's gradient of `function` at `x` agrees with finite differences.
fn gradient_is_right(x: &Tensor, function: &impl Fn(&Tensor) -> Result<Tensor>) -> Result<bool> {
    const NUDGE: f64 = 1e-3;
    let loss = |x: &Tensor| {
        let y = function(x)?;
        (varied(y.shape(), 9)? * y)?.sum_all()
    };
    let mut expected = Vec::new();
    for index in 0..x.elem_count() {
        let unit = (0..x.elem_count()).map(|other| f32::from(other == index));
        let nudge = (Tensor::from_iter(unit, &Device::Cpu)?.reshape(x.shape())? * NUDGE)?;
        expected.push(flat(&(loss(&(x + &nudge)?)? - loss(&(x - &nudge)?)?)?)?[0] / (2.0 * NUDGE));
    }
    let variable = Var::from_tensor(x)?;
    match loss(&variable)?.backward()?.get(&variable) {
        Some(gradient) => Ok(are_close(&flat(gradient)?, &expected, 1e-2)),
        None => Ok(false),
    }
}

/// Asserts that `trap` and `safe` give the same values, and that only `safe` has the right gradient.
fn check(
    shape: &[usize],
    trap: impl Fn(&Tensor) -> Result<Tensor>,
    safe: impl Fn(&Tensor) -> Result<Tensor>,
) -> Result<()> {
    let x = varied(shape, 0)?;
    assert!(are_close(&flat(&trap(&x)?)?, &flat(&safe(&x)?)?, 1e-5), "the two forms differ");
    assert!(gradient_is_right(&x, &safe)?, "the safe form's gradient is wrong");
    assert!(!gradient_is_right(&x, &trap)?, "candle has mended this operator");
    Ok(())
}

#[test]
fn layer_norm_cuts_the_graph() -> Result<()> {
    let (weight, bias) = (varied(4, 1)?, varied(4, 2)?);
    let layer = candle_nn::LayerNorm::new(weight.clone(), bias.clone(), 1e-5);
    let safe = |x: &Tensor| ops::layer_norm_slow(x, &weight, &bias, 1e-5);
    check(&[2, 4], |x| layer.forward(x), safe)?;
    check(&[2, 4], |x| ops::layer_norm(x, &weight, &bias, 1e-5), safe)
}

#[test]
fn rms_norm_cuts_the_graph() -> Result<()> {
    let weight = varied(4, 1)?;
    let layer = candle_nn::RmsNorm::new(weight.clone(), 1e-5);
    check(&[2, 4], |x| layer.forward(x), |x| layer.forward_diff(x))?;
    check(&[2, 4], |x| ops::rms_norm(x, &weight, 1e-5), |x| ops::rms_norm_slow(x, &weight, 1e-5))
}

#[test]
fn softmax_last_dim_cuts_the_graph() -> Result<()> {
    check(&[2, 4], ops::softmax_last_dim, |x| ops::softmax(x, D::Minus1))
}

#[test]
fn rotary_embeddings_cut_the_graph() -> Result<()> {
    use rotary_emb::{rope, rope_i, rope_i_slow, rope_slow, rope_thd};
    let (cos, sin, shape) = (&varied((2, 2), 1)?, &varied((2, 2), 2)?, &[1, 2, 2, 4]);
    check(shape, |x| rope(x, cos, sin), |x| rope_slow(x, cos, sin))?;
    check(shape, |x| rope_i(x, cos, sin), |x| rope_i_slow(x, cos, sin))?;
    let safe = |x: &Tensor| rope_slow(&x.transpose(1, 2)?, cos, sin)?.transpose(1, 2);
    check(shape, |x| rope_thd(x, cos, sin), safe)
}

#[test]
fn max_pool2d_gives_a_fraction_of_the_gradient() -> Result<()> {
    check(&[1, 1, 4, 4], |x| x.max_pool2d(2), |x| x.reshape((1, 1, 2, 2, 2, 2))?.max(5)?.max(3))
}

#[test]
fn scatter_gives_its_base_the_wrong_gradient() -> Result<()> {
    let (ids, source) = (Tensor::new(&[2u32, 0], &Device::Cpu)?, varied(2, 1)?);
    let safe = |base: &Tensor| {
        let zeros = base.zeros_like()?;
        let kept = zeros.ones_like()?.scatter(&ids, &source.zeros_like()?, 0)?;
        base * kept + zeros.scatter(&ids, &source, 0)?
    };
    check(&[4], |base| base.scatter(&ids, &source, 0), safe)?;
    assert!(gradient_is_right(&source, &|source| varied(4, 0)?.scatter(&ids, source, 0))?);
    Ok(())
}

#[test]
fn scatter_add_gives_its_base_the_wrong_gradient() -> Result<()> {
    let (ids, source) = (Tensor::new(&[2u32, 0, 2, 3], &Device::Cpu)?, varied(4, 1)?);
    let safe = |base: &Tensor| base.index_add(&ids, &source, 0);
    check(&[4], |base| base.scatter_add(&ids, &source, 0), safe)?;
    let other_shape = gradient_is_right(&varied(5, 0)?, &|base| base.scatter_add(&ids, &source, 0));
    assert!(other_shape.is_err(), "candle has mended this operator");
    Ok(())
}

#[test]
fn upsampling_overwrites_the_gradient_of_other_uses() -> Result<()> {
    let twice =
        |upsample: fn(&Tensor) -> Result<Tensor>| move |x: &Tensor| upsample(x)? + upsample(x)?;
    let safe = twice(|x| x.affine(1.0, 0.0)?.upsample_nearest2d(4, 4));
    check(&[1, 1, 2, 2], twice(|x| x.upsample_nearest2d(4, 4)), safe)?;
    let safe = twice(|x| x.affine(1.0, 0.0)?.upsample_nearest1d(4));
    check(&[1, 1, 2], twice(|x| x.upsample_nearest1d(4)), safe)
}

#[test]
fn relu_has_a_gradient_of_one_at_zero() -> Result<()> {
    let x = Var::new(&[-1f32, 0.0, 1.0], &Device::Cpu)?;
    let gradient = |y: Tensor| flat(y.sum_all()?.backward()?.get(&x).expect("it has one"));
    assert_eq!(gradient(x.relu()?)?, [0.0, 1.0, 1.0], "candle has mended this operator");
    assert_eq!(gradient(x.gt(0.0)?.where_cond(&x, &x.zeros_like()?)?)?, [0.0, 0.0, 1.0]);
    Ok(())
}

#[test]
fn abs_has_a_gradient_of_one_at_zero() -> Result<()> {
    let x = Var::new(&[-1f32, 0.0, 1.0], &Device::Cpu)?;
    let gradient = |y: Tensor| flat(y.sum_all()?.backward()?.get(&x).expect("it has one"));
    assert_eq!(gradient(x.abs()?)?, [-1.0, 1.0, 1.0], "candle has mended this operator");
    assert_eq!(gradient((x.as_tensor() * x.sign()?)?)?, [-1.0, 0.0, 1.0]);
    Ok(())
}

#[test]
fn max_gives_each_tied_element_the_whole_gradient() -> Result<()> {
    let x = Var::new(&[2f32, 2.0], &Device::Cpu)?;
    let gradient = |y: Tensor| flat(y.sum_all()?.backward()?.get(&x).expect("it has one"));
    assert_eq!(gradient(x.max(0)?)?, [1.0, 1.0], "candle has mended this operator");
    assert_eq!(gradient(x.gather(&x.argmax_keepdim(0)?, 0)?)?, [1.0, 0.0]);
    Ok(())
}

#[test]
fn unfold_fails_in_backward() -> Result<()> {
    let safe = |x: &Tensor| Tensor::stack(&[x.narrow(0, 0, 2)?, x.narrow(0, 1, 2)?], 0);
    let x = varied(3, 0)?;
    assert_eq!(flat(&x.unfold(0, 2, 1)?)?, flat(&safe(&x)?)?);
    assert!(gradient_is_right(&x, &safe)?);
    let trap = gradient_is_right(&x, &|x| x.unfold(0, 2, 1));
    assert!(trap.is_err(), "candle has mended this operator");
    Ok(())
}
