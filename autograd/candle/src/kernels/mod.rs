//! Arithmetic on slices, with the widest vectors that the processor has.
//!
//! The loops are plain Rust, which the compiler vectorises once for each instruction set. That takes
//! inlining, so every closure and function inside [`vectorized`] is `#[inline(always)]`. Rust fuses and
//! reorders nothing, so all but the matrix products give the same bits on every processor.

mod matrix;
mod real;
mod reduce;

use rayon::prelude::*;

pub(crate) use self::matrix::{Matrix, Write, multiply};
pub(crate) use self::real::Real;
pub(crate) use self::reduce::{dot, log_sum_exp, softmax, sum_of};

/// Work on fewer elements is not worth waking a thread.
const FEWEST_ELEMENTS_A_TASK: usize = 1 << 16;
/// So many fit in the first level of cache, with their inputs.
const ELEMENTS_IN_CACHE: usize = 1 << 11;

#[inline]
pub(crate) fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(work)
}

/// Whether work on so many elements should go to the threads that candle's products use.
pub(crate) fn is_worth_threads(elements: usize) -> bool {
    elements >= 2 * FEWEST_ELEMENTS_A_TASK && rayon::current_num_threads() > 1
}

/// Makes `length` elements, by calling `fill` with the index of each row of `width`, and that row.
///
/// The last row may be short.
pub(crate) fn from_rows<F: Real>(
    length: usize,
    width: usize,
    fill: impl Fn(usize, &mut [F]) + Sync,
) -> Vec<F> {
    let width = width.max(1);
    let fill_from = |first: usize, rows: &mut [F]| {
        vectorized(
            #[inline(always)]
            || {
                for (index, row) in rows.chunks_mut(width).enumerate() {
                    fill(first + index, row);
                }
            },
        );
    };
    if is_worth_threads(length) {
        let (mut all, rows) = (vec![F::zero(); length], FEWEST_ELEMENTS_A_TASK.div_ceil(width));
        let tasks = all.par_chunks_mut(rows * width).enumerate();
        tasks.for_each(|(task, part)| fill_from(task * rows, part));
        return all;
    }
    // Clearing all at once would be a pass of its own over memory.
    let (mut all, block) = (Vec::with_capacity(length), ELEMENTS_IN_CACHE.next_multiple_of(width));
    for start in (0..length).step_by(block) {
        all.resize(length.min(start + block), F::zero());
        fill_from(start / width, &mut all[start..]);
    }
    all
}

/// `combine` of each pair of elements. Both slices have the same length.
pub(crate) fn zip_with<F: Real>(
    left: &[F],
    right: &[F],
    combine: impl Fn(F, F) -> F + Sync,
) -> Vec<F> {
    from_rows(
        left.len(),
        ELEMENTS_IN_CACHE,
        #[inline(always)]
        |part, results| {
            let start = part * ELEMENTS_IN_CACHE;
            for ((result, &x), &y) in results.iter_mut().zip(&left[start..]).zip(&right[start..]) {
                *result = combine(x, y);
            }
        },
    )
}
