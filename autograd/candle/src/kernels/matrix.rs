//! Products of matrices that lie inside larger arrays, as an attention's heads do.
//!
//! candle's product wants dense operands and makes a new result, so each head would be copied in and
//! out. It calls the same crate, whose one function takes pointers.

#![allow(unsafe_code)]

use gemm::Parallelism;

use super::real::Real;

#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a, F> {
    elements: &'a [F],
    /// For the rows and then the columns: how many there are, and how far apart.
    axes: [(usize, usize); 2],
}

/// What a product does with what is in its place.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Write {
    Replace,
    Add,
}

impl<'a, F> Matrix<'a, F> {
    /// It begins with `elements`, and its rows are `stride` apart.
    pub(crate) fn new(elements: &'a [F], rows: usize, columns: usize, stride: usize) -> Self {
        let axes = [(rows, stride), (columns, 1)];
        assert!(fits(axes, elements.len()), "a matrix passes the end of its array");
        Self { elements, axes }
    }

    pub(crate) fn t(self) -> Self {
        Self { axes: [self.axes[1], self.axes[0]], ..self }
    }
}

fn fits(axes: [(usize, usize); 2], length: usize) -> bool {
    let further = |last: usize, &(count, stride): &(usize, usize)| {
        last.checked_add((count - 1).checked_mul(stride)?)
    };
    axes.iter().any(|&(count, _)| count == 0)
        || axes.iter().try_fold(0, further).is_some_and(|last| last < length)
}

/// Writes `scale * left * right` to the matrix that begins with `result` and has rows `stride` apart.
pub(crate) fn multiply<F: Real>(
    (result, stride): (&mut [F], usize),
    write: Write,
    scale: F,
    left: Matrix<'_, F>,
    right: Matrix<'_, F>,
) {
    let ([(rows, left_down), (depth, left_across)], [(inner, right_down), (columns, right_across)]) =
        (left.axes, right.axes);
    assert!(
        depth == inner && columns <= stride && fits([(rows, stride), (columns, 1)], result.len())
    );
    let parallelism = match super::is_worth_threads(rows * columns) {
        true => Parallelism::Rayon(rayon::current_num_threads()),
        false => Parallelism::None,
    };
    // SAFETY: `Matrix::new` and the assertion above have checked that every element which the sizes and
    // strides reach lies inside its slice, and that the result's rows do not overlap. The result is
    // borrowed mutably, so it overlaps no operand. `F` is `f32` or `f64`, which `gemm` takes.
    unsafe {
        gemm::gemm(
            rows,
            columns,
            depth,
            result.as_mut_ptr(),
            1,
            stride.cast_signed(),
            write == Write::Add,
            left.elements.as_ptr(),
            left_across.cast_signed(),
            left_down.cast_signed(),
            right.elements.as_ptr(),
            right_across.cast_signed(),
            right_down.cast_signed(),
            F::one(),
            scale,
            false,
            false,
            false,
            parallelism,
        );
    }
}
