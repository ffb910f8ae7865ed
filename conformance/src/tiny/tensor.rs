//! Vectors that remember how they were computed.

use std::fmt;
use std::iter::zip;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use gradwire_autograd::engine::{Receipt, TensorId};
use gradwire_core::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

/// Ids grow with time, so a tensor's is greater than its inputs'. Only their order has any effect.
static NEXT_ID: AtomicU64 = AtomicU64::new(0);

/// What a [`Tensor`]'s values are rounded to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Precision {
    /// That of `f32`.
    Single,
    /// That of `f64`.
    Double,
}

/// A vector that never changes. One of a single element is a scalar. Clones share it.
#[derive(Clone)]
pub struct Tensor(Arc<Node>);

struct Node {
    id: TensorId,
    values: Vec<f64>,
    precision: Precision,
    op: Op,
    inputs: Vec<Tensor>,
}

pub(super) enum Op {
    Constant,
    Parameter,
    Received(OnceLock<Receipt>),
    Add,
    Mul,
    Tanh,
    Sum,
    Slice(Range<usize>),
    Convert,
    Hook(Box<dyn Fn() -> Result<(), String> + Send + Sync>),
}

impl Tensor {
    /// A tensor that needs no gradient.
    pub fn constant(values: impl Into<Vec<f64>>) -> Self {
        Self::new(values.into(), Precision::Double, Op::Constant, Vec::new())
    }

    /// A tensor whose gradient a context stores.
    pub fn parameter(values: impl Into<Vec<f64>>) -> Self {
        Self::parameter_of(Precision::Double, values)
    }

    /// The same, in another precision.
    pub fn parameter_of(precision: Precision, values: impl Into<Vec<f64>>) -> Self {
        Self::new(values.into(), precision, Op::Parameter, Vec::new())
    }

    /// Identifies it and its clones.
    pub fn id(&self) -> TensorId {
        self.0.id
    }

    /// Its elements.
    pub fn values(&self) -> &[f64] {
        &self.0.values
    }

    /// What they have been rounded to.
    pub fn precision(&self) -> Precision {
        self.0.precision
    }

    /// Adds a tensor of the same length and precision.
    pub fn add(&self, other: &Self) -> Result<Self> {
        self.check_matches(other)?;
        let values = zip(self.values(), other.values()).map(|(left, right)| left + right);
        Ok(Self::computed(values.collect(), self.precision(), Op::Add, &[self, other]))
    }

    /// Multiplies by a tensor of the same length and precision, element by element.
    pub fn mul(&self, other: &Self) -> Result<Self> {
        self.check_matches(other)?;
        let values = product(self.values(), other.values());
        Ok(Self::computed(values, self.precision(), Op::Mul, &[self, other]))
    }

    /// The hyperbolic tangent of each element.
    #[must_use]
    pub fn tanh(&self) -> Self {
        let values = self.values().iter().map(|value| value.tanh()).collect();
        Self::computed(values, self.precision(), Op::Tanh, &[self])
    }

    /// The sum of the elements, as a scalar.
    #[must_use]
    pub fn sum(&self) -> Self {
        Self::computed(vec![self.values().iter().sum()], self.precision(), Op::Sum, &[self])
    }

    /// The elements in `range`.
    pub fn slice(&self, range: Range<usize>) -> Result<Self> {
        let values = self.values().get(range.clone()).ok_or_else(|| {
            let message = format!("{} elements have no slice {range:?}", self.values().len());
            Error::new(ErrorKind::Invalid, message)
        })?;
        Ok(Self::computed(values.to_vec(), self.precision(), Op::Slice(range), &[self]))
    }

    /// The same values in `precision`.
    #[must_use]
    pub fn to_precision(&self, precision: Precision) -> Self {
        Self::computed(self.values().to_vec(), precision, Op::Convert, &[self])
    }

    /// The same values. Differentiating them calls `hook`, whose error fails the backward pass.
    #[must_use]
    pub fn on_backward(
        &self,
        hook: impl Fn() -> Result<(), String> + Send + Sync + 'static,
    ) -> Self {
        Self::computed(self.values().to_vec(), self.precision(), Op::Hook(Box::new(hook)), &[self])
    }

    pub(super) fn new(
        mut values: Vec<f64>,
        precision: Precision,
        op: Op,
        inputs: Vec<Self>,
    ) -> Self {
        if precision == Precision::Single {
            values.iter_mut().for_each(|value| *value = f64::from(*value as f32));
        }
        let id = TensorId(NEXT_ID.fetch_add(1, Ordering::Relaxed));
        Self(Arc::new(Node { id, values, precision, op, inputs }))
    }

    fn computed(values: Vec<f64>, precision: Precision, op: Op, inputs: &[&Self]) -> Self {
        if inputs.iter().all(|input| matches!(input.op(), Op::Constant)) {
            return Self::new(values, precision, Op::Constant, Vec::new());
        }
        Self::new(values, precision, op, inputs.iter().copied().cloned().collect())
    }

    /// A constant of this tensor's precision.
    pub(super) fn like(&self, values: Vec<f64>) -> Self {
        Self::new(values, self.precision(), Op::Constant, Vec::new())
    }

    pub(super) fn op(&self) -> &Op {
        &self.0.op
    }

    pub(super) fn inputs(&self) -> &[Self] {
        &self.0.inputs
    }

    pub(super) fn check_matches(&self, other: &Self) -> Result<()> {
        let [mine, theirs] =
            [self, other].map(|tensor| (tensor.values().len(), tensor.precision()));
        if mine != theirs {
            let message = format!("the length and precision {theirs:?} do not match {mine:?}");
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        Ok(())
    }

    /// The gradient of each input, given this tensor's.
    pub(super) fn derive(&self, gradient: &[f64]) -> Result<Vec<Vec<f64>>> {
        let input = |index: usize| self.inputs()[index].values();
        Ok(match self.op() {
            Op::Constant | Op::Parameter | Op::Received(_) => Vec::new(),
            Op::Add => vec![gradient.to_vec(), gradient.to_vec()],
            Op::Mul => vec![product(gradient, input(1)), product(gradient, input(0))],
            Op::Tanh => {
                vec![zip(gradient, self.values()).map(|(g, y)| g * (1.0 - y * y)).collect()]
            }
            Op::Sum => vec![vec![gradient[0]; input(0).len()]],
            Op::Slice(range) => {
                let mut padded = vec![0.0; input(0).len()];
                padded[range.clone()].copy_from_slice(gradient);
                vec![padded]
            }
            Op::Convert => vec![gradient.to_vec()],
            Op::Hook(hook) => {
                hook().map_err(|message| Error::new(ErrorKind::Failed, message))?;
                vec![gradient.to_vec()]
            }
        })
    }
}

fn product(left: &[f64], right: &[f64]) -> Vec<f64> {
    zip(left, right).map(|(left, right)| left * right).collect()
}

impl Drop for Node {
    // In a loop, since recursion would overflow the stack on a deep graph.
    fn drop(&mut self) {
        let mut pending = std::mem::take(&mut self.inputs);
        while let Some(Tensor(input)) = pending.pop() {
            if let Some(mut input) = Arc::into_inner(input) {
                pending.append(&mut input.inputs);
            }
        }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({:?}, {:?})", self.values(), self.precision())
    }
}
