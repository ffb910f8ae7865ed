//! Saving weights and optimizer state, so that a later run goes on as if it had never stopped.

mod cleanup;
mod draft;
mod folder;
mod loading;
mod lock;
mod manifest;
mod owner;
mod tensors;

use std::path::PathBuf;
use std::time::Duration;

use gradwire_core::{Destination, Error, ErrorKind, RRef, Result, RpcFuture, Worker};
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::cleanup::Cleanup;
use self::draft::Draft;
use self::folder::Directory;
use self::loading::Loading;
use self::lock::Backoff;
use self::manifest::Manifest;
pub(crate) use self::owner::serve;
use self::owner::{Method, Staged};
use crate::calls::{all_answers, blocking};
use crate::nn::Access;
use crate::optim::share::Share;
use crate::optim::{DistributedOptimizer, LocalOptimizer};

/// A directory of checkpoints, of which one is current.
///
/// A checkpoint holds the weights of some optimizers, their state, and a value of your own such as
/// the epoch. Each owner writes its share, and only then is the whole made current. So a save
/// that fails or is cut short, even by a power cut, leaves the previous checkpoint as it was.
///
/// Weights are found by name, which must be unique among all of the optimizers. If the workers share
/// a file system, a checkpoint loads however the weights are spread over them, or into one process.
/// If not, each uses the same path on its own disk, and must own the weights that it saved.
///
/// ```
/// use gradwire::candle_core::{Device, Tensor};
/// use gradwire::checkpoint::Checkpoints;
/// use gradwire::nn::Weight;
/// use gradwire::optim::{Adam, LocalOptimizer};
///
/// # let directory = tempfile::tempdir()?;
/// let weight = Weight::new("w", &Tensor::new(4f32, &Device::Cpu)?)?;
/// let mut optimizer = LocalOptimizer::new([weight.clone()], Adam::new(0.1))?;
/// let checkpoints = Checkpoints::new(directory.path());
/// checkpoints.save_local([&optimizer], &3u32)?;
///
/// optimizer.step(&weight.tensor().sqr()?.backward()?)?;
/// let epoch: Option<u32> = checkpoints.load_local([&mut optimizer])?;
/// assert_eq!((epoch, weight.tensor().to_scalar::<f32>()?), (Some(3), 4.0));
/// # Ok::<(), gradwire::Failure>(())
/// ```
#[derive(Clone, Debug)]
pub struct Checkpoints {
    directory: PathBuf,
    keep: usize,
    timeout: Option<Duration>,
}

impl Checkpoints {
    /// The checkpoints in `directory`, which the first save makes.
    pub fn new(directory: impl Into<PathBuf>) -> Self {
        Self { directory: directory.into(), keep: 2, timeout: Some(Duration::from_secs(600)) }
    }

    /// How many checkpoints a save leaves, the current one included. The default is two.
    ///
    /// Those that the new one descends from stay before any others, and damaged ones go first.
    #[must_use]
    pub fn keep(self, count: usize) -> Self {
        Self { keep: count, ..self }
    }

    /// How long an owner may take over its share, or a save wait for another. The default is ten minutes.
    #[must_use]
    pub fn timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        Self { timeout: timeout.into(), ..self }
    }

    /// Saves `optimizers` and `state` as the current checkpoint, and removes old ones.
    ///
    /// Steps on an owner wait while it writes. Those of other trainers may come between two owners'
    /// writes, so pause them if that matters. Saves to one directory take turns.
    /// If the future is dropped, the current checkpoint is the previous one or this one, whole.
    pub async fn save<'a>(
        &self,
        worker: &Worker,
        optimizers: impl IntoIterator<Item = &'a DistributedOptimizer>,
        state: &impl Serialize,
    ) -> Result<()> {
        let (shares, directory, keep) = (shares_of(optimizers), self.open()?, self.keep);
        let state = manifest::encode_state(state)?;
        let mut backoff = Backoff::new(self.timeout);
        // A save that waits holds no thread, which the one that has the turn may need.
        let draft = loop {
            let wanted = directory.clone();
            match blocking(worker, move || Draft::try_begin(&wanted)).await? {
                Some(draft) => break draft,
                None => worker.sleep(backoff.pause(&directory)?).await,
            }
        };
        self.tidy(worker, &shares, &draft.cleanup).await;
        let written =
            self.ask(worker, &shares, owner::WRITE, |index| (draft.folder.clone(), index));
        let records = all_answers(written).await;
        let (outcome, cleanup) =
            blocking(worker, move || Ok(draft.finish(records, &state, keep))).await?;
        if let Some(cleanup) = cleanup {
            self.tidy(worker, &shares, &cleanup).await;
        }
        outcome
    }

    /// An owner with a disk of its own has shares that this worker cannot see.
    async fn tidy(&self, worker: &Worker, shares: &[RRef<Share>], cleanup: &Cleanup) {
        let tidy = |share| worker.call(self.target(share), owner::TIDY, cleanup.clone());
        if let Err(cause) = all_answers(shares.iter().map(tidy).collect()).await {
            tracing::warn!(
                target: "gradwire_autograd::checkpoint",
                "an old checkpoint was not removed: {cause}"
            );
        }
    }

    /// Loads the current checkpoint into `optimizers` and their weights, and returns its state.
    ///
    /// It gives `None` if nothing has been saved. All owners read and check their shares before any
    /// weight changes, so a damaged or mismatched checkpoint changes none; the error names the file
    /// and the tensor. Dropping the future, or an owner's death, after that leaves only some loaded.
    /// It does not wait for saves, and they do not disturb it.
    pub async fn load<'a, S: DeserializeOwned>(
        &self,
        worker: &Worker,
        optimizers: impl IntoIterator<Item = &'a DistributedOptimizer>,
    ) -> Result<Option<S>> {
        let (shares, mut loading) = (shares_of(optimizers), Loading::new(self.open()?));
        let mut next = blocking(worker, move || Ok((loading.first()?, loading))).await?;
        loop {
            let (Some(manifest), mut loading) = next else { return Ok(None) };
            match self.stage(worker, &shares, &manifest).await {
                Ok(staged) => {
                    let state = manifest.state()?;
                    let done = move || {
                        loading::note_success(&manifest.folder);
                        drop(manifest);
                        Ok(())
                    };
                    blocking(worker, done).await?;
                    let apply = |staged| {
                        worker.call(self.target(staged), owner::APPLY, RRef::clone(staged))
                    };
                    all_answers(staged.iter().map(apply).collect()).await?;
                    return Ok(Some(state));
                }
                Err(cause) => {
                    let retry = move || {
                        Ok((Some(loading.after_failure(&manifest.folder, cause)?), loading))
                    };
                    next = blocking(worker, retry).await?;
                }
            }
        }
    }

    /// Has every owner read and check its part of a checkpoint.
    async fn stage(
        &self,
        worker: &Worker,
        shares: &[RRef<Share>],
        manifest: &Manifest,
    ) -> Result<Vec<RRef<Staged>>> {
        let names = all_answers(self.ask(worker, shares, owner::NAMES, |_| ())).await?;
        let records = manifest.records_for(&names)?;
        let read = |index: usize| (manifest.folder.clone(), records[index].clone());
        all_answers(self.ask(worker, shares, owner::READ, read)).await
    }

    /// As [`save`](Self::save), in one process.
    pub fn save_local<'a>(
        &self,
        optimizers: impl IntoIterator<Item = &'a LocalOptimizer>,
        state: &impl Serialize,
    ) -> Result<()> {
        let state = manifest::encode_state(state)?;
        let (directory, mut backoff) = (self.open()?, Backoff::new(self.timeout));
        let draft = loop {
            match Draft::try_begin(&directory)? {
                Some(draft) => break draft,
                None => std::thread::sleep(backoff.pause(&directory)?),
            }
        };
        let shares = optimizers.into_iter().flat_map(|optimizer| &optimizer.shares);
        let write = |(index, share)| tensors::write(share, &draft.folder, index);
        let records = shares.enumerate().map(write).collect();
        draft.finish(records, &state, self.keep).0
    }

    /// As [`load`](Self::load), in one process.
    pub fn load_local<'a, S: DeserializeOwned>(
        &self,
        optimizers: impl IntoIterator<Item = &'a mut LocalOptimizer>,
    ) -> Result<Option<S>> {
        let mut loading = Loading::new(self.open()?);
        let Some(mut manifest) = loading.first()? else { return Ok(None) };
        let shares: Vec<&Share> =
            optimizers.into_iter().flat_map(|optimizer| &optimizer.shares).collect();
        let names: Vec<_> = shares.iter().map(|share| tensors::names(share)).collect();
        let stage = |manifest: &Manifest| -> Result<Vec<_>> {
            let parts = shares.iter().zip(manifest.records_for(&names)?);
            parts.map(|(share, records)| tensors::read(share, &manifest.folder, &records)).collect()
        };
        let loaded = loop {
            match stage(&manifest) {
                Ok(loaded) => break loaded,
                Err(cause) => manifest = loading.after_failure(&manifest.folder, cause)?,
            }
        };
        loading::note_success(&manifest.folder);
        let state = manifest.state()?;
        for (share, loaded) in shares.iter().zip(loaded) {
            loaded.apply(share, Access::Local)?;
        }
        Ok(Some(state))
    }

    fn open(&self) -> Result<Directory> {
        if self.keep == 0 {
            return Err(Error::new(ErrorKind::Invalid, "at least one checkpoint must be kept"));
        }
        Directory::new(&self.directory)
    }

    fn target<'a, T>(&self, reference: &'a RRef<T>) -> gradwire_core::Target<'a> {
        reference.target().with_timeout(self.timeout)
    }

    /// Calls `method` on each share, with the argument for its index.
    fn ask<A, R: Send + 'static>(
        &self,
        worker: &Worker,
        shares: &[RRef<Share>],
        method: Method<A, R>,
        argument: impl Fn(usize) -> A,
    ) -> Vec<RpcFuture<R>> {
        let ask = |(index, share): (usize, &RRef<Share>)| {
            worker.call(self.target(share), method, (share.clone(), argument(index)))
        };
        shares.iter().enumerate().map(ask).collect()
    }
}

fn shares_of<'a>(
    optimizers: impl IntoIterator<Item = &'a DistributedOptimizer>,
) -> Vec<RRef<Share>> {
    optimizers.into_iter().flat_map(|optimizer| optimizer.shares.iter().cloned()).collect()
}
