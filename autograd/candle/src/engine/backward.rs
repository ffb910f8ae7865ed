//! A sweep as one call of candle's `backward`.
//!
//! Each root is wrapped in a scalar op whose backward gives the root's seed, and the scalars are
//! joined in order. candle sorts depth first, so it meets them last to first, and finishes what only
//! the later roots reach before it asks for an earlier seed.

use std::cell::{Cell, RefCell};
use std::pin::pin;
use std::rc::Rc;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, CustomOp1, DType, Device, Layout, Shape, Storage, Tensor};
use futures_util::FutureExt;
use gradwire_autograd_core::engine::{Engine, Receipt, Sweep, TensorId, on_large_stack};
use gradwire_core::{Error, ErrorKind, Result, block_within, try_block_on};
use parking_lot::Mutex;

use super::coroutine;
use super::gradient::Gradient;
use super::suspending::SuspendingOps;
use super::types::Candle;
use super::waiting::WaitingSweeps;
use crate::error::error;

/// A graph of fewer operations can be dropped on any thread's own stack.
const SHALLOW_OPERATIONS: usize = 4096;

/// Takes a term of a variable's gradient.
type Sink = Rc<dyn Fn(TensorId, Gradient) -> candle_core::Result<()>>;

struct Active {
    sweep: Sweep<Candle>,
    /// candle's errors cannot carry ours, so the cause waits here.
    failure: Option<Error>,
}

thread_local! {
    /// The sweep that candle is running on this thread, since it passes its ops no state.
    static ACTIVE: RefCell<Option<Active>> = const { RefCell::new(None) };
    /// That of the [`local_backward_into`] that this thread is running.
    static LOCAL: RefCell<Option<Sink>> = const { RefCell::new(None) };
    /// The tensor that this thread last received, and the place in its op for its receipt. candle
    /// gives no way from a tensor to its op.
    static LAST_RECEIVED: Cell<Option<(TensorId, Weak<OnceLock<Receipt>>)>> = const { Cell::new(None) };
}

/// Calls `work` with this thread's sweep. In a program's own `backward` there is none.
fn with_sweep<T>(work: impl FnOnce(&Sweep<Candle>) -> Result<T>) -> candle_core::Result<Option<T>> {
    let sweep = ACTIVE.with_borrow(|active| Some(active.as_ref()?.sweep.clone()));
    sweep.as_ref().map(work).transpose().map_err(|failure| {
        let text = candle_core::Error::msg(&failure);
        ACTIVE
            .with_borrow_mut(|active| active.as_mut().map(|active| active.failure = Some(failure)));
        text
    })
}

pub(super) async fn run(sweep: Sweep<Candle>) -> Result<()> {
    // Parameters that were sent as they are get their seeds, and candle need not run.
    if sweep.roots().iter().all(Tensor::is_variable) {
        for (index, root) in sweep.roots().iter().enumerate() {
            let seed = fit(sweep.seed(index).await?, root)?;
            sweep.deposit(Candle::id(root), Gradient::Dense(seed));
        }
        return Ok(());
    }
    if sweep.is_ready() && !SuspendingOps::exist_on(sweep.worker()) {
        return on_large_stack(|| differentiate(&sweep));
    }
    // candle's backward is one call, so it keeps a stack while it waits for a seed or in an op.
    let operations =
        || on_large_stack(|| Ok(join(sweep.roots()).map_err(error)?.0.sorted_nodes().len()));
    let (waiting, own) = (sweep.worker_local::<WaitingSweeps>(), sweep.clone());
    waiting.run(&**sweep.worker().runtime(), operations, move || differentiate(&own)).await
}

/// Puts back the sweep that was active on this thread.
struct Restore(Option<Active>);

impl Drop for Restore {
    fn drop(&mut self) {
        drop(ACTIVE.replace(self.0.take()));
    }
}

fn differentiate(sweep: &Sweep<Candle>) -> Result<()> {
    let _outer = Restore(ACTIVE.replace(Some(Active { sweep: sweep.clone(), failure: None })));
    let joint = start(sweep)?;
    let nodes = joint.sorted_nodes();
    if nodes.len() > SHALLOW_OPERATIONS {
        sweep.keep_roots();
    }
    let mut store = joint.backward().map_err(|cause| {
        let ours = ACTIVE.with_borrow_mut(|active| active.as_mut()?.failure.take());
        ours.unwrap_or_else(|| error(cause))
    })?;
    // The store has entries for constants too.
    for variable in nodes.into_iter().filter(|node| node.is_variable()) {
        if let Some(gradient) = store.remove(variable) {
            sweep.check_unchanged(Candle::id(variable))?;
            sweep.deposit(Candle::id(variable), Gradient::Dense(gradient.detach()));
        }
    }
    Ok(())
}

/// The tensor at which candle is to begin, with its own gradient of ones.
fn start(sweep: &Sweep<Candle>) -> Result<Tensor> {
    match sweep.roots() {
        // That is how most passes begin, and it needs no op of ours.
        [loss] if sweep.is_ready() && (loss.rank(), loss.dtype()) == (0, DType::F32) => {
            let seed = seed(sweep, 0)?;
            let is_one = seed.to_scalar::<f32>().map_err(error)? == 1.0;
            if is_one { Ok(loss.clone()) } else { loss * seed.detach() }
        }
        roots => join(roots).map(|(joint, _)| joint),
    }
    .map_err(error)
}

pub(super) fn trace(
    roots: &[Tensor],
    mut visit: impl FnMut(usize, TensorId),
) -> candle_core::Result<()> {
    if roots.is_empty() {
        return Ok(());
    }
    on_large_stack(|| {
        let (joint, scalars) = join(roots)?;
        // From the leaves up, each root's scalar follows the nodes that it is the first to reach.
        let mut nodes = joint.sorted_nodes().into_iter().rev();
        for (index, scalar) in scalars.iter().enumerate() {
            let reached = nodes.by_ref().take_while(|node| node.id() != scalar.id());
            reached
                .filter(|node| !node.is_variable())
                .for_each(|node| visit(index, Candle::id(node)));
        }
        Ok(())
    })
}

/// One tensor above all `roots`, and the scalar above each.
fn join(roots: &[Tensor]) -> candle_core::Result<(Tensor, Vec<Tensor>)> {
    // With a variable beneath it, a scalar is sorted even if its root leads to none, as `floor` does.
    let anchor = anchor();
    let scalar = |(index, root): (usize, &Tensor)| {
        root.to_device(&Device::Cpu)?.apply_op2(&anchor, Root(index))
    };
    let scalars = roots.iter().enumerate().map(scalar).collect::<candle_core::Result<Vec<_>>>()?;
    Ok((Tensor::cat(&scalars, 0)?, scalars))
}

/// A variable that gets no gradient. It is there to make candle track what is built on it.
pub(crate) fn anchor() -> Tensor {
    Tensor::from_storage(Storage::Cpu(CpuStorage::F32(vec![0.0])), (), BackpropOp::none(), true)
}

fn seed(sweep: &Sweep<Candle>, index: usize) -> Result<Tensor> {
    let seed = sweep.seed(index).now_or_never().unwrap_or_else(|| {
        // Other sweeps use this thread meanwhile.
        let _this = Restore(ACTIVE.take());
        coroutine::wait(sweep.seed(index))
    })?;
    fit(seed, &sweep.roots()[index])
}

/// Waits for other workers in the `bwd` of one of the [`SuspendingOps`].
pub(crate) fn wait_in_backward<T>(work: impl Future<Output = Result<T>>) -> candle_core::Result<T> {
    /// How often blocked work gets to look at the clock, since this may be the runtime's only thread.
    const SLICE: Duration = Duration::from_millis(100);
    let mut work = pin!(work);
    let in_sweep = with_sweep(|sweep| {
        // Whom it waits for may be waiting for what has been sent back.
        sweep.flush();
        let _this = Restore(ACTIVE.take());
        coroutine::wait(&mut work)
    })?;
    if let Some(output) = in_sweep {
        return Ok(output);
    }
    // `try_block_on` is there to refuse in an async handler or task.
    let blocked = try_block_on(async {
        loop {
            if let Some(outcome) = block_within(SLICE, &mut work) {
                return outcome;
            }
        }
    });
    blocked.map_err(candle_core::Error::wrap)
}

/// Checks that `seed` can be the gradient of `root`, and brings it to its device.
fn fit(seed: Tensor, root: &Tensor) -> Result<Tensor> {
    if (seed.dtype(), seed.shape()) != (root.dtype(), root.shape()) {
        let describe = |tensor: &Tensor| format!("{:?} {:?}", tensor.dtype(), tensor.shape());
        let (seed, root) = (describe(&seed), describe(root));
        let message = format!("a gradient of {seed} came for a tensor of {root}");
        return Err(Error::new(ErrorKind::Decode, message));
    }
    seed.to_device(root.device()).map_err(error)
}

/// The scalar above the sweep's root of that index.
struct Root(usize);

impl candle_core::CustomOp2 for Root {
    fn name(&self) -> &'static str {
        "gradwire-root"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> candle_core::Result<(CpuStorage, Shape)> {
        Ok((CpuStorage::F32(vec![0.0]), Shape::from(1)))
    }

    fn bwd(
        &self,
        root: &Tensor,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
    ) -> candle_core::Result<(Option<Tensor>, Option<Tensor>)> {
        let Some(seed) = with_sweep(|sweep| seed(sweep, self.0))? else { return Ok((None, None)) };
        Ok((deposit(root, Gradient::Dense(seed.to_device(root.device())?))?, None))
    }
}

/// Makes a received tensor of `elements`, without copying them.
pub(super) fn received(elements: CpuStorage, shape: Shape) -> candle_core::Result<Tensor> {
    let receipt = Arc::default();
    let place = Arc::downgrade(&receipt);
    let elements = Mutex::new(Some((elements, shape)));
    let tensor = anchor().apply_op1(Receive { elements, _receipt: receipt })?;
    LAST_RECEIVED.set(Some((Candle::id(&tensor), place)));
    Ok(tensor)
}

/// Ties `receipt` to the op of a tensor that has just been [`received`]. Every graph over it holds that.
pub(super) fn keep_receipt(tensor: &Tensor, receipt: impl FnOnce() -> Receipt) {
    let last = LAST_RECEIVED.take().filter(|(id, _)| *id == Candle::id(tensor));
    if let Some(place) = last.and_then(|(_, place)| place.upgrade()) {
        place.get_or_init(receipt);
    }
}

struct Receive {
    elements: Mutex<Option<(CpuStorage, Shape)>>,
    _receipt: Arc<OnceLock<Receipt>>,
}

impl CustomOp1 for Receive {
    fn name(&self) -> &'static str {
        "gradwire-receive"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> candle_core::Result<(CpuStorage, Shape)> {
        self.elements
            .lock()
            .take()
            .ok_or_else(|| candle_core::Error::msg("a tensor was received twice"))
    }

    fn bwd(
        &self,
        _: &Tensor,
        tensor: &Tensor,
        gradient: &Tensor,
    ) -> candle_core::Result<Option<Tensor>> {
        with_sweep(|sweep| sweep.send_back(Candle::id(tensor), gradient.detach()))?;
        Ok(None)
    }
}

/// Gives `gradient` to `variable`, from the `bwd` of a custom op. Return the result for that argument.
///
/// In a distributed pass a `Var`'s gradient goes straight to the context, which saves candle's dense
/// sum and keeps [`Rows`](super::Rows) sparse. It is trusted to be that of the weights which the
/// forward pass saw (see [`Saved`](gradwire_autograd_core::Saved)). Otherwise it is returned, dense, for candle to add.
pub fn deposit(variable: &Tensor, gradient: Gradient) -> candle_core::Result<Option<Tensor>> {
    let sweep = ACTIVE.with_borrow(|active| Some(active.as_ref()?.sweep.clone()));
    let sink = LOCAL.with_borrow(Option::clone);
    if !variable.is_variable() || sweep.is_none() && sink.is_none() {
        return gradient.to_dense().map(Some);
    }
    gradient.check_fits(variable)?;
    let (id, gradient) = (Candle::id(variable), gradient.detach());
    match (sweep, sink) {
        (Some(sweep), _) => sweep.deposit(id, gradient),
        (None, Some(sink)) => sink(id, gradient)?,
        (None, None) => {}
    }
    Ok(None)
}

/// The terms of each variable's gradient, in a pass with no worker. What is deposited stays as it is.
pub(crate) fn local_backward(loss: &Tensor) -> candle_core::Result<Vec<(TensorId, Gradient)>> {
    let terms = Rc::new(RefCell::new(Vec::new()));
    let own = terms.clone();
    local_backward_into(loss, move |variable, term| {
        own.borrow_mut().push((variable, term));
        Ok(())
    })?;
    Ok(terms.take())
}

/// The same, but `sink` gets what is deposited at once. The terms of candle's own ops come at the end.
pub(crate) fn local_backward_into(
    loss: &Tensor,
    sink: impl Fn(TensorId, Gradient) -> candle_core::Result<()> + 'static,
) -> candle_core::Result<()> {
    struct RestoreLocal(Option<Sink>);
    impl Drop for RestoreLocal {
        fn drop(&mut self) {
            drop(LOCAL.replace(self.0.take()));
        }
    }
    let sink: Sink = Rc::new(sink);
    let _outer = (Restore(ACTIVE.take()), RestoreLocal(LOCAL.replace(Some(sink.clone()))));
    on_large_stack(|| {
        let mut store = loss.backward()?;
        for variable in loss.sorted_nodes().into_iter().filter(|node| node.is_variable()) {
            if let Some(dense) = store.remove(variable) {
                sink(Candle::id(variable), Gradient::Dense(dense.detach()))?;
            }
        }
        Ok(())
    })
}
