//! What a worker records of each gradient context, and how contexts spread and end.
//!
//! Each file uses only those before it: [`closed`], [`overlaps`], [`samples`], [`total`], [`record`],
//! [`tape`], [`table`], [`unreleased`], [`headers`], [`current`], [`state`], [`release`], [`extension`].

mod closed;
pub(crate) mod current;
mod extension;
mod headers;
pub(crate) mod overlaps;
pub(crate) mod record;
pub(crate) mod release;
pub(crate) mod samples;
pub(crate) mod state;
mod table;
pub(crate) mod tape;
mod total;
mod unreleased;
