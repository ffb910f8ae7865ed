//! Writing files with the few operations that every file system has.
//!
//! Network and cloud mounts may refuse to change modes or lengths, to link, to rename, to lock or to
//! sync. A checkpoint needs none of those: it makes folders, writes new files from start to end, and removes.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind as IoKind, Write};
use std::path::Path;

use gradwire_core::{Error, ErrorKind, Result};

/// The same on every Unix. The standard library gives it no kind.
const EIO: i32 = 5;

pub(crate) fn io_error(path: &Path, cause: io::Error) -> Error {
    Error::new(ErrorKind::Io, format!("{}: {cause}", path.display())).with_source(cause)
}

pub(crate) fn damaged(path: &Path, cause: impl Display) -> Error {
    Error::new(ErrorKind::Decode, format!("{}: {cause}", path.display()))
}

/// Whether the storage failed, and did not just refuse the operation. Refusals come under many names.
pub(crate) fn is_storage_failure(cause: &io::Error) -> bool {
    use IoKind::*;
    cause.raw_os_error() == Some(EIO)
        || matches!(
            cause.kind(),
            StorageFull
                | QuotaExceeded
                | FileTooLarge
                | StaleNetworkFileHandle
                | TimedOut
                | NotConnected
        )
}

/// Puts a file of `parts` in the place of any at `path`, and sees it onto the disk.
pub(crate) fn write<'a>(path: &Path, parts: impl IntoIterator<Item = &'a [u8]>) -> Result<()> {
    write_with(path, |write| parts.into_iter().try_for_each(write))
}

/// The same for parts that `produce` hands over one at a time.
pub(crate) fn write_with(
    path: &Path,
    produce: impl FnOnce(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>,
) -> Result<()> {
    let failed = |cause| io_error(path, cause);
    // Some mounts cannot write to a file that exists.
    let file = match File::create_new(path) {
        Err(cause) if cause.kind() == IoKind::AlreadyExists => {
            fs::remove_file(path).and_then(|()| File::create_new(path))
        }
        file => file,
    };
    let (mut file, mut length) = (BufWriter::new(file.map_err(failed)?), 0);
    produce(&mut |part| {
        length += part.len() as u64;
        file.write_all(part).map_err(failed)
    })?;
    let finish = || {
        unless_refused(file.into_inner()?.sync_all())?;
        // A mount that cannot sync stores the file when it is closed, and closing reports no error.
        match fs::metadata(path)?.len() {
            stored if stored == length => Ok(()),
            stored => Err(io::Error::other(format!("only {stored} of {length} bytes were stored"))),
        }
    };
    finish().map_err(failed)
}

/// Sees the names in the folder at `path` onto the disk, if the file system has a way to.
pub(crate) fn sync_folder(path: &Path) -> Result<()> {
    unless_refused(File::open(path).and_then(|folder| folder.sync_all()))
        .map_err(|cause| io_error(path, cause))
}

fn unless_refused(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|cause| if is_storage_failure(&cause) { Err(cause) } else { Ok(()) })
}

/// Makes the folder at `path` and those above it, so that a power cut does not undo it.
pub(crate) fn make_folder(path: &Path) -> Result<()> {
    let missing = path.ancestors().take_while(|folder| !folder.exists()).count();
    fs::create_dir_all(path).map_err(|cause| io_error(path, cause))?;
    path.ancestors().skip(1).take(missing).try_for_each(sync_folder)
}

/// Removes a file, a link or a whole folder, if it is there.
pub(crate) fn remove(path: &Path) -> Result<()> {
    let remove = |found: fs::Metadata| {
        if found.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
    };
    match fs::symlink_metadata(path).and_then(remove) {
        Err(cause) if cause.kind() != IoKind::NotFound => Err(io_error(path, cause)),
        _ => Ok(()),
    }
}

/// The names in the folder at `path` that are text, as all of ours are.
pub(crate) fn list(path: &Path) -> Result<Vec<String>> {
    let entries = fs::read_dir(path).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let entries = entries.map_err(|cause| io_error(path, cause))?;
    Ok(entries.iter().filter_map(|entry| entry.file_name().into_string().ok()).collect())
}

/// Reads a file that a user may have saved from an editor, without the byte-order mark that some add.
pub(crate) fn read_text(path: &Path) -> io::Result<String> {
    let bytes = fs::read(path)?;
    Ok(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned())
}
