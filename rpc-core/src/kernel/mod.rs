//! The vocabulary that every other part speaks: messages, futures, errors and the traits at the seams.

pub(crate) mod activity;
pub(crate) mod address;
pub(crate) mod agent;
pub(crate) mod backlog;
pub(crate) mod buffer;
pub(crate) mod deferral;
pub(crate) mod disposal;
pub(crate) mod error;
pub(crate) mod future;
pub(crate) mod identity;
pub(crate) mod key;
pub(crate) mod latch;
pub(crate) mod message;
mod pages;
pub(crate) mod pool;
mod process;
pub(crate) mod resumable;
pub(crate) mod runtime;
pub(crate) mod scope;
pub(crate) mod settings;
pub(crate) mod shortage;
pub(crate) mod tasks;
pub(crate) mod uninit;
