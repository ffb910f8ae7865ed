//! A second [`Engine`], of flat vectors and seven operations, that uses only gradwire's public API.
//!
//! It keeps the trait honest, and shows the least that another framework must write. It has no
//! threads and no clock, so under a simulated runtime it repeats exactly.
//!
//! Install it with `gradwire_autograd::install::<Tiny>(builder)`.

mod exact;
mod tensor;

use std::borrow::Borrow;
use std::collections::{BTreeMap, BTreeSet};
use std::iter::zip;
use std::sync::OnceLock;

use gradwire_autograd::Engine;
use gradwire_autograd::engine::{Receipt, Role, Sweep, TensorId, adopt_incoming, mark_outgoing};
use gradwire_core::wire::{self, Foreign};
use gradwire_core::{Buffer, Error, ErrorKind, Result};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

pub use self::exact::{Exact, Term};
use self::tensor::Op;
pub use self::tensor::{Precision, Tensor};

/// The engine for [`Tensor`].
#[derive(Clone, Copy, Debug)]
pub enum Tiny {}

impl Engine for Tiny {
    type Tensor = Tensor;
    type Gradient = Tensor;

    fn id(tensor: &Tensor) -> TensorId {
        tensor.id()
    }

    fn role(tensor: &Tensor) -> Role {
        match tensor.op() {
            Op::Constant => Role::Constant,
            Op::Parameter => Role::Parameter,
            _ => Role::Computed,
        }
    }

    fn unit(loss: &Tensor) -> Result<Option<Tensor>> {
        Ok((loss.values().len() == 1).then(|| loss.like(vec![1.0])))
    }

    fn trace(roots: &[Tensor], visit: impl FnMut(usize, TensorId)) -> Result<()> {
        trace(roots, visit);
        Ok(())
    }

    async fn backward(sweep: Sweep<Self>) -> Result<()> {
        backward(sweep).await
    }

    fn accumulate(total: &Tensor, more: &Tensor) -> Result<Tensor> {
        total.add(more)
    }

    fn copy(tensor: &Tensor) -> Result<Tensor> {
        Ok(tensor.like(tensor.values().to_vec()))
    }

    fn on_received(tensor: &Tensor, receipt: impl FnOnce() -> Receipt) {
        if let Op::Received(place) = tensor.op() {
            place.get_or_init(receipt);
        }
    }
}

/// [`Tiny`], or an engine of the suite whose tensors wrap its.
pub(crate) trait Based:
    Engine<Tensor: Borrow<Tensor> + From<Tensor>, Gradient: From<Tensor>>
{
}

impl Based for Tiny {}

pub(crate) fn trace(roots: &[impl Borrow<Tensor>], mut visit: impl FnMut(usize, TensorId)) {
    for (index, share) in shares(roots).into_iter().enumerate() {
        let computed = share.into_iter().filter(|tensor| Tiny::role(tensor) == Role::Computed);
        computed.for_each(|tensor| visit(index, tensor.id()));
    }
}

pub(crate) async fn backward<E: Based>(sweep: Sweep<E>) -> Result<()> {
    let mut sums = Sums::default();
    for (index, (root, share)) in zip(sweep.roots(), shares(sweep.roots())).enumerate().rev() {
        sums.add(root.borrow(), Tensor::clone(sweep.seed(index).await?.borrow()))?;
        sums.differentiate(&share, |leaf, gradient| match leaf.op() {
            Op::Received(_) => sweep.send_back(leaf.id(), gradient.into()),
            _ => {
                sweep.deposit(leaf.id(), gradient.into());
                Ok(())
            }
        })?;
    }
    Ok(())
}

/// The gradients of the sum of the elements of `loss`, by parameter, with no worker involved.
pub fn local_gradients(loss: &Tensor) -> Result<BTreeMap<TensorId, Tensor>> {
    let (mut sums, mut gradients) = (Sums::default(), BTreeMap::new());
    sums.add(loss, loss.like(vec![1.0; loss.values().len()]))?;
    sums.differentiate(&shares(std::slice::from_ref(loss)).concat(), |leaf, gradient| {
        gradients.extend(matches!(leaf.op(), Op::Parameter).then(|| (leaf.id(), gradient)));
        Ok(())
    })?;
    Ok(gradients)
}

/// For each root, the tensors that it is the first to reach, newest first.
fn shares(roots: &[impl Borrow<Tensor>]) -> Vec<Vec<&Tensor>> {
    let mut seen = BTreeSet::new();
    let share = |root| {
        let (mut share, mut pending) = (Vec::<&Tensor>::new(), vec![root]);
        while let Some(tensor) = pending.pop() {
            if Tiny::role(tensor) != Role::Constant && seen.insert(tensor.id()) {
                share.push(tensor);
                pending.extend(tensor.inputs());
            }
        }
        share.sort_unstable_by_key(|tensor| std::cmp::Reverse(tensor.id()));
        share
    };
    roots.iter().map(Borrow::borrow).map(share).collect()
}

/// The gradients that have been summed so far.
#[derive(Default)]
struct Sums(BTreeMap<TensorId, Tensor>);

impl Sums {
    fn add(&mut self, tensor: &Tensor, gradient: Tensor) -> Result<()> {
        tensor.check_matches(&gradient)?;
        let sum = match self.0.remove(&tensor.id()) {
            Some(earlier) => earlier.add(&gradient)?,
            None => gradient,
        };
        self.0.insert(tensor.id(), sum);
        Ok(())
    }

    fn differentiate(
        &mut self,
        share: &[&Tensor],
        mut at_leaf: impl FnMut(&Tensor, Tensor) -> Result<()>,
    ) -> Result<()> {
        for tensor in share {
            let gradient = self.0.remove(&tensor.id()).ok_or_else(|| {
                Error::new(ErrorKind::Invalid, "a tensor was differentiated before its users")
            })?;
            if tensor.inputs().is_empty() {
                at_leaf(tensor, gradient)?;
                continue;
            }
            for (input, values) in zip(tensor.inputs(), tensor.derive(gradient.values())?) {
                if Tiny::role(input) != Role::Constant {
                    self.add(input, input.like(values))?;
                }
            }
        }
        Ok(())
    }
}

impl Foreign<Tiny> for Tensor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serialize::<Tiny, S>(self, serializer)
    }

    fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize::<Tiny, D>(deserializer)
    }
}

pub(crate) fn serialize<E: Based, S: Serializer>(
    sent: &E::Tensor,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let tensor: &Tensor = sent.borrow();
    let index = wire::attach(Some(tensor.id().0), || {
        let mut buffer = Buffer::from_vec(tensor.values().to_vec());
        mark_outgoing::<E>(&mut buffer, sent, None);
        Ok(buffer)
    });
    (tensor.precision(), index.map_err(ser::Error::custom)?).serialize(serializer)
}

pub(crate) fn deserialize<'de, E: Based, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<E::Tensor, D::Error> {
    let (precision, index) = Deserialize::deserialize(deserializer)?;
    let make = |buffer: Buffer, role| {
        let op = if role == Role::Computed { Op::Received(OnceLock::new()) } else { Op::Constant };
        Ok(Tensor::new(buffer.into_vec()?, precision, op, Vec::new()).into())
    };
    wire::adopt(index, |buffer| adopt_incoming::<E>(buffer, make)).map_err(de::Error::custom)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gradients_agree_with_finite_differences() -> Result<()> {
        let loss = |x: &Tensor| {
            let mixed = x.slice(1..3)?.mul(&x.slice(0..2)?)?.tanh().on_backward(|| Ok(()));
            mixed.sum().add(&x.mul(x)?.to_precision(Precision::Double).sum())
        };
        let (point, step) = ([0.3, -0.7, 1.1], 1e-6);
        let x = Tensor::parameter(point);
        let gradient = local_gradients(&loss(&x)?)?.remove(&x.id()).unwrap();
        for index in 0..point.len() {
            let at = |offset: f64| {
                let mut moved = point;
                moved[index] += offset;
                loss(&Tensor::constant(moved)).map(|loss| loss.values()[0])
            };
            let slope = (at(step)? - at(-step)?) / (2.0 * step);
            assert!((slope - gradient.values()[index]).abs() < 1e-8);
        }
        Ok(())
    }
}
