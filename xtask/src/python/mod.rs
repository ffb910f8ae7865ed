//! The commands for the Python package, and the virtual environment that they share.

mod environment;
pub(crate) mod lint;
mod project;
pub(crate) mod pytest;
pub(crate) mod torch_suite;

pub(crate) use environment::{Environment, Interpreter, Profile};
pub(crate) use project::Project;
