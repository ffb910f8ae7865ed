//! What a tensor library implements to take part in distributed backward passes.

mod guard;
mod held;
mod interface;
mod receipt;
mod stack;
mod state;
mod tags;
mod wired;

pub(crate) use self::guard::{Guarded, contain, contain_step};
pub(crate) use self::held::Held;
pub(crate) use self::interface::SweepHost;
pub use self::interface::{Engine, Graph, Role, StorageId, Sweep, TensorId};
pub use self::receipt::Receipt;
pub(crate) use self::receipt::ReceiptIssuer;
pub(crate) use self::stack::LargeStacks;
pub use self::stack::on_large_stack;
pub(crate) use self::state::EngineState;
pub(crate) use self::tags::{EdgeRecorder, Incoming, Outgoing};
pub use self::tags::{adopt_incoming, mark_outgoing};
pub use self::wired::Wired;
