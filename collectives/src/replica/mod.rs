//! The steps of data-parallel replicas, which go on whoever dies.
//!
//! This is what a tensor library's wrapper is built on. To train with candle, use `gradwire::optim::Replica`.
//!
//! A step is a transaction over the *shards* of a global batch, which the view deals out. Each replica adds up
//! the gradients of its own shards, the sums are reduced in buckets, and after one vote all apply the step.
//! When the view changes, the replicas find out whether any of them has applied it. If so, all do. If not, they
//! compute the shards that are missing and reduce again, so the batch never shrinks.
//!
//! ```
//! use gradwire_collectives::replica::{Options, Part, Replica, State, Totals, Values};
//! use gradwire_core::{Failure, Worker, wire};
//!
//! struct Weight(f64);
//!
//! impl State for Weight {
//!     async fn apply(&mut self, totals: Totals<'_>) -> Result<(), Failure> {
//!         if let Some(Values::F64(sum)) = totals.sum(0) {
//!             self.0 -= 0.1 * sum[0] / totals.weight();
//!         }
//!         Ok(())
//!     }
//!
//!     async fn save(&mut self) -> Result<Vec<u8>, Failure> {
//!         Ok(wire::to_bytes(&self.0)?)
//!     }
//!
//!     async fn load(&mut self, saved: Vec<u8>) -> Result<(), Failure> {
//!         Ok(self.0 = wire::from_bytes(&saved)?)
//!     }
//!
//!     async fn digest(&mut self) -> Result<u64, Failure> {
//!         Ok(self.0.to_bits())
//!     }
//! }
//!
//! async fn find_mean(worker: &Worker, samples: &[f64]) -> Result<f64, Failure> {
//!     let mut replica = Replica::join(worker, Weight(0.0), &[Part::f64(1)], Options::new()).await?;
//!     while replica.steps() < 100 {
//!         let weight = replica.state().0;
//!         let step = replica.step(samples.len(), |shard| async move {
//!             let error = weight - samples[shard.index()];
//!             shard.add(0, Values::F64(&[2.0 * error]))?;
//!             Ok(error * error)
//!         });
//!         step.await?;
//!     }
//!     replica.finish().await?;
//!     Ok(replica.state().0)
//! }
//! ```

// Each file uses only those on the lines below its own.
//
//   steps               `Replica`: a step, and the end of training
//   recovery            what a replica does when it enters a view
//   commit              the tally, the buckets and the vote of one step
//   shard, totals       what the model adds to, and what it applies
//   sums                this replica's gradients, and their reduction
//   session             the replicas of one view
//   plan                who applies, copies and computes what; it does no I/O
//   layout, options

mod commit;
mod layout;
mod options;
mod plan;
mod recovery;
mod session;
mod shard;
mod steps;
mod sums;
mod totals;

pub use self::layout::{Part, Values};
pub use self::options::Options;
pub use self::shard::Shard;
pub use self::steps::Replica;
pub use self::totals::{State, Totals};
