//! The names in a directory of checkpoints, and which checkpoint is current.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{fs, io};

use gradwire_core::Result;
use serde::{Deserialize, Serialize};

use crate::files::{self, damaged, io_error};

/// Holds the name of the current checkpoint's folder.
const CURRENT: &str = "CURRENT";
/// What `CURRENT` is about to hold. It names a whole checkpoint, and stands in while `CURRENT` is missing.
const NEXT: &str = "CURRENT.partial";
/// How often a load looks for those two before it takes them to be missing.
const LOOKS: usize = 4;
const PREFIX: &str = "checkpoint-";

/// Where checkpoints are kept. The path is absolute, since workers differ in their working directories.
/// It is no `PathBuf`, because serde refuses those that are not UTF-8.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Directory(OsString);

impl Directory {
    pub(super) fn new(path: &Path) -> Result<Self> {
        let absolute = std::path::absolute(path).map_err(|cause| io_error(path, cause))?;
        Ok(Self(absolute.into()))
    }

    pub(super) fn path(&self) -> &Path {
        self.0.as_ref()
    }

    pub(super) fn folder(&self, serial: u64) -> Folder {
        Folder { directory: self.clone(), serial }
    }

    /// The serials of all folders, finished or not, newest first.
    pub(super) fn serials(&self) -> Result<Vec<u64>> {
        let mut serials =
            Vec::from_iter(files::list(self.path())?.iter().filter_map(|name| serial_of(name)));
        serials.sort_unstable_by(|left, right| right.cmp(left));
        Ok(serials)
    }

    pub(super) fn current(&self) -> Result<Option<Folder>> {
        // Where files cannot be renamed, `CURRENT` is missing and then empty for a moment, and is written
        // again before `NEXT` goes. So a look can miss both, but only if a save ends just then.
        for _ in 0..LOOKS {
            for file in [CURRENT, NEXT] {
                if let Some(serial) = self.read(file)? {
                    return Ok(Some(self.folder(serial)));
                }
            }
        }
        let path = self.path().join(CURRENT);
        match self.read(CURRENT)? {
            None if path.exists() => Err(damaged(&path, "it names no checkpoint: it is empty")),
            serial => Ok(serial.map(|serial| self.folder(serial))),
        }
    }

    /// The serial that `file` names, unless it is missing or empty.
    fn read(&self, file: &str) -> Result<Option<u64>> {
        let path = self.path().join(file);
        let text = match files::read_text(&path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
            text => text.map_err(|cause| io_error(&path, cause))?,
        };
        // A shell completes a folder's name with a slash.
        match serial_of(text.trim().trim_start_matches("./").trim_end_matches('/')) {
            None if !text.is_empty() => {
                let (found, example) = (String::from_iter(text.chars().take(40)), name_of(7));
                let cause = format!("it holds {found:?}, not a name such as {example:?} in UTF-8");
                Err(damaged(&path, format_args!("it names no checkpoint: {cause}")))
            }
            serial => Ok(serial),
        }
    }

    /// Makes a finished checkpoint current, in a way that a power cut leaves done or undone.
    pub(super) fn set_current(&self, serial: u64) -> Result<()> {
        let (current, next) = (self.path().join(CURRENT), self.path().join(NEXT));
        let write =
            |path, serial| files::write(path, [format!("{}\n", name_of(serial)).as_bytes()]);
        if let (Ok(None), Ok(Some(standing_in))) = (self.read(CURRENT), self.read(NEXT)) {
            write(&current, standing_in)?;
        }
        write(&next, serial)?;
        match fs::rename(&next, &current) {
            Ok(()) => {}
            Err(cause) if files::is_storage_failure(&cause) => {
                return Err(io_error(&current, cause));
            }
            Err(_) => {
                files::sync_folder(self.path())?;
                write(&current, serial)?;
                files::sync_folder(self.path())?;
                files::remove(&next)?;
            }
        }
        files::sync_folder(self.path())
    }

    /// Takes back what a failed [`set_current`](Self::set_current) wrote, unless that stands in for `CURRENT`.
    pub(super) fn withdraw_next(&self) -> Result<()> {
        match self.read(CURRENT)? {
            Some(_) => files::remove(&self.path().join(NEXT)),
            None => Ok(()),
        }
    }
}

fn name_of(serial: u64) -> String {
    format!("{PREFIX}{serial:06}")
}

/// Accepts only the very names that a save gives, so that nothing else is ever removed.
fn serial_of(name: &str) -> Option<u64> {
    name.strip_prefix(PREFIX)?.parse().ok().filter(|&serial| name_of(serial) == name)
}

/// The folder of one checkpoint.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Folder {
    pub(super) directory: Directory,
    pub(super) serial: u64,
}

impl Folder {
    pub(super) fn path(&self) -> PathBuf {
        self.directory.path().join(name_of(self.serial))
    }

    /// It is written last, and removed first.
    pub(super) fn manifest(&self) -> PathBuf {
        self.path().join("manifest.json")
    }

    pub(super) fn state(&self) -> PathBuf {
        self.path().join("state.cbor")
    }

    pub(super) fn share(&self, index: usize) -> PathBuf {
        self.path().join(format!("share-{index}.safetensors"))
    }

    /// Where a load that found a share damaged says so, for later saves.
    pub(super) fn damage_note(&self) -> PathBuf {
        self.path().join("DAMAGED")
    }

    /// In doubt it is, since what is unfinished gets removed.
    pub(super) fn is_finished(&self) -> bool {
        use io::ErrorKind::{NotADirectory, NotFound};
        !fs::metadata(self.manifest())
            .is_err_and(|cause| matches!(cause.kind(), NotFound | NotADirectory))
    }

    /// Writes the file of share `index`. On an owner with a disk of its own, this makes the folder too.
    pub(super) fn write_share<'a>(
        &self,
        index: usize,
        parts: impl IntoIterator<Item = &'a [u8]>,
    ) -> Result<()> {
        files::make_folder(&self.path())?;
        files::write(&self.share(index), parts)?;
        files::sync_folder(&self.path())
    }
}
