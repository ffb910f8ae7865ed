//! Losses of logits. They are `f32` for logits of half precision, in which a sum would overflow.

use candle_core::{DType, Result, Tensor, bail};

use super::record::{Backward, gradient_of, integers, record};
use crate::float::{read, read2, widen, with_float};
use crate::kernels::{Real, from_rows, log_sum_exp, zip_with};

/// The mean of the negative log-probabilities of `labels`, but for those that are `ignore_index`.
///
/// The classes are the last dimension of `logits`, and `labels` has the others. If every label is
/// ignored, the loss is 0.
pub fn cross_entropy(logits: &Tensor, labels: &Tensor, ignore_index: i64) -> Result<Tensor> {
    let count = count_labels(labels, ignore_index)?.max(1);
    cross_entropy_sum(logits, labels, ignore_index)? / count as f64
}

/// The mean cross-entropy between `targets`, which are probabilities, and the sigmoids of `logits`.
///
/// It is finite for any finite logit.
pub fn binary_cross_entropy_with_logits(logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
    binary_cross_entropy_sum(logits, targets)? / logits.elem_count().max(1) as f64
}

pub(crate) fn count_labels(labels: &Tensor, ignore_index: i64) -> Result<usize> {
    Ok(integers("the labels", labels)?.iter().filter(|&&label| label != ignore_index).count())
}

pub(crate) fn cross_entropy_sum(
    logits: &Tensor,
    labels: &Tensor,
    ignore_index: i64,
) -> Result<Tensor> {
    let Some((&classes, _)) = logits.dims().split_last().filter(|(_, rest)| *rest == labels.dims())
    else {
        bail!("labels of shape {:?} do not fit logits of {:?}", labels.shape(), logits.shape())
    };
    let class = |label: i64| match usize::try_from(label) {
        _ if label == ignore_index => Ok(None),
        Ok(class) if class < classes => Ok(Some(class)),
        _ => bail!("the label {label} is none of the {classes} classes, and is not ignored"),
    };
    let labels = integers("the labels", labels)?.into_iter().map(class).collect::<Result<_>>()?;
    with_float!(logits.dtype(), F => categorical::<F>(&widen(logits)?, classes, labels))
}

fn categorical<F: Real>(
    logits: &Tensor,
    classes: usize,
    labels: Vec<Option<usize>>,
) -> Result<Tensor> {
    let (totals, sum) = read(logits, |all: &[F]| {
        let logits = |row: usize| &all[row * classes..][..classes];
        let totals: Vec<F> = from_rows(
            2 * labels.len(),
            2,
            #[inline(always)]
            |row, total| {
                if labels[row].is_some() {
                    (total[0], total[1]) = log_sum_exp(logits(row));
                }
            },
        );
        let loss = |(row, label): (usize, &Option<usize>)| {
            Some((totals[2 * row] - logits(row)[(*label)?] + totals[2 * row + 1]).to_f64())
        };
        let sum: f64 = labels.iter().enumerate().filter_map(loss).sum();
        (totals, sum)
    })?;
    record(
        &[logits],
        (vec![F::of(sum)], ()),
        move |Backward { inputs: [x, ..], gradient, .. }| {
            let scale = gradient.to_scalar::<F>()?;
            let for_x = read(x, |all: &[F]| {
                from_rows(
                    all.len(),
                    classes,
                    #[inline(always)]
                    |row, for_x| {
                        let Some(label) = labels[row] else { return };
                        let (shift, total) = (totals[2 * row], totals[2 * row + 1]);
                        for (for_x, &logit) in for_x.iter_mut().zip(&all[row * classes..]) {
                            *for_x = (scale * (logit - shift - total).exp()).flush();
                        }
                        for_x[label] -= scale;
                    },
                )
            })?;
            Ok([gradient_of(x, for_x)?, None, None])
        },
    )
}

pub(crate) fn binary_cross_entropy_sum(logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
    if logits.shape() != targets.shape() {
        bail!("targets of shape {:?} do not fit logits of {:?}", targets.shape(), logits.shape())
    }
    let logits = widen(logits)?;
    with_float!(logits.dtype(), F => binary::<F>(&logits, &targets.to_dtype(logits.dtype())?))
}

/// `ln(1 + x)` for `x` from 0 to 1. In `f32` it is the series of `2 atanh(x / (2 + x))`, which vectorises.
#[inline(always)]
fn ln_1p<F: Real>(x: F) -> F {
    if F::DTYPE == DType::F64 {
        return F::of(x.to_f64().ln_1p());
    }
    let (ratio, mut series) = (x / (F::of(2.0) + x), F::zero());
    for odd in [15.0, 13.0, 11.0, 9.0, 7.0, 5.0, 3.0, 1.0] {
        series = series * ratio * ratio + F::of(2.0 / odd);
    }
    ratio * series
}

fn binary<F: Real>(logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
    let losses = read2((logits, targets), |logits: &[F], targets| {
        zip_with(
            logits,
            targets,
            #[inline(always)]
            |logit, target| {
                let weight = if logit > F::zero() { F::one() - target } else { -target };
                weight * logit + ln_1p((-logit.abs()).exp())
            },
        )
    })?;
    let sum = vec![F::of(losses.iter().map(|loss| loss.to_f64()).sum())];
    record(
        &[logits, targets],
        (sum, ()),
        |Backward { inputs: [x, targets, _], gradient, .. }| {
            let scale = gradient.to_scalar::<F>()?;
            let for_x = read2((x, targets), |logits: &[F], targets| {
                zip_with(
                    logits,
                    targets,
                    #[inline(always)]
                    |logit, target| (scale * (logit.sigmoid() - target)).flush(),
                )
            })?;
            let for_targets =
                targets.track_op().then(|| x.detach() * -scale.to_f64()).transpose()?;
            Ok([gradient_of(x, for_x)?, for_targets, None])
        },
    )
}
