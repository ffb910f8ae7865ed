//! An optimizer with its weights, as the state that replicas keep equal.

use std::iter::repeat;
use std::sync::Arc;

use gradwire_collectives::replica::{State, Totals};
use gradwire_core::{Failure, RRef, Result, wire};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::owner::{DIGEST, GIVE, LOAD, Request, SAVE, SWAP_STATISTICS, Saved};
use super::parts::Parts;
use crate::calls::all_answers;
use crate::error::invalid;
use crate::nn::Access;
use crate::optim::distributed::DistributedOptimizer;
use crate::optim::gradients::Terms;
use crate::optim::local::LocalOptimizer;
use crate::optim::share::Share;

/// A [`LocalOptimizer`] or a [`DistributedOptimizer`]. No other type can implement it.
pub trait Replicable: sealed::Optimizer {}

impl Replicable for LocalOptimizer {}

impl Replicable for DistributedOptimizer {}

pub(super) mod sealed {
    use gradwire_core::Result;

    pub struct Shares<'a>(pub(super) super::Location<'a>);

    pub trait Optimizer: Send + Sync {
        #[doc(hidden)]
        fn shares(&self) -> Shares<'_>;

        #[doc(hidden)]
        fn update(&mut self) -> impl Future<Output = Result<()>> + Send;
    }
}

enum Location<'a> {
    Here(&'a [Share]),
    OnOwners(&'a [RRef<Share>]),
}

impl sealed::Optimizer for LocalOptimizer {
    fn shares(&self) -> sealed::Shares<'_> {
        sealed::Shares(Location::Here(&self.shares))
    }

    async fn update(&mut self) -> Result<()> {
        self.step_accumulated()
    }
}

impl sealed::Optimizer for DistributedOptimizer {
    fn shares(&self) -> sealed::Shares<'_> {
        sealed::Shares(Location::OnOwners(&self.shares))
    }

    async fn update(&mut self) -> Result<()> {
        self.step_accumulated().await
    }
}

impl sealed::Shares<'_> {
    fn len(&self) -> usize {
        match self.0 {
            Location::Here(shares) => shares.len(),
            Location::OnOwners(shares) => shares.len(),
        }
    }

    /// Makes `request` of each share, with the next of `arguments`.
    pub(super) async fn ask<A, R: Send + 'static>(
        self,
        request: Request<A, R>,
        arguments: impl IntoIterator<Item = A>,
    ) -> Result<Vec<R>> {
        let calls = match self.0 {
            Location::Here(shares) => {
                let pairs = shares.iter().zip(arguments);
                return pairs
                    .map(|(share, it)| (request.local)(share, it, Access::Local))
                    .collect();
            }
            Location::OnOwners(shares) => shares.iter().zip(arguments),
        };
        all_answers(calls.map(|(share, it)| share.call(request.remote, it)).collect()).await
    }
}

pub(super) struct Replicated<O, P> {
    pub(super) optimizer: O,
    pub(super) progress: P,
    pub(super) parts: Arc<Parts>,
}

impl<O: Replicable, P> Replicated<O, P> {
    /// The running statistics of each share, if any has some.
    pub(super) async fn statistics(&mut self) -> Result<Vec<Terms>> {
        if !self.parts.has_statistics() {
            return Ok(Vec::new());
        }
        self.optimizer.shares().ask(SWAP_STATISTICS, repeat(Terms::new())).await
    }
}

pub(super) async fn digest(optimizer: &impl Replicable) -> Result<u64> {
    Ok(optimizer.shares().ask(DIGEST, repeat(())).await?.into_iter().fold(0, u64::wrapping_add))
}

impl<O: Replicable, P: Serialize + DeserializeOwned> State for Replicated<O, P> {
    async fn apply(&mut self, totals: Totals<'_>) -> Result<(), Failure> {
        self.optimizer.shares().ask(GIVE, self.parts.gradients(totals)?).await?;
        self.optimizer.update().await?;
        let mut statistics = self.statistics().await?;
        self.parts.advance(&mut statistics, totals)?;
        self.optimizer.shares().ask(SWAP_STATISTICS, statistics).await?;
        Ok(())
    }

    async fn save(&mut self) -> Result<Vec<u8>, Failure> {
        let shares = self.optimizer.shares().ask(SAVE, repeat(())).await?;
        Ok(wire::to_bytes(&(shares, &self.progress))?)
    }

    async fn load(&mut self, saved: Vec<u8>) -> Result<(), Failure> {
        let (shares, progress): (Vec<Saved>, P) = wire::from_bytes(&saved)?;
        drop(saved);
        let (theirs, own) = (shares.len(), self.optimizer.shares().len());
        if theirs != own {
            let message = format!("its optimizer has {theirs} shares, and this one's {own}");
            return Err(invalid(message).into());
        }
        self.optimizer.shares().ask(LOAD, shares).await?;
        self.progress = progress;
        Ok(())
    }

    async fn digest(&mut self) -> Result<u64, Failure> {
        Ok(digest(&self.optimizer).await?)
    }
}
