//! Promises of the public API that an inner change could break unnoticed. The compiler checks them.

#![cfg(feature = "candle")]

use std::fmt::Debug;
use std::sync::{Arc, RwLock};
use std::time::Duration;

use gradwire::autograd::engine::Sweep;
use gradwire::autograd::{Graph, Saved, Updates};
use gradwire::candle::{Candle, Context, Gradient, Operator, Parameter};
use gradwire::candle_core::Tensor;
use gradwire::candle_nn::loss::mse;
use gradwire::checkpoint::Checkpoints;
use gradwire::nn::{
    Batch, CrossEntropy, Model, Pipeline, RemoteModule, Safetensors, Weight, Weights,
};
use gradwire::optim::{DistributedOptimizer, LocalOptimizer, Sgd};
use gradwire::trace::{Recorder, Trace};
use gradwire::*;

const fn shareable<T: Send + Sync + Debug + 'static>() {}
const fn handle<T: Clone + Send + Sync + Debug + 'static>() {}

const _: () = {
    shareable::<(Builder, Failure, GroupEvents, Request, Canceller, link::LinkAgent)>();
    shareable::<(RpcFuture<Tensor>, Model, LocalOptimizer, Updates<Candle>)>();
    handle::<(Worker, Call, Error, Group, LocalMeeting, AgentConfig, Message, wire::Packed)>();
    handle::<(RRef<Model>, RemoteFn<(), Model>, SharedFuture<Tensor>, Snapshot, Recorder, Trace)>();
    handle::<(Context, Gradient, Operator, Parameter, Saved<Candle>, Sweep<Candle>)>();
    handle::<(RemoteModule, Pipeline, Weight, Weights, DistributedOptimizer, Checkpoints)>();
    handle::<(Batch, CrossEntropy, Safetensors, nn::LoadReport, nn::Attention, nn::Dropout)>();
};

/// Every future can be awaited in a task.
fn _futures_are_send(worker: Worker, model: RRef<Model>, loss: RRef<Tensor>, x: Tensor) {
    let task = worker.clone().spawn(async move {
        let (worker, checkpoints) = (&worker, Checkpoints::new(""));
        Builder::new("").join(Group::from_env()?).await?.shutdown().await?;
        worker.ready(0).await?;
        worker.sleep(Duration::ZERO).await;
        worker.barrier(None).await?;
        worker.barrier_among(&worker.roster(), None).await?;
        worker.all_gather(x.clone(), None).await?;
        worker.sync(None).await?;
        worker.events().next().await;
        model.created().await?;
        model.local().await?;
        Recorder::new().gather(worker).await;

        let pipeline = Pipeline::new([model.into()]);
        let weights = pipeline.parameters().await?;
        let optimizer = DistributedOptimizer::new(worker, weights.clone(), Sgd::new(0.1)).await?;
        let optimizer = optimizer.add_group(worker, weights, Sgd::new(0.1)).await?;
        let (batch, files) = (Batch::new(), Safetensors::new(""));
        pipeline.tie(&[""]).await?;
        pipeline.load_report().await?;
        pipeline.loss(&batch, &CrossEntropy::default()).await?;
        autograd::no_grad(|| pipeline.forward_batch(&batch)).await?;
        files.load(pipeline.stages()).await?;
        files.export(worker, pipeline.stages()).await?;
        let step = worker.autograd(async |context| {
            context.backward(&pipeline.forward(&x).await?).await?;
            context.backward_from(&loss, Graph::Keep).await?;
            pipeline.backward(&context, &x, &x, mse).await?;
            pipeline.backward_batch(&context, &batch, &CrossEntropy::default()).await?;
            optimizer.accumulate(&context, 1.0).await?;
            optimizer.gradient_norm(&context).await?;
            Ok(optimizer.step(context).await?)
        });
        step.await?;
        checkpoints.save(worker, [&optimizer], &0).await?;
        checkpoints.load::<u32>(worker, [&optimizer]).await?;
        worker.ask_to_stop(0).await?;
        worker.serve_until_stopped().await?;
        worker.abandon(&Error::new(ErrorKind::Failed, "")).await;
        Ok(worker.shutdown_within(Duration::ZERO).await?)
    });
    task.detach();
}

/// Traits that std's types implement take none of those types' method names.
fn _importing_everything_shadows_nothing(text: String, lock: Arc<RwLock<Option<usize>>>) {
    *lock.write().unwrap() = text.find(':');
}
