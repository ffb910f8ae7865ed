//! The tensors that go into a pipeline, and how they are cut.

use std::collections::BTreeMap;

use candle_core::Tensor;
use gradwire_core::Result;

use crate::error::{error, invalid};

/// Named inputs for the stages of a [`Pipeline`](super::Pipeline), and targets for its loss.
///
/// The first dimension of each tensor is the rows of the batch, unless it is [shared](Self::shared).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Batch {
    inputs: BTreeMap<String, Tensor>,
    shared: BTreeMap<String, Tensor>,
    pub(super) targets: Vec<Tensor>,
}

impl Batch {
    /// An empty batch.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives the input `name`. It goes straight to each stage that takes it.
    pub fn input(mut self, name: &str, tensor: &Tensor) -> Self {
        self.shared.remove(name);
        self.inputs.insert(name.into(), tensor.clone());
        self
    }

    /// Gives an input that every micro-batch gets whole, such as positions that all rows have.
    pub fn shared(mut self, name: &str, tensor: &Tensor) -> Self {
        self.inputs.remove(name);
        self.shared.insert(name.into(), tensor.clone());
        self
    }

    /// Adds a target for the [`Loss`](super::Loss), which gets them in this order.
    pub fn target(mut self, tensor: &Tensor) -> Self {
        self.targets.push(tensor.detach());
        self
    }

    pub(super) fn get(&self, name: &str) -> Option<&Tensor> {
        self.inputs.get(name).or_else(|| self.shared.get(name))
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &String> {
        self.inputs.keys().chain(self.shared.keys())
    }

    pub(super) fn detach(&self) -> Self {
        let mut constant = self.clone();
        let inputs = constant.inputs.values_mut().chain(constant.shared.values_mut());
        inputs.for_each(|tensor| *tensor = tensor.detach());
        constant
    }

    /// At most `count` pieces, whose sizes differ by at most one row.
    pub(super) fn cut(&self, count: usize) -> Result<Vec<Self>> {
        let rows = self.rows()?;
        let count = count.min(rows);
        let start = |piece: usize| piece * (rows / count) + piece.min(rows % count);
        let piece = |index| {
            let mut piece = self.clone();
            for tensor in piece.inputs.values_mut().chain(&mut piece.targets) {
                *tensor = tensor.narrow(0, start(index), start(index + 1) - start(index))?;
            }
            Ok(piece)
        };
        (0..count).map(piece).collect::<candle_core::Result<_>>().map_err(error)
    }

    fn rows(&self) -> Result<usize> {
        let inputs = self.inputs.iter().map(|(name, tensor)| (format!("`{name}`"), tensor.shape()));
        let targets = self.targets.iter().map(|tensor| ("the target".to_owned(), tensor.shape()));
        let mut all = inputs.chain(targets);
        let (name, shape) = all.next().ok_or_else(|| invalid("a batch has no tensor to cut"))?;
        if let Some((other, own)) = all.find(|(_, own)| own.dims().first() != shape.dims().first())
        {
            return Err(invalid(format!("{name} {shape:?} and {other} {own:?} differ in rows")));
        }
        match shape.dims().first() {
            Some(&rows @ 1..) => Ok(rows),
            _ => Err(invalid(format!("a batch of shape {shape:?} has no rows"))),
        }
    }
}
