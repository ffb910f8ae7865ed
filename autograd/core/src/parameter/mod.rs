//! Parameters that are updated in place while other contexts are still using them.

mod log;
mod versioned;

pub(crate) use self::log::{Moment, UpdateLog};
pub use self::versioned::{Parameter, Saved};
