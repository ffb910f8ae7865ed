//! Functions of tensors, each one fused operation with a gradient that is [checked](super::check_gradients).
//!
//! They take tensors on the CPU of any layout. Those of `bf16` and `f16` are computed in `f32`. In
//! [`no_grad`](gradwire_autograd_core::no_grad) their results are constants.

mod activation;
pub(super) mod loss;
mod norm;
pub(crate) mod record;

pub use self::activation::{gelu, gelu_tanh, silu, softmax_last_dim};
pub use self::loss::{binary_cross_entropy_with_logits, cross_entropy};
pub use self::norm::{layer_norm, rms_norm};
