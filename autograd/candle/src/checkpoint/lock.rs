//! How saves take turns, and how a load keeps its checkpoint from being removed.
//!
//! Nothing here waits, and the kernel or the passing of time frees whatever a killed process held.

use std::fs::{self, File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use gradwire_core::{Error, ErrorKind, Result};

use super::folder::Directory;
use crate::files::{self, io_error};

const LOCK: &str = "LOCK";
const LEASE_PREFIX: &str = "LOCK.lease-";
/// How long a lease lasts after it was last renewed.
const LEASE_TERM: Duration = Duration::from_secs(15);
const LEASE_RENEWAL: Duration = Duration::from_secs(1);
const LEAST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// A lock on a file.
pub(super) struct FileLock(File);

impl FileLock {
    pub(super) fn shared(path: &Path) -> Result<Self, TryLockError> {
        let file = File::open(path).map_err(TryLockError::Error)?;
        file.try_lock_shared().map(|()| Self(file))
    }

    pub(super) fn exclusive(path: &Path) -> Result<Self, TryLockError> {
        let lock = |file: io::Result<File>| {
            let file = file.map_err(TryLockError::Error)?;
            file.try_lock().map(|()| Self(file))
        };
        // Another user's file may only be readable, but NFS locks only what is open for writing.
        match lock(File::open(path)) {
            Err(TryLockError::Error(_)) => lock(File::options().write(true).open(path)),
            outcome => outcome,
        }
    }
}

impl Drop for FileLock {
    fn drop(&mut self) {
        // Closing the file is not enough while a child that was just forked has a copy of it.
        let _ = self.0.unlock();
    }
}

/// The right to save to a directory, until it is dropped.
pub(super) enum Turn {
    Locked { _lock: FileLock },
    Leased { _lease: Lease },
}

impl Turn {
    /// Gives `None` while another save has it.
    pub(super) fn try_take(directory: &Directory) -> Result<Option<Self>> {
        let path = directory.path().join(LOCK);
        if !path.exists() {
            files::make_folder(directory.path())?;
            match File::create_new(&path) {
                Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => {
                    return Err(io_error(&path, cause));
                }
                _ => {}
            }
        }
        match FileLock::exclusive(&path) {
            Ok(_lock) => Ok(Some(Self::Locked { _lock })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(_)) => {
                Ok(Lease::try_take(directory.path())?.map(|_lease| Self::Leased { _lease }))
            }
        }
    }
}

/// Stands in for a lock where the file system has none.
///
/// Each saver makes a file of its own and then looks for others. Of two that overlap, at least one
/// sees the other, and withdraws.
pub(super) struct Lease {
    path: PathBuf,
    /// Dropping it ends the thread that renews the lease.
    renewing: Option<mpsc::Sender<()>>,
}

impl Lease {
    fn try_take(directory: &Path) -> Result<Option<Self>> {
        let own = format!("{LEASE_PREFIX}{:016x}", random());
        let path = directory.join(&own);
        File::create_new(&path).map_err(|cause| io_error(&path, cause))?;
        let mut lease = Self { path: path.clone(), renewing: None };
        // Both times come from the file system, so the hosts' clocks need not agree.
        let now = modified(&path).map_err(|cause| io_error(&path, cause))?;
        let is_other = |name: &&String| name.starts_with(LEASE_PREFIX) && **name != own;
        for other in files::list(directory)?.iter().filter(is_other) {
            let other = directory.join(other);
            let age =
                |renewed| now.duration_since(renewed).unwrap_or_else(|ahead| ahead.duration());
            match modified(&other).map(age) {
                Ok(age) if age > LEASE_TERM => drop(fs::remove_file(other)),
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
                _ => return Ok(None),
            }
        }
        let (renewing, ended) = mpsc::channel();
        let renew = move || {
            while ended.recv_timeout(LEASE_RENEWAL) == Err(RecvTimeoutError::Timeout) {
                // If this fails and another save goes ahead, this one notices before it commits.
                let file = File::options().write(true).truncate(true).open(&path);
                let _ = file.and_then(|mut file| file.write_all(b"\n"));
            }
        };
        let spawned = thread::Builder::new().name("gradwire-lease".into()).spawn(renew);
        spawned.map_err(|cause| io_error(&lease.path, cause))?;
        lease.renewing = Some(renewing);
        Ok(Some(lease))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Opening the file makes a network file system ask its server again.
fn modified(path: &Path) -> io::Result<SystemTime> {
    File::open(path).and_then(|file| file.metadata()).or_else(|_| fs::metadata(path))?.modified()
}

fn random() -> u64 {
    RandomState::new().hash_one((std::process::id(), SystemTime::now()))
}

/// Paces a save's tries for its [`Turn`].
pub(super) struct Backoff {
    timeout: Option<Duration>,
    started: Instant,
    next_try: Instant,
    /// What a try costs on this file system, without the delays of a busy machine.
    quickest_try: Duration,
}

impl Backoff {
    pub(super) fn new(timeout: Option<Duration>) -> Self {
        let now = Instant::now();
        Self { timeout, started: now, next_try: now, quickest_try: Duration::MAX }
    }

    /// How long to pause after a try that failed, or the error once the time is up.
    pub(super) fn pause(&mut self, directory: &Directory) -> Result<Duration> {
        let left =
            self.timeout.map_or(Duration::MAX, |all| all.saturating_sub(self.started.elapsed()));
        if left.is_zero() {
            let message = format!("another save to {} is under way", directory.path().display());
            return Err(Error::new(ErrorKind::Timeout, message));
        }
        // Tries for a lease spoil each other, so pauses are random, and long beside a try.
        self.quickest_try = self.quickest_try.min(self.next_try.elapsed());
        let longest = (self.quickest_try * 64).min(LONGEST_PAUSE);
        let pause = (LEAST_PAUSE + longest * (random() % 100) as u32 / 100).min(left);
        self.next_try = Instant::now() + pause;
        Ok(pause)
    }
}
