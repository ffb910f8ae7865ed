//! Which checkpoint a load reads, while saves may be replacing it.

use gradwire_core::{Error, ErrorKind, Result};

use super::folder::{Directory, Folder};
use super::manifest::Manifest;
use crate::files;

/// How often a load starts again. With locks, a save can remove its checkpoint only before it has
/// opened the manifest. Without them, saves may keep ahead of a slow load for ever.
const MAX_RESTARTS: usize = 100;

pub(super) struct Loading {
    directory: Directory,
    restarts: usize,
}

impl Loading {
    pub(super) fn new(directory: Directory) -> Self {
        Self { directory, restarts: 0 }
    }

    /// Opens the current checkpoint, which then stays for as long as its manifest is held.
    pub(super) fn first(&mut self) -> Result<Option<Manifest>> {
        self.directory.current()?.map(|folder| self.open(folder)).transpose()
    }

    /// Opens the checkpoint that has replaced `failed`. If none has, it gives `cause`.
    pub(super) fn after_failure(&mut self, failed: &Folder, cause: Error) -> Result<Manifest> {
        let folder = self.replacement(failed, cause)?;
        self.open(folder)
    }

    fn open(&mut self, mut folder: Folder) -> Result<Manifest> {
        loop {
            match Manifest::open(folder.clone()) {
                Ok(manifest) => return Ok(manifest),
                Err(cause) => folder = self.replacement(&folder, cause)?,
            }
        }
    }

    fn replacement(&mut self, failed: &Folder, cause: Error) -> Result<Folder> {
        if !matches!(cause.kind(), ErrorKind::Io | ErrorKind::Decode) {
            return Err(cause);
        }
        match self.directory.current() {
            Ok(Some(current)) if current != *failed => {
                self.restarts += 1;
                if self.restarts <= MAX_RESTARTS {
                    return Ok(current);
                }
                Err(cause.context("saves remove checkpoints faster than they load, so `keep` more"))
            }
            _ => {
                // Saves can see damage to the manifest and the state for themselves.
                if cause.kind() == ErrorKind::Decode && Manifest::open(failed.clone()).is_ok() {
                    // A loader need not have the right to write here.
                    let _ =
                        files::write(&failed.damage_note(), [cause.message().as_bytes(), b"\n"]);
                }
                Err(cause)
            }
        }
    }
}

/// Takes back the note of an earlier load, for a checkpoint that has been mended since.
pub(super) fn note_success(folder: &Folder) {
    let _ = files::remove(&folder.damage_note());
}
