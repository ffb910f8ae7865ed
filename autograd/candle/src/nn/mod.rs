//! Models that live on one worker and are used from others, and layers that several trainers can share.
//!
//! A [`Model`] is any candle module together with its named [`Weight`]s. The same function builds it
//! in this process or, behind a [`RemoteModule`], on another worker. A [`Pipeline`] chains several.
//!
//! The layers here and the functions in [`ops`] have correct gradients, which several of candle's lack.
//! They give the gradient of the weights that their forward pass saw, even if another trainer has
//! updated them since. Weights are `f32`, `f64`, `bf16` or `f16`, on the CPU, and [`Safetensors`] takes
//! them from files and to them.

mod access;
mod files;
mod gradient_check;
mod init;
mod layers;
mod model;
pub mod ops;
mod pipeline;
mod random;
mod remote;
mod stored;
pub(crate) mod tying;
mod weight;
mod weights;

pub use candle_core::{Module, ModuleT};
pub use candle_nn::Init;
use gradwire_core::Builder;

pub(crate) use self::access::Access;
pub use self::gradient_check::check_gradients;
pub use self::layers::{
    Attention, Conv1d, Conv2d, ConvConfig, Dropout, Embedding, LayerNorm, Linear, Pool, RmsNorm,
    Rotary, Window,
};
pub use self::model::{Model, MultiModule};
pub use self::pipeline::{
    Batch, BinaryCrossEntropyWithLogits, CrossEntropy, Loss, MeanSquaredError, Pipeline, serve_loss,
};
pub use self::remote::RemoteModule;
pub use self::stored::{LoadReport, Safetensors};
pub use self::tying::tie;
pub use self::weight::Weight;
pub(crate) use self::weight::is_statistic;
pub use self::weights::Weights;

pub(crate) fn serve(builder: Builder) -> Builder {
    files::serve(pipeline::serve(tying::serve(remote::serve(builder))))
}
