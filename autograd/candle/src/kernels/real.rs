//! Functions of one number. Those of `f32` have no branch or call, so that loops of them vectorise.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

use crate::float::Float;

pub(crate) trait Real: Float {
    const NEG_INFINITY: Self;

    fn of(value: f64) -> Self;

    fn exp(self) -> Self;

    /// The share of a standard normal distribution that lies below it.
    fn normal_cdf(self) -> Self;

    #[inline(always)]
    fn sigmoid(self) -> Self {
        Self::of(1.0) / (Self::of(1.0) + (-self).exp())
    }
}

impl Real for f64 {
    const NEG_INFINITY: Self = f64::NEG_INFINITY;

    #[inline(always)]
    fn of(value: f64) -> Self {
        value
    }

    #[inline(always)]
    fn exp(self) -> Self {
        f64::exp(self)
    }

    #[inline(always)]
    fn normal_cdf(self) -> Self {
        candle_core::cpu::erf::erfc_f64(-self * std::f64::consts::FRAC_1_SQRT_2) / 2.0
    }
}

impl Real for f32 {
    const NEG_INFINITY: Self = f32::NEG_INFINITY;

    #[inline(always)]
    fn of(value: f64) -> Self {
        value as f32
    }

    /// `2^n * e^r` for a small `r`. It gives zero where the result would be nearly subnormal.
    #[inline(always)]
    fn exp(self) -> Self {
        /// Adding it rounds to an integer, and leaves that in the lowest bits.
        const ROUNDER: f32 = (3 << 22) as f32;
        /// The first part of ln 2 has so few bits that its product with `n` is exact.
        const LN_2: (f32, f32) = (355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32);

        let rounded = self * LOG2_E + ROUNDER;
        let n = rounded - ROUNDER;
        let r = self - n * LN_2.0 - n * LN_2.1;
        // In pairs, which do not wait for each other.
        let square = r * r;
        let high = (1.0 / 24.0 + r * (1.0 / 120.0)) + square * (1.0 / 720.0 + r * (1.0 / 5040.0));
        let series = 1.0 + (r + square * ((0.5 + r * (1.0 / 6.0)) + square * high));
        let power = f32::from_bits((rounded.to_bits() << 23).wrapping_add(1f32.to_bits()));
        let result = if self < -87.0 { 0.0 } else { series * power };
        if self > 88.0 { f32::INFINITY } else { result }
    }

    /// By formula 7.1.26 of Abramowitz and Stegun, whose error is below `f32`'s at 1.
    #[inline(always)]
    fn normal_cdf(self) -> Self {
        let t = 1.0 / (1.0 + 0.327_591_1 * FRAC_1_SQRT_2 * f32::abs(self));
        let high = 1.421_413_8 + t * -1.453_152_1 + t * t * 1.061_405_4;
        let series = 0.254_829_6 + t * -0.284_496_72 + t * t * high;
        // The density has the same factor, which a caller of both then computes once.
        let tail = 0.5 * t * series * Real::exp(-0.5 * self * self);
        if self < 0.0 { tail } else { 1.0 - tail }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn samples(from: f32, to: f32) -> impl Iterator<Item = f32> {
        (0..=20_000).map(move |step| from + (to - from) * step as f32 / 20_000.0)
    }

    #[test]
    fn exp_is_within_two_units_in_the_last_place() {
        for x in samples(-87.0, 88.0) {
            let error = f64::from(Real::exp(x)) / f64::from(x).exp() - 1.0;
            assert!(error.abs() < 2.0 * f64::from(f32::EPSILON), "{error} at {x}");
        }
        let ends = [f32::NEG_INFINITY, -1e30, 0.0, 1e30, f32::INFINITY].map(Real::exp);
        assert_eq!(ends, [0.0, 0.0, 1.0, f32::INFINITY, f32::INFINITY]);
        assert!(Real::exp(f32::NAN).is_nan());
    }

    #[test]
    fn the_normal_distribution_agrees_with_that_of_f64() {
        for x in samples(-20.0, 20.0) {
            let error = f64::from(x.normal_cdf()) - f64::from(x).normal_cdf();
            assert!(error.abs() < 4e-7, "{error} at {x}");
        }
    }
}
