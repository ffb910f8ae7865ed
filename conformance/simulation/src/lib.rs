//! Runs real workers on one thread, a simulated clock and a network in memory.
//!
//! A seed picks the workload, the faults and the order in which tasks run, so it replays exactly.
//! The same parts let [`fuzz`] feed bytes to a worker's decoders.

mod executor;
mod faults;
pub mod fuzz;
mod gradients;
mod leaving;
mod network;
mod scenario;
mod streams;
mod summary;
mod witness;
mod workload;

pub use scenario::simulate;
pub use summary::Summary;
