//! A forward pass that drops its graph, and builds it again in backward.
//!
//! candle's operators have one output and at most three inputs, so a module of any arity takes several:
//!
//! ```text
//! inputs, variables -> one tap each -> hub -> one operator for each output
//! ```
//!
//! The hub runs the module again. The gradients that it takes and gives differ in type and shape, so they
//! wait in a [`Lockers`], and only their numbers flow through candle. That keeps apart two passes that go
//! through one graph at the same time.

use std::iter::zip;
use std::sync::Arc;

use candle_core::{Device, Result, Tensor, Var, bail};
use gradwire_autograd_core::engine::on_large_stack;
use gradwire_autograd_core::with_grad_enabled;
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use safetensors::View;

use super::module::AnyModule;
use super::statistics::Statistics;
use crate::engine::anchor;
use crate::float::on_cpu;
use crate::nn::ops::record::{Backward, record, record_storage};
use crate::nn::weight::Weight;

/// Gradients by number, with the last number that was given out. None has 0.
#[derive(Default)]
struct Lockers(Mutex<(FxHashMap<u64, Tensor>, u64)>);

impl Lockers {
    fn put(&self, gradient: Option<Tensor>) -> f64 {
        let Some(gradient) = gradient else { return 0.0 };
        let (gradients, last) = &mut *self.0.lock();
        *last += 1;
        gradients.insert(*last, gradient);
        *last as f64
    }

    fn take(&self, number: f64) -> Option<Tensor> {
        self.0.lock().0.remove(&(number as u64))
    }
}

/// One run of the module, on inputs that are cut off from their own graphs.
struct Run {
    /// The variable under each input that needs a gradient.
    leaves: Vec<Tensor>,
    outputs: Vec<Tensor>,
}

/// What is needed to run the module again.
struct Saved {
    module: AnyModule,
    statistics: Statistics,
    /// Constants, each with whether it needs a gradient.
    inputs: Vec<(Tensor, bool)>,
    training: bool,
}

impl Saved {
    fn run(&self) -> Result<Run> {
        let (mut leaves, mut inputs) = (Vec::new(), Vec::new());
        for (input, is_tracked) in &self.inputs {
            if !is_tracked {
                inputs.push(input.clone());
                continue;
            }
            let leaf = Var::from_tensor(input)?.into_inner();
            // Given a variable, a layer would deposit its gradient as it does a weight's.
            inputs.push(leaf.reshape(leaf.shape())?);
            leaves.push(leaf);
        }
        let outputs = with_grad_enabled(true, || self.module.forward(&inputs, self.training))?;
        Ok(Run { leaves, outputs })
    }
}

impl Run {
    /// The variables that the module has used, in a fixed order.
    fn variables(&self) -> Vec<Tensor> {
        let mut seen = FxHashSet::from_iter(self.leaves.iter().map(Tensor::id));
        on_large_stack(|| {
            let nodes = self.outputs.iter().flat_map(Tensor::sorted_nodes);
            nodes.filter(|node| node.is_variable() && seen.insert(node.id())).cloned().collect()
        })
    }
}

/// What the first run showed, and the second must show again.
struct Expected {
    /// A checksum of each.
    outputs: Vec<u32>,
    variables: Vec<Tensor>,
    /// The weights with their versions, unless any will do.
    weights: Option<(Arc<[Weight]>, Vec<u64>)>,
}

impl Expected {
    fn check(&self, run: &Run) -> Result<()> {
        if let Some((weights, versions)) = &self.weights {
            let has_changed =
                |(weight, then): &(&Weight, &u64)| weight.parameter().version() != **then;
            if let Some((weight, _)) = zip(&**weights, versions).find(has_changed) {
                bail!("`{}` was updated before its forward pass could be recomputed", weight.name())
            }
        }
        let ids = |tensors: &[Tensor]| Vec::from_iter(tensors.iter().map(Tensor::id));
        let is_same = |(old, new): (&u32, &Tensor)| self.weights.is_none() || *old == checksum(new);
        if ids(&self.variables) != ids(&run.variables())
            || self.outputs.len() != run.outputs.len()
            || !zip(&self.outputs, &run.outputs).all(is_same)
        {
            bail!(
                "a recomputed forward pass differs from the first. The module must make no calls, keep \
                 its weights, and draw no random numbers: use gradwire's `Dropout`, not candle's"
            )
        }
        Ok(())
    }
}

fn checksum(tensor: &Tensor) -> u32 {
    crc32fast::hash(&tensor.data())
}

/// `weights` are those that must not be updated before the backward pass.
pub(super) fn forward(
    module: &AnyModule,
    statistics: &Statistics,
    weights: Option<Arc<[Weight]>>,
    inputs: &[Tensor],
    training: bool,
) -> Result<Vec<Tensor>> {
    let is_tracked = |tensor: &Tensor| tensor.track_op() && tensor.dtype().is_float();
    let saved = Saved {
        module: module.clone(),
        statistics: statistics.clone(),
        inputs: inputs.iter().map(|input| (input.detach(), is_tracked(input))).collect(),
        training,
    };
    let versions = |all: &[Weight]| all.iter().map(|it| it.parameter().version()).collect();
    let weights = weights.map(|all| (all.clone(), versions(&all)));
    let run = saved.run()?;
    let variables = run.variables();
    let outputs = Vec::from_iter(run.outputs.iter().map(Tensor::detach));
    let needs_gradient = Vec::from_iter(run.outputs.iter().map(is_tracked));
    on_large_stack(|| drop(run));

    let lockers = Arc::new(Lockers::default());
    let sources = inputs.iter().filter(|input| is_tracked(input)).chain(&variables);
    let taps = sources.map(|source| tap(source, lockers.clone())).collect::<Result<Vec<_>>>()?;
    if taps.is_empty() {
        return Ok(outputs);
    }
    let expected = Expected { outputs: outputs.iter().map(checksum).collect(), variables, weights };
    let (count, own_lockers) = (outputs.len(), lockers.clone());
    let hub = record(&[&Tensor::cat(&taps, 0)?], (vec![0f64; count], count), move |backward| {
        let numbers = backward.gradient.to_vec1()?.into_iter();
        let seeds = numbers.map(|number| own_lockers.take(number)).collect();
        let gradients = on_large_stack(|| differentiate(&saved, &expected, seeds))?;
        let numbers = gradients.into_iter().map(|gradient| own_lockers.put(gradient));
        Ok([Some(Tensor::from_iter(numbers, &Device::Cpu)?), None, None])
    })?;
    let attach = |(index, (output, needs_gradient)): (usize, (Tensor, bool))| {
        if !needs_gradient {
            return Ok(output);
        }
        let (lockers, values) = (lockers.clone(), output.force_contiguous()?);
        let storage = on_cpu(&values.storage_and_layout().0)?.clone();
        let backward = move |backward: Backward<'_>| {
            let mut numbers = vec![0f64; count];
            numbers[index] = lockers.put(Some(backward.gradient.clone()));
            Ok([Some(Tensor::new(numbers, &Device::Cpu)?), None, None])
        };
        let output = (storage, output.shape().clone());
        record_storage(&[&hub], output, Box::new(backward))
    };
    zip(outputs, needs_gradient).enumerate().map(attach).collect()
}

fn tap(source: &Tensor, lockers: Arc<Lockers>) -> Result<Tensor> {
    // With a variable beneath it, a tap is part of the pass even if its source leads to none.
    record(&[source, &anchor()], (vec![0f64], 1), move |backward| {
        let (source, number) = (backward.inputs[0], backward.gradient.to_vec1()?[0]);
        let gradient = match lockers.take(number) {
            None if !source.is_variable() => Some(source.zeros_like()?),
            gradient => gradient,
        };
        Ok([gradient, None, None])
    })
}

/// The gradients of the tracked inputs, and then those of the variables that were not deposited.
fn differentiate(
    saved: &Saved,
    expected: &Expected,
    seeds: Vec<Option<Tensor>>,
) -> Result<Vec<Option<Tensor>>> {
    let run = saved.statistics.unchanged(|| saved.run())?;
    expected.check(&run)?;
    let root = |(output, seed): (&Tensor, Option<Tensor>)| {
        let seed = seed?;
        let backward = move |_: Backward<'_>| Ok([Some(seed.clone()), None, None]);
        Some(with_grad_enabled(true, || record(&[output], (vec![0f32], 1), backward)))
    };
    let roots = zip(&run.outputs, seeds).filter_map(root).collect::<Result<Vec<_>>>()?;
    let mut store = Tensor::cat(&roots, 0)?.backward()?;
    let sources = run.leaves.iter().chain(&expected.variables);
    Ok(sources.map(|source| store.remove(source).map(|gradient| gradient.detach())).collect())
}
