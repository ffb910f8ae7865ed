//! The running statistics of candle's batch norm, which a forward pass changes in place.

use std::iter::zip;
use std::sync::Arc;

use candle_core::{DType, Result, Tensor, bail};
use parking_lot::{Mutex, ReentrantMutex};

use crate::float;
use crate::nn::weight::{Weight, is_statistic};

/// Clones share them.
#[derive(Clone)]
pub(super) struct Statistics {
    weights: Arc<[Weight]>,
    /// Passes may overlap, so one that begins may already see what another is about to put back.
    last_finite: Arc<Mutex<Option<Vec<Tensor>>>>,
    turn: Arc<ReentrantMutex<()>>,
}

impl Statistics {
    pub(super) fn among(weights: &[Weight]) -> Self {
        let weights = weights.iter().filter(|it| is_statistic(it.name())).cloned().collect();
        Self { weights, last_finite: Arc::default(), turn: Arc::default() }
    }

    /// Runs a forward pass on `inputs`, and refuses it if it makes a statistic non-finite.
    pub(super) fn keep_finite<T>(
        &self,
        inputs: &[Tensor],
        run: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if self.weights.is_empty() {
            return run();
        }
        let before = self.values()?;
        if self.first_non_finite(&before)?.is_none() {
            *self.last_finite.lock() = Some(before);
        }
        let outcome = run();
        let Some(weight) = self.first_non_finite(&self.values()?)? else { return outcome };
        let Some(last_finite) = self.last_finite.lock().clone() else { return outcome };
        self.put_back(&last_finite)?;
        bail!(
            "inputs of shape {:?} would make `{}` non-finite. Batch norm needs finite inputs, and more \
             than one value in each channel: cut the batch into fewer micro-batches",
            Vec::from_iter(inputs.iter().map(Tensor::shape)),
            weight.name()
        )
    }

    /// Runs a forward pass that has been counted already.
    pub(super) fn unchanged<T>(&self, run: impl FnOnce() -> Result<T>) -> Result<T> {
        self.in_turn(|| {
            let before = self.values()?;
            let outcome = run();
            self.put_back(&before).and(outcome)
        })
    }

    /// Keeps a pass apart from those that are [`unchanged`](Self::unchanged), which would undo its update.
    pub(super) fn in_turn<T>(&self, run: impl FnOnce() -> T) -> T {
        let _turn = (!self.weights.is_empty()).then(|| self.turn.lock());
        run()
    }

    fn values(&self) -> Result<Vec<Tensor>> {
        self.weights.iter().map(Weight::values).collect()
    }

    fn put_back(&self, values: &[Tensor]) -> Result<()> {
        zip(&*self.weights, values).try_for_each(|(it, values)| float::assign(it.tensor(), values))
    }

    fn first_non_finite(&self, values: &[Tensor]) -> Result<Option<&Weight>> {
        for (weight, values) in zip(&*self.weights, values) {
            if !values.to_dtype(DType::F64)?.sum_all()?.to_scalar::<f64>()?.is_finite() {
                return Ok(Some(weight));
            }
        }
        Ok(None)
    }
}
