//! Puts a result that has been computed already into candle's graph.
//!
//! Computing it in the operator, under candle's locks, would take those and a parameter's in the
//! opposite order to an update.

use candle_core::op::BackpropOp;
use candle_core::{
    CpuStorage, CustomOp3, DType, Device, Layout, Result, Shape, Storage, Tensor, WithDType, bail,
};
use gradwire_autograd_core::is_grad_enabled;
use parking_lot::Mutex;

/// What a backward function is given. The tensors are those of the graph.
pub(crate) struct Backward<'a> {
    pub(crate) inputs: [&'a Tensor; 3],
    pub(crate) output: &'a Tensor,
    pub(crate) gradient: &'a Tensor,
}

/// One for each input. candle panics if one that it tracks has none, unless that is a variable.
pub(crate) type Gradients = [Option<Tensor>; 3];

type BackwardFn = Box<dyn Fn(Backward<'_>) -> Result<Gradients> + Send + Sync>;

/// A tensor of `elements` that depends on up to three `inputs`.
pub(crate) fn record<F: WithDType>(
    inputs: &[&Tensor],
    (elements, shape): (Vec<F>, impl Into<Shape>),
    backward: impl Fn(Backward<'_>) -> Result<Gradients> + Send + Sync + 'static,
) -> Result<Tensor> {
    record_storage(inputs, (F::to_cpu_storage_owned(elements), shape.into()), Box::new(backward))
}

pub(crate) fn record_storage(
    inputs: &[&Tensor],
    (storage, shape): (CpuStorage, Shape),
    backward: BackwardFn,
) -> Result<Tensor> {
    if !is_grad_enabled() || !inputs.iter().any(|input| input.track_op()) {
        return Ok(Tensor::from_storage(Storage::Cpu(storage), shape, BackpropOp::none(), false));
    }
    let nothing = Tensor::zeros(0, DType::U8, &Device::Cpu)?;
    let input = |index: usize| inputs.get(index).copied().unwrap_or(&nothing);
    let operator = Recorded { output: Mutex::new(Some((storage, shape))), backward };
    input(0).apply_op3(input(1), input(2), operator)
}

/// `elements` as the gradient of `input`, unless that needs none.
pub(crate) fn gradient_of<F: WithDType>(
    input: &Tensor,
    elements: Vec<F>,
) -> Result<Option<Tensor>> {
    input.track_op().then(|| Tensor::from_vec(elements, input.shape(), input.device())).transpose()
}

/// The elements of a tensor of any type of integer, such as labels or positions.
pub(crate) fn integers(what: &str, tensor: &Tensor) -> Result<Vec<i64>> {
    if !tensor.dtype().is_int() {
        bail!("{what} are {:?}, not integers", tensor.dtype())
    }
    tensor.flatten_all()?.to_dtype(DType::I64)?.to_vec1()
}

struct Recorded {
    output: Mutex<Option<(CpuStorage, Shape)>>,
    backward: BackwardFn,
}

impl CustomOp3 for Recorded {
    fn name(&self) -> &'static str {
        "gradwire-layer"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let output = self.output.lock().take();
        output.ok_or_else(|| candle_core::Error::msg("an output was taken twice"))
    }

    fn bwd(
        &self,
        first: &Tensor,
        second: &Tensor,
        third: &Tensor,
        output: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        (self.backward)(Backward { inputs: [first, second, third], output, gradient })
            .map(Into::into)
    }
}
