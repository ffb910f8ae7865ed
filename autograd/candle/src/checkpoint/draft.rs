//! A save, and the order in which its files reach the disk.

use std::{fs, io};

use gradwire_core::{Error, ErrorKind, Result};

use super::cleanup::{Cleanup, choose_kept};
use super::folder::{Directory, Folder};
use super::lock::Turn;
use super::manifest::{self, Records};
use crate::files::{self, io_error};

/// A checkpoint that is being written, and the turn that keeps other saves out meanwhile.
pub(super) struct Draft {
    pub(super) folder: Folder,
    /// What was removed here to make room, for owners to do likewise.
    pub(super) cleanup: Cleanup,
    _turn: Turn,
}

impl Draft {
    /// Gives `None` while another save is under way.
    pub(super) fn try_begin(directory: &Directory) -> Result<Option<Self>> {
        let Some(turn) = Turn::try_take(directory)? else { return Ok(None) };
        // An unfinished folder is never used again: an owner of the run that left it may still write there.
        let newest = directory.folder(directory.serials()?.first().copied().unwrap_or(0));
        let exhausted = || {
            Error::new(
                ErrorKind::Invalid,
                format!("{}: no number follows it", newest.path().display()),
            )
        };
        let folder = directory.folder(newest.serial.checked_add(1).ok_or_else(exhausted)?);
        let path = folder.path();
        // The folder comes first, for `check_alone`. But a full disk may have no room for it yet.
        match fs::create_dir(&path) {
            // A network file system may have given a listing that lacks the last save's folder.
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => return Ok(None),
            Err(cause) if files::is_storage_failure(&cause) => {
                Cleanup::before(&folder)?.run();
                fs::create_dir(&path)
            }
            made => made,
        }
        .map_err(|cause| io_error(&path, cause))?;
        let mut cleanup = Cleanup::before(&folder)?;
        cleanup.run();
        Ok(Some(Self { folder, cleanup, _turn: turn }))
    }

    /// Makes it current if all `shares` were written, and removes all but `keep` checkpoints. If
    /// not, it gives back the room that it took. Owners should then do the same cleanup.
    pub(super) fn finish(
        self,
        shares: Result<Vec<Records>>,
        state: &[u8],
        keep: usize,
    ) -> (Result<()>, Option<Cleanup>) {
        let (outcome, mut cleanup) =
            match shares.and_then(|shares| self.commit(shares, state, keep)) {
                Ok(kept) => (Ok(()), Cleanup::Older { newest: self.folder.clone(), kept }),
                Err(cause) if self.may_be_current() => return (Err(cause), None),
                Err(cause) => (Err(cause), Cleanup::Failed(self.folder.clone())),
            };
        cleanup.run();
        (outcome, Some(cleanup))
    }

    /// Gives the older checkpoints that stay.
    fn commit(&self, shares: Vec<Records>, state: &[u8], keep: usize) -> Result<Vec<u64>> {
        let Folder { directory, serial } = &self.folder;
        let kept = choose_kept(directory, keep - 1)?;
        let manifest = manifest::encode(shares, state, &kept)?;
        files::write(&self.folder.state(), [state])?;
        files::write(&self.folder.manifest(), [&manifest[..]])?;
        files::sync_folder(&self.folder.path())?;
        files::sync_folder(directory.path())?;
        self.check_alone()?;
        directory.set_current(*serial)?;
        Ok(kept)
    }

    /// A lease can lapse, and some locks reach only one host. A save that began meanwhile has made
    /// its folder first, and may then have removed this one's shares as unfinished.
    fn check_alone(&self) -> Result<()> {
        let directory = &self.folder.directory;
        if directory.serials()?.iter().all(|&serial| serial <= self.folder.serial) {
            return Ok(());
        }
        let path = directory.path().display();
        let message = format!("another save to {path} began during this one, in spite of the lock");
        Err(Error::new(ErrorKind::Io, message))
    }

    /// A step that reported failure may have been done all the same.
    fn may_be_current(&self) -> bool {
        let directory = &self.folder.directory;
        self.folder.is_finished()
            && match directory.withdraw_next().and_then(|()| directory.current()) {
                Ok(current) => current.as_ref() == Some(&self.folder),
                Err(_) => true,
            }
    }
}
