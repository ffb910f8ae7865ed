//! Workers on which a case can place models that it has built, and so can look into.

use std::sync::Arc;

use gradwire_autograd::candle::candle_core::{self, DType, Device, Tensor};
use gradwire_autograd::candle::{self, WorkerExt};
use gradwire_autograd::nn::{Batch, Linear, Loss, Model, Module, Pipeline, RemoteModule, Weight};
use gradwire_autograd::optim::{DistributedOptimizer, Rule};
use gradwire_core::{Builder, RRef, RemoteFn, Result, Worker};
use parking_lot::Mutex;

use crate::harness::{Outcome, Rig};

const ADOPT: RemoteFn<(), Model> = RemoteFn::opaque("adopt");

pub(crate) struct Team {
    pub(crate) workers: Vec<Worker>,
    waiting: Arc<Mutex<Option<Model>>>,
}

/// A model on some worker, as the first worker holds it.
#[derive(Clone)]
pub(super) struct Placed {
    pub(super) module: RemoteModule,
    pub(super) weights: Vec<Weight>,
}

impl Team {
    pub(crate) async fn new(rig: &Rig, size: u32) -> Outcome<Self> {
        Self::with(rig, size, |_, builder| builder).await
    }

    pub(super) async fn with(
        rig: &Rig,
        size: u32,
        configure: impl Fn(u32, Builder) -> Builder,
    ) -> Outcome<Self> {
        let waiting = Arc::new(Mutex::new(None));
        let workers = rig.group(size, |rank, builder| {
            let waiting = waiting.clone();
            configure(rank, candle::install(builder))
                .serve_blocking(ADOPT, move |_, ()| Ok(waiting.lock().take().ok_or("no model")?))
        });
        Ok(Self { workers: workers.await?, waiting })
    }

    pub(crate) fn driver(&self) -> &Worker {
        &self.workers[0]
    }

    pub(super) async fn place(&self, owner: u32, model: Model) -> Outcome<Placed> {
        let weights = model.parameters();
        *self.waiting.lock() = Some(model);
        let module = RemoteModule::new(self.driver(), owner, ADOPT, ())?;
        module.reference().created().await?;
        Ok(Placed { module, weights })
    }

    /// A plain pipeline of `models`, from the second worker on.
    pub(crate) async fn chain(&self, models: impl IntoIterator<Item = Model>) -> Outcome<Pipeline> {
        let mut modules = Vec::new();
        for (owner, model) in (1..).zip(models) {
            modules.push(self.place(owner, model).await?.module);
        }
        Ok(Pipeline::new(modules))
    }

    /// The loss of `micro_batches`, and the elements of all the gradients that it gives.
    pub(super) async fn learn(
        &self,
        pipeline: &Pipeline,
        micro_batches: &[Batch],
        loss: &impl Loss,
    ) -> Result<(f64, Vec<f64>)> {
        let pass = self.driver().autograd(async |context| {
            let loss = pipeline.backward_micro_batches(&context, micro_batches, loss).await?;
            let mut elements = Vec::new();
            for module in pipeline.stages() {
                for gradient in module.gradients(&context).await?.values() {
                    elements.extend(flat(&gradient.to_dense()?));
                }
            }
            Ok((loss, elements))
        });
        pass.await
    }

    /// In the calls of all workers so far.
    pub(super) fn bytes_moved(&self) -> u64 {
        let traffic = self.workers.iter().flat_map(|worker| worker.snapshot().traffic);
        traffic.map(|traffic| traffic.bytes_sent + traffic.bytes_received).sum()
    }

    /// In the replies to one worker's calls.
    pub(super) fn bytes_received(&self, rank: usize) -> u64 {
        self.workers[rank].snapshot().traffic.iter().map(|traffic| traffic.bytes_received).sum()
    }

    pub(super) async fn optimizer(
        &self,
        models: &[&Placed],
        rule: impl Rule,
    ) -> Result<DistributedOptimizer> {
        DistributedOptimizer::new(self.driver(), references(models).await?, rule).await
    }

    /// One step on the sum of the outputs of `models`, each for `input`.
    pub(super) async fn step(
        &self,
        optimizer: &DistributedOptimizer,
        models: &[&Placed],
        input: &Tensor,
    ) -> Result<()> {
        let step = self.driver().autograd(async |context| {
            for model in models {
                context.backward(&model.module.forward(input).await?.sum_all()?).await?;
            }
            Ok(optimizer.step(context).await?)
        });
        step.await
    }
}

impl Placed {
    /// The elements of all of its weights.
    pub(super) fn values(&self) -> Vec<f64> {
        values(&self.weights)
    }
}

pub(super) async fn references(models: &[&Placed]) -> Result<Vec<RRef<Weight>>> {
    let mut references = Vec::new();
    for model in models {
        references.extend(model.module.parameters().await?);
    }
    Ok(references)
}

/// The same elements as [`Team::learn`] gives, from candle's own backward pass.
pub(super) fn gradients_alone(models: &[Model], loss: &Tensor) -> candle_core::Result<Vec<f64>> {
    let (gradients, weights) = (loss.backward()?, models.iter().flat_map(Model::parameters));
    Ok(weights.filter_map(|weight| gradients.get(weight.tensor()).map(flat)).flatten().collect())
}

/// Multiplies its input by one weight, element by element, with candle's own operator.
pub(super) fn scaling(name: &str, first: &Tensor) -> candle_core::Result<Model> {
    Model::build(name, 0, |weights| {
        let weight = weights.insert("weight", first)?;
        Ok(move |x: &Tensor| x * weight.tensor())
    })
}

/// A linear layer and `tanh`.
pub(crate) fn dense(name: &str, inputs: usize, outputs: usize) -> candle_core::Result<Model> {
    Model::build(name, 1, |weights| {
        let linear = Linear::new(weights, inputs, outputs)?;
        Ok(move |x: &Tensor| linear.forward(x)?.tanh())
    })
}

pub(super) fn vector(elements: &[f32]) -> Tensor {
    Tensor::new(elements, &Device::Cpu).expect("any slice is a tensor")
}

/// A matrix of varied numbers between -1 and 1, which differ with `salt`.
pub(crate) fn matrix(rows: usize, columns: usize, salt: usize) -> Tensor {
    let elements = (0..rows * columns).map(|index| ((index * index + 7 * salt) as f32).sin());
    vector(&Vec::from_iter(elements)).reshape((rows, columns)).expect("the sizes agree")
}

pub(crate) fn flat(tensor: &Tensor) -> Vec<f64> {
    let elements = tensor.flatten_all().and_then(|all| all.to_dtype(DType::F64)?.to_vec1());
    elements.expect("the tensor holds numbers")
}

pub(crate) fn values(weights: &[Weight]) -> Vec<f64> {
    weights.iter().flat_map(|weight| flat(weight.tensor())).collect()
}

#[track_caller]
pub(crate) fn assert_close(what: &str, actual: &[f64], expected: &[f64], tolerance: f64) {
    assert_eq!(actual.len(), expected.len(), "{what}");
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let is_close = (actual - expected).abs() <= tolerance;
        assert!(is_close, "{what}: element {index} is {actual}, not {expected}");
    }
}
