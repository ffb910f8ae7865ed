//! Optimizers that update weights in place, where they live.
//!
//! A [`Rule`] is the arithmetic: [`Sgd`], [`Adam`] and the others follow PyTorch's, and you can write
//! your own. A [`DistributedOptimizer`] applies it on every worker that owns weights, from a gradient
//! context. A [`LocalOptimizer`] applies the same code in one process, from candle's `backward`.

mod adam;
mod adaptive;
mod distributed;
mod local;
mod rule;
mod schedule;
mod sgd;
pub(crate) mod share;
mod wide;

use gradwire_core::Builder;

pub use self::adam::{Adam, AdamW, Adamax};
pub use self::adaptive::{Adadelta, Adagrad, RmsProp, Rprop};
pub use self::distributed::{DistributedOptimizer, serve};
pub(crate) use self::distributed::{Method, all_answers};
pub use self::local::LocalOptimizer;
pub use self::rule::{Rule, Update};
pub use self::schedule::Schedule;
pub use self::sgd::Sgd;
pub use crate::float::Float;

pub(crate) fn serve_built_in(builder: Builder) -> Builder {
    let rules = [
        serve::<Sgd>,
        serve::<Adam>,
        serve::<AdamW>,
        serve::<Adamax>,
        serve::<Adagrad>,
        serve::<Adadelta>,
        serve::<RmsProp>,
        serve::<Rprop>,
    ];
    rules.into_iter().fold(distributed::serve_steps(builder), |builder, serve| serve(builder))
}
