//! Trains models across processes and machines: workers call functions on each other, hold references
//! to each other's values, and run one backward pass through all those calls.
//!
//! Declare a [`RemoteFn`], serve it on a [`worker()`], [`join`](Builder::join) a [`Group`], and
//! [`call`](Worker::call) it. [`remote`](Worker::remote) leaves the result where it is and gives an
//! [`RRef`] to it. With the feature `candle`, `Worker::autograd` opens a gradient context, and the
//! modules `nn`, `optim` and `checkpoint` have the parts of a training job.
//!
//! [`Backend`] and [`RuntimeKind`] choose among the backends and runtimes that were compiled in, and
//! [`link::Transport`] is what a backend of your own implements. The repository's README lists the
//! features and leads to the manual.
//!
//! # Other crates in the API
//!
//! | crate | appears in | re-exported as |
//! |---|---|---|
//! | candle 0.11 | `candle`, `nn`, `optim` | `candle_core`, `candle_nn` |
//! | bytes 1, bytemuck 1 | [`Buffer`] | [`Bytes`], [`Pod`] |
//! | async-trait 0.1 | the traits that have async methods | [`macro@async_trait`] |
//! | socket2 0.6 | the sockets in [`link`] | [`link::socket2`] |
//! | serde 1 | [`wire`] | |
//! | futures-core 0.3 | [`GroupEvents`] and [`RemoteStream`], each a `Stream` | |
//! | tracing-subscriber 0.3 | [`trace::Recorder`], a `Layer` | |
//! | tokio 1, smol 2 | `Tokio::on`, `Smol::on` | |
//! | tokio 1, futures-io 0.3 | the adapters in `io` | |

mod choices;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[cfg(any(test, doctest))]
mod manual;
pub mod runtime;

pub use choices::{Backend, RuntimeKind};
#[cfg(feature = "autograd")]
pub use gradwire_autograd as autograd;
#[cfg(feature = "candle")]
pub use gradwire_autograd::candle::{self, WorkerExt, candle_core, candle_nn};
#[cfg(feature = "candle")]
pub use gradwire_autograd::{checkpoint, nn, optim};
pub use gradwire_collectives as collectives;
pub use gradwire_core::*;
#[cfg(feature = "io")]
pub use gradwire_io as io;
#[cfg(feature = "nng")]
pub use gradwire_nng as nng;
#[cfg(feature = "shm")]
pub use gradwire_shm as shm;
#[cfg(feature = "tcp")]
pub use gradwire_tcp as tcp;
#[cfg(feature = "zmq")]
pub use gradwire_zmq as zmq;

/// Describes a worker called `name`. Add its functions, then [`join`](Builder::join) a group.
///
/// Unless told otherwise it runs on tokio, and uses the backend that the meeting address's scheme
/// names, or else [`Backend::Auto`]. It has [`collectives`], and with the feature `candle` gradients,
/// optimizers and the built-in tensor operators.
pub fn worker(name: impl Into<String>) -> Builder {
    let builder = Builder::new(name).defaults(choices::Usual).extension(trace::Tracer::new());
    let builder = collectives::install(builder);
    #[cfg(feature = "candle")]
    let builder = candle::install(builder);
    builder
}
