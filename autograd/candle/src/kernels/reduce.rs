//! Sums and maxima of a row, and what is made of them.

use super::real::Real;

/// How many separate results are kept, because the compiler may not reorder one to vectorise it.
const LANES: usize = 16;

#[inline(always)]
fn reduce<F: Real>(
    (left, right): (&[F], &[F]),
    first: F,
    term: impl Fn(F, F) -> F,
    combine: impl Fn(F, F) -> F,
) -> F {
    let (left, left_rest) = left.as_chunks::<LANES>();
    let (right, right_rest) = right.as_chunks::<LANES>();
    let mut lanes = [first; LANES];
    for (left, right) in left.iter().zip(right) {
        for lane in 0..LANES {
            lanes[lane] = combine(lanes[lane], term(left[lane], right[lane]));
        }
    }
    // Seeing the end, the compiler would split the loop above into narrow vectors to suit it.
    let mut lanes = std::hint::black_box(lanes);
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = combine(lanes[lane], lanes[lane + half]);
        }
    }
    let mut result = lanes[0];
    for (&x, &y) in left_rest.iter().zip(right_rest) {
        result = combine(result, term(x, y));
    }
    result
}

/// The sum of `term` of each element.
#[inline(always)]
pub(crate) fn sum_of<F: Real>(row: &[F], term: impl Fn(F) -> F) -> F {
    reduce(
        (row, row),
        F::zero(),
        #[inline(always)]
        |x, _| term(x),
        |a, b| a + b,
    )
}

#[inline(always)]
pub(crate) fn dot<F: Real>(left: &[F], right: &[F]) -> F {
    reduce((left, right), F::zero(), |x, y| x * y, |a, b| a + b)
}

/// What to take from each element so that its exponential is at most 1.
#[inline(always)]
fn shift<F: Real>(row: &[F]) -> F {
    let most = reduce((row, row), F::NEG_INFINITY, |x, _| x, |a, b| if b > a { b } else { a });
    if most == F::NEG_INFINITY { F::zero() } else { most }
}

/// The logarithm of the sum of the exponentials, as two terms. Their sum would lose the second's digits.
#[inline(always)]
pub(crate) fn log_sum_exp<F: Real>(row: &[F]) -> (F, F) {
    let shift = shift(row);
    let sum = sum_of(
        row,
        #[inline(always)]
        |x| (x - shift).exp(),
    );
    (shift, F::of(sum.to_f64().ln()))
}

/// A row that is all negative infinity, as one of padding is, becomes zeros.
#[inline(always)]
pub(crate) fn softmax<F: Real>(row: &mut [F]) {
    let shift = shift(row);
    for x in row.iter_mut() {
        *x = (*x - shift).exp();
    }
    let sum = sum_of(row, |x| x);
    let factor = if sum == F::zero() { sum } else { F::one() / sum };
    for x in row {
        *x = (*x * factor).flush();
    }
}
