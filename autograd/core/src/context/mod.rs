//! What a worker records of each gradient context, and how contexts spread and end.
//!
//! Each file uses only those before it: [`closed`], [`plan`], [`tape`], [`table`], [`headers`],
//! [`current`], [`state`], [`release`], [`extension`].

mod closed;
pub(crate) mod current;
mod extension;
mod headers;
pub(crate) mod plan;
pub(crate) mod release;
pub(crate) mod state;
mod table;
pub(crate) mod tape;
