//! Convolutions and poolings, on the shapes at which candle's gradients go wrong.

use gradwire_candle::candle_core::{DType, Device, Module, Result, Tensor, Var};
use gradwire_candle::nn::{Conv1d, Conv2d, ConvConfig, Pool, Weights, Window, check_gradients};

use crate::{assert_close, assert_fails, flat, variable, varied};

#[test]
fn convolutions_have_candles_values_and_true_gradients() -> Result<()> {
    let settings = [(1, 0, 1, 1), (2, 1, 1, 1), (3, 2, 2, 2), (2, 4, 1, 2)];
    for ((stride, padding, dilation, groups), shape) in
        settings.into_iter().flat_map(|it| [(it, &[2, 4, 8][..]), (it, &[2, 4, 5, 8])])
    {
        let window = Window::new((2, 3)).stride(stride).padding(padding).dilation(dilation);
        let config = ConvConfig::new(4, 6, window).groups(groups);
        let (weights, x) = (Weights::seeded(0).to_dtype(DType::F64), variable(shape, 0)?);
        let layer: Box<dyn Module> = match x.rank() {
            3 => Box::new(Conv1d::new(&weights, config)?),
            _ => Box::new(Conv2d::new(&weights, config)?),
        };
        let all = weights.all();
        let (bias, kernel) = (all[0].tensor(), all[1].tensor());
        let stock = if x.rank() == 3 { Tensor::conv1d } else { Tensor::conv2d };
        let expected = stock(&x, kernel, padding, stride, dilation, groups)?;
        let expected = expected.broadcast_add(&bias.reshape(&[6, 1, 1][..x.rank() - 1])?)?;
        assert_close(&layer.forward(&x)?, &expected, 1e-12);
        check_gradients(&[&x, kernel, bias], || layer.forward(&x))?;
    }
    Ok(())
}

#[test]
fn poolings_may_overlap_and_need_not_divide_their_input() -> Result<()> {
    let x = variable((2, 2, 5, 7), 0)?;
    for (size, stride) in [(2, 2), (3, 2), (3, 1), (2, 3)] {
        let window = Window::new(size).stride(stride);
        assert_close(&x.apply(&Pool::max(window))?, &x.max_pool2d_with_stride(size, stride)?, 0.0);
        let padded = x.pad_with_zeros(2, 1, 1)?.pad_with_zeros(3, 1, 1)?;
        let expected = padded.avg_pool2d_with_stride(size, stride)?;
        assert_close(&x.apply(&Pool::average(window.padding(1)))?, &expected, 1e-12);
        for window in [window, window.padding(1)] {
            for pool in [Pool::max(window), Pool::average(window)] {
                check_gradients(&[&x], || x.apply(&pool))?;
                check_gradients(&[&x], || x.get(0)?.apply(&pool))?;
            }
        }
    }
    Ok(())
}

#[test]
fn a_flat_window_gives_its_gradient_once() -> Result<()> {
    for value in [-1.0, f64::NEG_INFINITY] {
        let x = Var::new(&[[[[value; 2]; 2]]], &Device::Cpu)?;
        let y = x.apply(&Pool::max(Window::new(3).padding(1)))?;
        assert_eq!(flat(&y)?, [value]);
        assert_eq!(flat(y.backward()?.get(&x).unwrap())?, [1.0, 0.0, 0.0, 0.0]);
    }
    Ok(())
}

#[test]
fn a_window_that_does_not_fit_is_refused() -> Result<()> {
    let (x, window) = (varied((1, 2, 3, 3), 0)?, Window::new(2));
    for window in [Window::new(4), Window::new(0), window.stride(0), window.dilation(usize::MAX)] {
        assert_fails(x.apply(&Pool::max(window)), "does not fit");
    }
    assert_fails(x.apply(&Pool::average(window.padding(2))), "at most half");
    let conv = |config| Conv2d::new(&Weights::seeded(0), config);
    assert_fails(conv(ConvConfig::new(2, 3, window).groups(2)), "its groups divide");
    assert_fails(x.apply(&conv(ConvConfig::new(3, 3, window))?), "does not fit Weight(weight");
    Ok(())
}
