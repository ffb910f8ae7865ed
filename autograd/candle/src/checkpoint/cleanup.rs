//! Which folders a save removes, on the saver's disk and on its owners'.

use std::fs::TryLockError;

use gradwire_core::{Error, Result};
use serde::{Deserialize, Serialize};

use super::folder::{Directory, Folder};
use super::lock::FileLock;
use super::manifest::{self, Manifest};
use crate::files;

/// What to remove. The saver decides, since an owner with a disk of its own has no manifests.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Cleanup {
    /// The folders that are older than `newest` and are not `kept`.
    Older { newest: Folder, kept: Vec<u64> },
    /// What a failed save has written. Its folder stays, so that no later save takes its serial: an
    /// owner that did not answer in time may still write there.
    Failed(Folder),
}

impl Cleanup {
    /// Frees the room that `draft` may need: that of unfinished saves, and of checkpoints that the
    /// last save gave up but could not remove. No other goes, since this save may yet fail.
    pub(super) fn before(draft: &Folder) -> Result<Self> {
        let directory = &draft.directory;
        let current = directory.current().ok().flatten();
        let kept = current.as_ref().and_then(manifest::kept_with);
        let stays = |serial: &u64| match (&current, &kept) {
            (Some(current), _) if *serial == current.serial => true,
            (Some(current), Some(kept)) if *serial < current.serial => kept.contains(serial),
            _ => directory.folder(*serial).is_finished(),
        };
        let kept = directory.serials()?.into_iter().filter(stays).collect();
        Ok(Self::Older { newest: draft.clone(), kept })
    }

    /// Removes all that it can, and logs the rest. What a load is reading stays, and is added to `kept`.
    pub(super) fn run(&mut self) {
        let outcome = match self {
            Self::Older { newest, kept } => remove_older(newest, kept),
            Self::Failed(folder) => empty(folder),
        };
        outcome.unwrap_or_else(warn);
    }
}

/// The `count` checkpoints to keep beside a new one, best first.
///
/// The current one and those that were kept with it lead, since the program descends from them. A user
/// who has gone back to an older checkpoint had a reason to leave the newer. Damaged ones come last.
pub(super) fn choose_kept(directory: &Directory, count: usize) -> Result<Vec<u64>> {
    let current = directory.current().ok().flatten();
    let mut lineage = Vec::from_iter(current.as_ref().map(|current| current.serial));
    lineage.extend(current.as_ref().and_then(manifest::kept_with).into_iter().flatten());
    let mut serials = directory.serials()?;
    serials.retain(|&serial| directory.folder(serial).is_finished());
    if serials.len() > 1 {
        serials.sort_by_cached_key(|&serial| {
            let place = lineage.iter().position(|&ancestor| ancestor == serial);
            let was_left = current.as_ref().is_some_and(|current| serial > current.serial);
            (Manifest::is_damaged(directory.folder(serial)), place.unwrap_or(usize::MAX), was_left)
        });
    }
    serials.truncate(count);
    Ok(serials)
}

fn remove_older(newest: &Folder, kept: &mut Vec<u64>) -> Result<()> {
    // An owner with a disk of its own has no directory before its first share.
    if !newest.directory.path().exists() {
        return Ok(());
    }
    for serial in newest.directory.serials()? {
        if serial >= newest.serial || kept.contains(&serial) {
            continue;
        }
        let folder = newest.directory.folder(serial);
        match retire(&folder) {
            Ok(true) => files::remove(&folder.path()).unwrap_or_else(warn),
            Ok(false) => kept.push(serial),
            Err(cause) => warn(cause),
        }
    }
    Ok(())
}

/// Removes the manifest, so that a folder that is half removed does not pass for a checkpoint.
/// It gives `false` if a load is reading the folder.
fn retire(folder: &Folder) -> Result<bool> {
    // Of a checkpoint that a user has moved elsewhere, only the link is ours to remove.
    if folder.path().is_symlink() || !folder.is_finished() {
        return Ok(true);
    }
    match FileLock::exclusive(&folder.manifest()) {
        Err(TryLockError::WouldBlock) => Ok(false),
        _locked_if_possible => files::remove(&folder.manifest()).map(|()| true),
    }
}

fn empty(folder: &Folder) -> Result<()> {
    let path = folder.path();
    if !path.exists() {
        return Ok(());
    }
    files::remove(&folder.manifest())?;
    files::list(&path)?.iter().try_for_each(|name| files::remove(&path.join(name)))
}

fn warn(cause: Error) {
    tracing::warn!(
        target: "gradwire_autograd::checkpoint::folder",
        "an old checkpoint was not removed: {cause}"
    );
}
