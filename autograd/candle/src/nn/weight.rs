//! A parameter with a name.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, CustomOp1, Layout, Result, Shape, Tensor, Var, bail};
use gradwire_autograd_core::{Engine, is_grad_enabled};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::engine::{Candle, Gradient, Parameter, deposit};
use crate::float;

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
    tie: Mutex<Option<Tie>>,
    /// The version of the leading copy whose values it has.
    followed: AtomicU64,
}

/// A weight's place among the copies that are [tied](super::tie) together.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tie {
    pub(crate) id: String,
    /// The first copy's, under which they are all stored.
    pub(crate) name: String,
    pub(crate) index: usize,
    pub(crate) copies: usize,
}

impl Tie {
    /// Whether this is the copy that is updated and stored. That is the last one: in a language model it
    /// is the output layer, whose gradient is dense, and so only the embedding's sparse one has to travel.
    pub(crate) fn leads(&self) -> bool {
        self.index + 1 == self.copies
    }
}

/// Batch norm asks for its statistics as it does for weights, but they never get gradients.
pub(crate) fn is_statistic(name: &str) -> bool {
    matches!(name.rsplit('.').next(), Some("running_mean" | "running_var"))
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
        if float::wide(values.dtype()).is_none() || !values.device().is_cpu() {
            let (dtype, device) = (values.dtype(), values.device().location());
            bail!(
                "the weight `{name}` is {dtype:?} on {device:?}, not F32, F64, BF16 or F16 on the CPU"
            )
        }
        let parameter = Parameter::new(Var::from_tensor(values)?.into_inner());
        let parameter = parameter.map_err(candle_core::Error::msg)?;
        // It fails only for an adopted variable that is in use. Its optimizer then asks again.
        Candle::stop_lending(parameter.tensor());
        let usage = AtomicU8::new(if is_statistic(&name) { SETTLED } else { UNUSED });
        let (frozen, tie, followed) = Default::default();
        Ok(Self(Arc::new(Named { name, parameter, frozen, usage, tie, followed })))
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
    /// A layer that takes one in each forward pass may be updated before the backward pass. It is a
    /// constant if the weight is frozen, and in [`no_grad`](gradwire_autograd_core::no_grad).
    pub fn snapshot(&self) -> Result<Tensor> {
        self.operand().apply_op1(Snapshot)
    }

    /// The variable for a forward pass, or a constant view of it if that is to give it no gradient.
    pub(super) fn operand(&self) -> Tensor {
        if self.is_frozen() || !is_grad_enabled() {
            return self.tensor().detach();
        }
        self.note_use();
        self.tensor().clone()
    }

    /// Has optimizers leave it unchanged and the shipped layers take it as a constant, or undoes that.
    pub fn set_frozen(&self, frozen: bool) {
        self.0.frozen.store(frozen, Relaxed);
    }

    /// Whether it is [frozen](Self::set_frozen).
    pub fn is_frozen(&self) -> bool {
        self.0.frozen.load(Relaxed)
    }

    pub(crate) fn tie(&self) -> Option<Tie> {
        self.0.tie.lock().clone()
    }

    pub(super) fn set_tie(&self, tie: Tie) {
        *self.0.tie.lock() = Some(tie);
        self.0.followed.store(0, Relaxed);
    }

    /// Notes a `version` of the leading copy, and says whether that is the latest so far.
    pub(crate) fn follow(&self, version: u64) -> bool {
        self.0.followed.fetch_max(version, Relaxed) < version
    }

    /// Its name in checkpoints and exports.
    pub(crate) fn stored_name(&self) -> String {
        self.tie().map_or_else(|| self.name().to_owned(), |tie| tie.name)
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
