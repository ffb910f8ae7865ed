//! A parameter with a name.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, CustomOp1, DType, Layout, Result, Shape, Tensor, Var, bail};
use gradwire_autograd_core::Engine;

use crate::engine::{Candle, Gradient, Parameter, deposit};

// Whether a weight's first gradient is due.
const UNUSED: u8 = 0;
const USED: u8 = 1;
const SETTLED: u8 = 2;

/// What optimizers update and checkpoints store: a [`Parameter`] with a name. Clones share it.
#[derive(Clone)]
pub struct Weight(Arc<Named>);

struct Named {
    name: String,
    parameter: Parameter,
    frozen: AtomicBool,
    usage: AtomicU8,
}

impl Weight {
    /// Makes a variable called `name` with a copy of `values`, or adopts `values` if it is one.
    ///
    /// Adopt each variable once. The name cannot contain `#`, which checkpoints use.
    pub fn new(name: impl Into<String>, values: &Tensor) -> Result<Self> {
        let name = name.into();
        if name.is_empty() || name.contains('#') || name == "__metadata__" {
            bail!("{name:?} cannot name a weight: it is empty, reserved, or has a `#`")
        }
        if !matches!(values.dtype(), DType::F32 | DType::F64) || !values.device().is_cpu() {
            let (dtype, device) = (values.dtype(), values.device().location());
            bail!("the weight `{name}` is {dtype:?} on {device:?}, not F32 or F64 on the CPU")
        }
        let parameter = Parameter::new(Var::from_tensor(values)?.into_inner());
        let parameter = parameter.map_err(candle_core::Error::msg)?;
        // It fails only for an adopted variable that is in use. Its optimizer then asks again.
        Candle::stop_lending(parameter.tensor());
        // Batch norm asks for its statistics as it does for weights, but they never get gradients.
        let is_statistic = matches!(name.rsplit('.').next(), Some("running_mean" | "running_var"));
        let usage = AtomicU8::new(if is_statistic { SETTLED } else { UNUSED });
        Ok(Self(Arc::new(Named { name, parameter, frozen: AtomicBool::new(false), usage })))
    }

    /// Its full name, such as `encoder.attention.bias`.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The variable itself, whose values change with each update.
    pub fn tensor(&self) -> &Tensor {
        self.0.parameter.tensor()
    }

    /// The variable with its version.
    pub fn parameter(&self) -> &Parameter {
        &self.0.parameter
    }

    /// A constant copy of today's values.
    pub fn values(&self) -> Result<Tensor> {
        self.tensor().detach().force_contiguous()
    }

    /// A copy of today's values whose gradient goes to this weight.
    ///
    /// A layer that takes one in each forward pass may be updated before the backward pass.
    pub fn snapshot(&self) -> Result<Tensor> {
        self.note_use();
        self.tensor().apply_op1(Snapshot)
    }

    /// Has optimizers leave it unchanged, or update it again.
    pub fn set_frozen(&self, frozen: bool) {
        self.0.frozen.store(frozen, Relaxed);
    }

    /// Whether it is [frozen](Self::set_frozen).
    pub fn is_frozen(&self) -> bool {
        self.0.frozen.load(Relaxed)
    }

    /// Notes that it takes part in a forward pass.
    pub(super) fn note_use(&self) {
        if self.0.usage.load(Relaxed) == UNUSED {
            let _ = self.0.usage.compare_exchange(UNUSED, USED, Relaxed, Relaxed);
        }
    }

    /// Notes a step, and says whether that is the first since it was used and brings no gradient.
    pub(crate) fn misses_first_gradient(&self, has_gradient: bool) -> bool {
        let usage = &self.0.usage;
        if has_gradient {
            usage.store(SETTLED, Relaxed);
        }
        usage.compare_exchange(USED, SETTLED, Relaxed, Relaxed).is_ok()
    }
}

impl fmt::Debug for Weight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Weight({}: {:?} {:?})",
            self.name(),
            self.tensor().dtype(),
            self.tensor().shape()
        )
    }
}

struct Snapshot;

impl CustomOp1 for Snapshot {
    fn name(&self) -> &'static str {
        "gradwire-snapshot"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        // A variable covers its whole storage.
        Ok((storage.try_clone(layout)?, layout.shape().clone()))
    }

    fn bwd(&self, variable: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        deposit(variable, Gradient::Dense(gradient.clone()))
    }
}
