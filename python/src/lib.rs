//! The extension module of gradwire's Python package. `gradwire/_native.pyi` declares what it offers.
//!
//! It is not linked to libtorch. Messages are pickled bytes, buffers and references, which the core
//! can encode, decode and drop without the GIL. Python makes tensors of them on the thread that wants them.

// Each module uses only those on the lines below its own.
//
//   replica, collectives
//   joining, worker                   starting a worker, and its calls
//   serving, reply                    the two ends of a call
//   payload, streams, data            what Python's calls carry, and what Rust's do
//   context, reference
//   engine                            PyTorch as an engine
//   runtime, waiting, memory, error
//   process, threads, housekeeper     being a guest in the interpreter

mod collectives;
mod context;
mod data;
mod engine;
mod error;
mod housekeeper;
mod joining;
mod memory;
mod payload;
mod process;
mod reference;
mod replica;
mod reply;
mod runtime;
mod serving;
mod streams;
mod threads;
mod waiting;
mod worker;

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs the `gradwire` command. `program` is the command line that starts it again.
#[pyfunction]
fn command(py: Python<'_>, program: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| gradwire::cli::main(program, arguments))
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("RpcError", module.py().get_type::<error::RpcError>())?;
    module.add("NoQuorumError", module.py().get_type::<error::NoQuorumError>())?;
    module.add("StaleError", module.py().get_type::<error::StaleError>())?;
    module.add_class::<collectives::Communicator>()?;
    module.add_class::<collectives::Work>()?;
    module.add_class::<context::Context>()?;
    module.add_class::<data::PyData>()?;
    module.add_class::<engine::PySweep>()?;
    module.add_class::<engine::Tensor>()?;
    module.add_class::<memory::Block>()?;
    module.add_class::<reference::Reference>()?;
    module.add_class::<replica::Replica>()?;
    module.add_class::<replica::Shard>()?;
    module.add_class::<reply::Reply>()?;
    module.add_class::<serving::Responder>()?;
    module.add_class::<streams::Stream>()?;
    module.add_class::<streams::Watch>()?;
    module.add_class::<waiting::Latch>()?;
    module.add_class::<worker::Worker>()?;
    module.add_function(wrap_pyfunction!(command, module)?)?;
    module.add_function(wrap_pyfunction!(joining::join, module)?)?;
    module.add_function(wrap_pyfunction!(joining::key_file, module)?)?;
    module.add_function(wrap_pyfunction!(joining::launched_size, module)?)?;
    module.add_function(wrap_pyfunction!(joining::start_trace, module)?)?;
    module.add_function(wrap_pyfunction!(process::collect, module)?)?;
    module.add_function(wrap_pyfunction!(process::after_fork, module)?)?;
    module.add_function(wrap_pyfunction!(process::begin_exit, module)?)?;
    module.add_function(wrap_pyfunction!(process::wait_for_threads, module)?)
}
