//! What a tensor library implements to take part in distributed backward passes.

mod held;
mod interface;
mod tags;
mod wired;

pub(crate) use self::held::Held;
pub(crate) use self::interface::SweepHost;
pub use self::interface::{Engine, Role, StorageId, Sweep, TensorId};
pub(crate) use self::tags::{EdgeRecorder, Incoming, Outgoing};
pub use self::tags::{adopt_incoming, mark_outgoing};
pub use self::wired::Wired;
