//! Losses that the last stage computes.

use candle_core::{Result, Tensor, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::float::widen;
use crate::nn::ops::loss::{binary_cross_entropy_sum, count_labels, cross_entropy_sum};

/// A loss as a sum of terms, with their count. The value holds its settings, and travels to the last stage.
///
/// A batch's loss is the sum over its micro-batches divided by the count over them, so a padded target
/// weighs nothing however the batch is cut. A loss of your own must be [served](super::serve_loss) by the
/// last stage's worker.
pub trait Loss: Clone + Serialize + DeserializeOwned + Send + Sync + 'static {
    /// The name of the function that computes it.
    const NAME: &'static str;

    /// How many terms `targets` give, or their total weight.
    ///
    /// It needs no outputs, so the first micro-batch can go backward before the last has gone forward.
    fn count(&self, targets: &[Tensor]) -> Result<f64>;

    /// The sum of the terms, as a scalar, for the last stage's `outputs`.
    fn sum(&self, outputs: &[Tensor], targets: &[Tensor]) -> Result<Tensor>;
}

/// [Cross-entropy](crate::nn::ops::cross_entropy) between one output of logits and one target of labels.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CrossEntropy {
    ignore_index: i64,
}

impl CrossEntropy {
    /// Leaves out the labels that are `ignore_index`. The default leaves out -100, as PyTorch does.
    pub fn ignoring(ignore_index: i64) -> Self {
        Self { ignore_index }
    }
}

impl Default for CrossEntropy {
    fn default() -> Self {
        Self::ignoring(-100)
    }
}

impl Loss for CrossEntropy {
    const NAME: &'static str = "gradwire.loss.cross_entropy";

    fn count(&self, targets: &[Tensor]) -> Result<f64> {
        Ok(count_labels(one("target", targets)?, self.ignore_index)? as f64)
    }

    fn sum(&self, outputs: &[Tensor], targets: &[Tensor]) -> Result<Tensor> {
        cross_entropy_sum(one("output", outputs)?, one("target", targets)?, self.ignore_index)
    }
}

/// [Binary cross-entropy](crate::nn::ops::binary_cross_entropy_with_logits) between one output of logits
/// and one target of probabilities.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct BinaryCrossEntropyWithLogits;

impl Loss for BinaryCrossEntropyWithLogits {
    const NAME: &'static str = "gradwire.loss.binary_cross_entropy";

    fn count(&self, targets: &[Tensor]) -> Result<f64> {
        Ok(one("target", targets)?.elem_count() as f64)
    }

    fn sum(&self, outputs: &[Tensor], targets: &[Tensor]) -> Result<Tensor> {
        binary_cross_entropy_sum(one("output", outputs)?, one("target", targets)?)
    }
}

/// The squared differences between one output and one target of its shape.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct MeanSquaredError;

impl Loss for MeanSquaredError {
    const NAME: &'static str = "gradwire.loss.squared_error";

    fn count(&self, targets: &[Tensor]) -> Result<f64> {
        Ok(one("target", targets)?.elem_count() as f64)
    }

    fn sum(&self, outputs: &[Tensor], targets: &[Tensor]) -> Result<Tensor> {
        let output = widen(one("output", outputs)?)?;
        (&output - one("target", targets)?.to_dtype(output.dtype())?)?.sqr()?.sum_all()
    }
}

fn one<'a>(what: &str, tensors: &'a [Tensor]) -> Result<&'a Tensor> {
    match tensors {
        [tensor] => Ok(tensor),
        _ => bail!("the loss takes one {what}, and got {}", tensors.len()),
    }
}
