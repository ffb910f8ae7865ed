//! Runs real workers on one thread, a simulated clock and a network in memory.
//!
//! A seed picks the workload, the faults and the order in which tasks run, so it replays exactly.
//! The same parts let [`fuzz`] feed bytes to a worker's decoders.

mod cluster;
mod executor;
mod faults;
pub mod fuzz;
mod gradients;
mod leaving;
mod network;
mod replicas;
pub mod scale;
mod scenario;
mod streams;
mod summary;
mod upheaval;
mod views;
mod witness;
mod workload;

pub use replicas::simulate_replicas;
pub use scenario::simulate;
pub use summary::Summary;
pub use views::simulate_views;
