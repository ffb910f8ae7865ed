//! The files of a checkpoint directory, and the order in which they reach the disk.

use std::fmt::Display;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gradwire_core::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

/// Holds the name of the current checkpoint's folder.
const CURRENT: &str = "CURRENT";
const PREFIX: &str = "checkpoint-";
/// How often a save looks whether another has ended. A lock on a file has no timeout of its own.
const LOCK_PAUSE: Duration = Duration::from_millis(5);

pub(super) fn io_error(path: &Path, cause: io::Error) -> Error {
    Error::new(ErrorKind::Io, format!("{}: {cause}", path.display())).with_source(cause)
}

pub(super) fn damaged(path: &Path, cause: impl Display) -> Error {
    Error::new(ErrorKind::Decode, format!("{}: {cause}", path.display()))
}

/// Where checkpoints are kept. The path is absolute, since workers differ in their working directories.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Directory(PathBuf);

impl Directory {
    pub(super) fn new(path: &Path) -> Result<Self> {
        std::path::absolute(path).map(Self).map_err(|cause| io_error(path, cause))
    }

    pub(super) fn current(&self) -> Result<Option<Folder>> {
        let path = self.0.join(CURRENT);
        let text = match fs::read_to_string(&path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
            text => text.map_err(|cause| io_error(&path, cause))?,
        };
        let serial =
            serial_of(text.trim_end()).ok_or_else(|| damaged(&path, "it names no checkpoint"))?;
        Ok(Some(self.folder(serial)))
    }

    fn folder(&self, serial: u64) -> Folder {
        Folder { directory: self.clone(), serial }
    }

    /// The serials of all folders, finished or not, newest first.
    fn serials(&self) -> Result<Vec<u64>> {
        let entries = fs::read_dir(&self.0).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let entries = entries.map_err(|cause| io_error(&self.0, cause))?;
        let serial = |entry: &fs::DirEntry| serial_of(entry.file_name().to_str()?);
        let mut serials: Vec<u64> = entries.iter().filter_map(serial).collect();
        serials.sort_unstable_by(|left, right| right.cmp(left));
        Ok(serials)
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
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Folder {
    directory: Directory,
    serial: u64,
}

impl Folder {
    fn path(&self) -> PathBuf {
        self.directory.0.join(name_of(self.serial))
    }

    pub(super) fn manifest(&self) -> PathBuf {
        self.path().join("manifest.json")
    }

    pub(super) fn state(&self) -> PathBuf {
        self.path().join("state.cbor")
    }

    pub(super) fn share(&self, index: usize) -> PathBuf {
        self.path().join(format!("share-{index}.safetensors"))
    }

    /// Makes the folder, has `write` fill the file of share `index`, and sees both onto the disk.
    pub(super) fn write_share(
        &self,
        index: usize,
        write: impl FnOnce(&Path) -> io::Result<()>,
    ) -> Result<()> {
        let (folder, path) = (self.path(), self.share(index));
        let steps = || {
            fs::create_dir_all(&folder)?;
            write(&path)?;
            // safetensors makes its files private, whatever the umask.
            let mode = fs::metadata(&folder)?.permissions().mode() & 0o666;
            fs::set_permissions(&path, fs::Permissions::from_mode(mode))?;
            [&path, &folder, &self.directory.0].into_iter().try_for_each(|path| sync(path))
        };
        steps().map_err(|cause| io_error(&path, cause))
    }
}

/// A checkpoint that is being written, and the lock that keeps other saves out meanwhile.
pub(super) struct Draft {
    folder: Folder,
    lock: File,
}

impl Draft {
    pub(super) fn begin(directory: Directory, timeout: Option<Duration>) -> Result<Self> {
        fs::create_dir_all(&directory.0).map_err(|cause| io_error(&directory.0, cause))?;
        let path = directory.0.join("LOCK");
        let lock = File::create(&path).map_err(|cause| io_error(&path, cause))?;
        let started = Instant::now();
        // Any other failure is taken to mean a file system without locks, as some clusters have.
        while let Err(TryLockError::WouldBlock) = lock.try_lock() {
            if timeout.is_some_and(|timeout| started.elapsed() >= timeout) {
                let message = format!("another save to {} is under way", directory.0.display());
                return Err(Error::new(ErrorKind::Timeout, message));
            }
            std::thread::sleep(LOCK_PAUSE);
        }
        // An unfinished folder is never used again: an owner of the run that left it may still write there.
        let serial = directory.serials()?.first().map_or(1, |newest| newest.saturating_add(1));
        let draft = Self { folder: directory.folder(serial), lock };
        let path = draft.folder.path();
        fs::create_dir(&path).map_err(|cause| io_error(&path, cause))?;
        Ok(draft)
    }

    pub(super) fn folder(&self) -> &Folder {
        &self.folder
    }

    /// Makes it current, once every share is written. Then it removes all but `keep` checkpoints.
    pub(super) fn commit(self, manifest: &[u8], state: &[u8], keep: usize) -> Result<Obsolete> {
        let Folder { directory, serial } = &self.folder;
        write_durably(&self.folder.state(), state)?;
        write_durably(&self.folder.manifest(), manifest)?;
        let is_finished = |&serial: &u64| directory.folder(serial).manifest().exists();
        let kept = directory.serials()?.into_iter().filter(is_finished).take(keep).collect();
        write_durably(&directory.0.join(CURRENT), format!("{}\n", name_of(*serial)).as_bytes())?;
        let obsolete = Obsolete { current: self.folder.clone(), kept };
        if let Err(cause) = obsolete.remove() {
            tracing::warn!(
                target: "gradwire_autograd::checkpoint::folder",
                "an old checkpoint was not removed: {cause}"
            );
        }
        Ok(obsolete)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        // Closing the file is not enough while a child that was just forked has a copy of it.
        let _ = self.lock.unlock();
    }
}

/// The folders that are older than `current` and are not `kept`.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Obsolete {
    current: Folder,
    kept: Vec<u64>,
}

impl Obsolete {
    pub(super) fn remove(&self) -> Result<()> {
        let directory = &self.current.directory;
        let is_obsolete =
            |serial: &u64| *serial < self.current.serial && !self.kept.contains(serial);
        for serial in directory.serials()?.into_iter().filter(is_obsolete) {
            let folder = directory.folder(serial);
            // Without its manifest, a folder that is half removed does not pass for a checkpoint.
            for removed in [fs::remove_file(folder.manifest()), fs::remove_dir_all(folder.path())] {
                match removed {
                    Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                        return Err(io_error(&folder.path(), cause));
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }
}

/// Replaces the file at `path` in one step, which a power cut does not undo.
fn write_durably(path: &Path, contents: &[u8]) -> Result<()> {
    let steps = || {
        let partial = path.with_added_extension("partial");
        let mut file = File::create(&partial)?;
        file.write_all(contents)?;
        file.sync_all()?;
        fs::rename(&partial, path)?;
        path.parent().map_or(Ok(()), sync)
    };
    steps().map_err(|cause| io_error(path, cause))
}

fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}
