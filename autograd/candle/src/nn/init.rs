//! First values that depend only on a seed and a name. candle's own generator cannot be seeded.

use candle_core::{DType, Device, Result, Shape, Tensor, WithDType};
use candle_nn::Init;
use candle_nn::init::NormalOrUniform;

use super::random::Random;
use crate::float::with_float;

pub(super) fn draw(
    seed: u64,
    name: &str,
    shape: Shape,
    dtype: DType,
    init: Init,
) -> Result<Tensor> {
    let mut random = Random::new(seed, name);
    let mut next: Box<dyn FnMut() -> f64> = match init {
        Init::Const(value) => return Tensor::ones(shape, dtype, &Device::Cpu)?.affine(value, 0.0),
        Init::Uniform { lo, up } => Box::new(move || lo + (up - lo) * random.uniform()),
        Init::Randn { mean, stdev } => Box::new(move || mean + stdev * random.normal()),
        Init::Kaiming { dist, fan, non_linearity } => {
            let stdev = non_linearity.gain() / (fan.for_shape(&shape) as f64).sqrt();
            let bound = 3f64.sqrt() * stdev;
            let init = match dist {
                NormalOrUniform::Normal => Init::Randn { mean: 0.0, stdev },
                NormalOrUniform::Uniform => Init::Uniform { lo: -bound, up: bound },
            };
            return draw(seed, name, shape, dtype, init);
        }
    };
    with_float!(dtype, F => {
        let values: Vec<F> = (0..shape.elem_count()).map(|_| F::from_f64(next())).collect();
        Tensor::from_vec(values, shape, &Device::Cpu)?.to_dtype(dtype)
    })
}

#[cfg(test)]
mod tests {
    use candle_nn::init::{DEFAULT_KAIMING_NORMAL, DEFAULT_KAIMING_UNIFORM};

    use super::*;

    fn values(seed: u64, name: &str, init: Init) -> Vec<f64> {
        let tensor = draw(seed, name, (200, 50).into(), DType::F64, init).unwrap();
        tensor.flatten_all().unwrap().to_vec1().unwrap()
    }

    #[test]
    fn values_depend_on_the_seed_and_the_name_alone() {
        let drawn = |seed, name| values(seed, name, DEFAULT_KAIMING_NORMAL);
        assert_eq!(drawn(1, "a"), drawn(1, "a"));
        assert_ne!(drawn(1, "a"), drawn(2, "a"));
        assert_ne!(drawn(1, "a"), drawn(1, "b"));
    }

    #[test]
    fn each_distribution_has_its_mean_and_deviation() {
        for (init, mean, deviation) in [
            (Init::Const(3.0), 3.0, 0.0),
            (Init::Uniform { lo: 1.0, up: 3.0 }, 2.0, 3f64.sqrt().recip()),
            (Init::Randn { mean: -1.0, stdev: 0.5 }, -1.0, 0.5),
            (DEFAULT_KAIMING_NORMAL, 0.0, 0.2),
            (DEFAULT_KAIMING_UNIFORM, 0.0, 0.2),
        ] {
            let values = values(7, "weight", init);
            let average =
                |of: &dyn Fn(f64) -> f64| values.iter().map(|&x| of(x)).sum::<f64>() / 1e4;
            assert!((average(&|x| x) - mean).abs() <= 0.04 * deviation, "{init:?}");
            let spread = average(&|x| (x - mean).powi(2)).sqrt();
            assert!((spread - deviation).abs() <= 0.04 * deviation, "{init:?}");
        }
    }
}
