//! Modules of one tensor and of several, behind one type.

use std::any::Any;
use std::sync::Arc;

use candle_core::{ModuleT, Result, Tensor, bail};

/// A module that takes and gives any number of tensors, as a stage with masks or positions does.
///
/// A closure from `(&[Tensor], bool)` to `Result<Vec<Tensor>>` is one.
pub trait MultiModule: Send + Sync + 'static {
    /// Runs it, in training mode or for evaluation.
    fn forward_multi(&self, inputs: &[Tensor], training: bool) -> Result<Vec<Tensor>>;
}

impl<F: Fn(&[Tensor], bool) -> Result<Vec<Tensor>> + Send + Sync + 'static> MultiModule for F {
    fn forward_multi(&self, inputs: &[Tensor], training: bool) -> Result<Vec<Tensor>> {
        self(inputs, training)
    }
}

/// Clones share the module.
#[derive(Clone)]
pub(super) struct AnyModule {
    forward: Arc<dyn MultiModule>,
    original: Arc<dyn Any + Send + Sync>,
}

impl AnyModule {
    pub(super) fn single(module: impl ModuleT + Send + Sync + 'static) -> Self {
        let module = Arc::new(module);
        let original = module.clone();
        let forward = move |inputs: &[Tensor], training| match inputs {
            [input] => Ok(vec![module.forward_t(input, training)?]),
            _ => bail!("the module takes one tensor, and got {}", inputs.len()),
        };
        Self { forward: Arc::new(forward), original }
    }

    pub(super) fn multi(module: impl MultiModule) -> Self {
        let module = Arc::new(module);
        Self { forward: module.clone(), original: module }
    }

    pub(super) fn forward(&self, inputs: &[Tensor], training: bool) -> Result<Vec<Tensor>> {
        self.forward.forward_multi(inputs, training)
    }

    pub(super) fn downcast_ref<M: 'static>(&self) -> Option<&M> {
        self.original.downcast_ref()
    }
}
