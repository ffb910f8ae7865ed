//! The suite that every gradwire backend, agent and runtime must pass.
//!
//! Its cases prove the rows of `SPEC.md`, and the numbered rules of
//! [`Transport`](gradwire_core::link::Transport) and [`RpcAgent`](gradwire_core::RpcAgent). To run
//! it, declare a test with `harness = false` whose `main` is a call to [`run`]:
//!
//! ```no_run
//! use gradwire_conformance::{Place, Subject};
//! # use gradwire_core::{Result, Runtime, link::Transport};
//! # fn suite<T: Transport, R: Runtime>(my_transport: fn() -> T, my_runtime: fn() -> Result<R>)
//! # -> std::process::ExitCode {
//!
//! let subject = Subject::transport("mine", my_transport).meeting_at(Place::Path);
//! gradwire_conformance::run([subject.on("tokio", my_runtime)])
//! # }
//! ```
//!
//! Cases are named `backend::runtime::family::case`. Each runs in a copy of the test binary, has a
//! time limit, and ends by checking that no call, reference, context or task is left.
//!
//! [`Workbench`] serves the tests that only one backend needs.

mod cases;
mod compile_fail;
mod digest;
mod harness;
mod runner;
#[cfg(test)]
mod spec;
mod subject;
// For the simulation.
#[doc(hidden)]
pub mod tiny;
mod transport;

pub use runner::{Verdict, run, verdicts};
pub use subject::{Place, Subject};
pub use transport::Workbench;
