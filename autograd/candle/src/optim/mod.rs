//! Optimizers that update weights in place, where they live.
//!
//! A [`Rule`] is the arithmetic: [`Sgd`], [`Adam`] and the others follow PyTorch's, and you can write
//! your own. A [`DistributedOptimizer`] applies it on every worker that owns weights, from a gradient
//! context. A [`LocalOptimizer`] applies the same code in one process, from candle's `backward`.
//! A [`Replica`] trains either together with its copies on other workers.

mod adam;
mod adaptive;
mod apply;
mod distributed;
mod gradients;
mod groups;
mod local;
mod owner;
mod replica;
mod rule;
mod schedule;
mod sgd;
pub(crate) mod share;
pub(crate) mod tied;

use gradwire_core::Builder;

pub use self::adam::{Adam, AdamW, Adamax, SparseAdam};
pub use self::adaptive::{Adadelta, Adagrad, RmsProp, Rprop};
pub(crate) use self::apply::Slot;
pub use self::distributed::DistributedOptimizer;
pub use self::local::LocalOptimizer;
pub use self::owner::serve;
pub use self::replica::{Replica, Replicable, ShardLoss};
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
        serve::<SparseAdam>,
        serve::<Adagrad>,
        serve::<Adadelta>,
        serve::<RmsProp>,
        serve::<Rprop>,
    ];
    rules
        .into_iter()
        .fold(owner::serve_steps(tied::serve(replica::serve(builder))), |builder, serve| {
            serve(builder)
        })
}
