//! Models that live on one worker and are used from others, and layers that several trainers can share.
//!
//! A [`Model`] is any candle module together with its named [`Weight`]s. The same function builds it
//! in this process or, behind a [`RemoteModule`], on another worker. A [`Pipeline`] chains several.
//!
//! [`Linear`], [`Embedding`] and [`LayerNorm`] give the gradient of the weights that their forward
//! pass saw, even if another trainer has updated them since. Weights are `f32` or `f64`, on the CPU.

mod embedding;
mod init;
mod layer_norm;
mod linear;
mod model;
mod pipeline;
mod remote;
mod weight;
mod weights;

pub use candle_core::{Module, ModuleT};
pub use candle_nn::Init;

pub use self::embedding::Embedding;
pub use self::layer_norm::LayerNorm;
pub use self::linear::Linear;
pub use self::model::Model;
pub use self::pipeline::Pipeline;
pub use self::remote::RemoteModule;
pub(crate) use self::remote::serve;
pub use self::weight::Weight;
pub use self::weights::Weights;
