//! A group's key, and the file in which a user keeps one.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fmt, thread};

use super::error::{Error, ErrorKind, Result};

const RANDOM_BYTES: usize = 32;
/// How long another process may take to write the file.
const WRITER_LIMIT: Duration = Duration::from_secs(10);
const OR_SET_THE_VARIABLE: &str = "or set `GRADWIRE_KEY` to a long random text";

/// The secret that the members of a group share. It is never sent, printed or logged.
#[derive(Clone)]
pub struct Key(Arc<[u8]>);

impl Key {
    /// Takes `secret` as the key. It should be long and random.
    ///
    /// White space around it and a byte-order mark do not count, so a secret is the same key whether or
    /// not it has been through a file.
    pub fn new(secret: impl AsRef<[u8]>) -> Self {
        let secret = secret.as_ref();
        Self(secret.strip_prefix("\u{feff}".as_bytes()).unwrap_or(secret).trim_ascii().into())
    }

    /// The key that Python workers use: the variable `GRADWIRE_KEY` if that is set, or else the line
    /// of text in [`Key::user_file`], which is made on first use.
    ///
    /// It fails if other users have access to the file, if it holds no key, or if it cannot be made.
    ///
    /// ```no_run
    /// # use gradwire_core::{Builder, Key};
    /// let builder = Builder::new("trainer").key(Key::for_user()?);
    /// # Ok::<(), gradwire_core::Error>(())
    /// ```
    pub fn for_user() -> Result<Self> {
        match Self::from_variable() {
            Some(key) if key.expose().is_empty() => Err(Error::invalid(
                "`GRADWIRE_KEY` is empty: set it to a long random text, or unset it",
            )),
            Some(key) => Ok(key),
            None => read_or_make(&Self::user_file()?, WRITER_LIMIT),
        }
    }

    /// Where the user's key is kept: `gradwire/key` in `XDG_CONFIG_HOME`, or else in `~/.config`.
    /// The file need not exist.
    pub fn user_file() -> Result<PathBuf> {
        locate(env::var_os("XDG_CONFIG_HOME").map(PathBuf::from), env::home_dir())
    }

    /// The secret itself, for an agent that authenticates in its own way.
    pub fn expose(&self) -> &[u8] {
        &self.0
    }

    pub(crate) fn from_variable() -> Option<Self> {
        Some(Self::new(env::var_os("GRADWIRE_KEY")?.as_bytes()))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

/// A relative folder counts as none, or the key would depend on where a process is started.
fn locate(config: Option<PathBuf>, home: Option<PathBuf>) -> Result<PathBuf> {
    let mut folders = config.into_iter().chain(home.map(|home| home.join(".config")));
    let folder = folders.find(|folder| folder.is_absolute()).ok_or_else(|| {
        Error::invalid(format!(
            "there is no home folder to keep a key in: set `HOME` or `XDG_CONFIG_HOME` to an \
             absolute path, {OR_SET_THE_VARIABLE}"
        ))
    })?;
    Ok(folder.join("gradwire/key"))
}

fn read_or_make(file: &Path, writer_limit: Duration) -> Result<Key> {
    let (draft, deadline) = (file.with_extension("new"), Instant::now() + writer_limit);
    while !is_taken(file) {
        match make(file, &draft) {
            Ok(()) => break,
            Err(_) if is_taken(&draft) && Instant::now() < deadline => {
                thread::sleep(Duration::from_millis(5));
            }
            Err(_) if is_taken(file) => break,
            Err(_) if is_taken(&draft) => {
                let advice = format!("remove {}", draft.display());
                return Err(unusable(file, "was left unfinished by another process", &advice));
            }
            Err(error) => {
                let advice = "set `XDG_CONFIG_HOME` to a folder that you can write to";
                return Err(failed(file, "made", error, advice));
            }
        }
    }
    read(file)
}

/// A link that leads nowhere counts too, and is never replaced.
fn is_taken(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// `draft` is also the lock: only one process can create it, and only that one may put a key in
/// place. This needs neither hard links nor `flock`, which some file systems lack.
fn make(file: &Path, draft: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(file.parent().unwrap_or(file))?;
    let mut random = [0; RANDOM_BYTES];
    getrandom::fill(&mut random)?;
    let text = random.map(|byte| format!("{byte:02x}")).concat() + "\n";

    let mut writer = File::options().write(true).create_new(true).mode(0o600).open(draft)?;
    if is_taken(file) {
        return fs::remove_file(draft);
    }
    let written = writer.write_all(text.as_bytes()).and_then(|()| writer.sync_all());
    drop(writer);
    written.and_then(|()| fs::rename(draft, file)).inspect_err(|_| drop(fs::remove_file(draft)))
}

fn read(file: &Path) -> Result<Key> {
    const START_AGAIN: &str = "copy the group's key there again, remove it to have a new one made";
    let unreadable = |error| failed(file, "read", error, START_AGAIN);
    let metadata = fs::metadata(file).map_err(unreadable)?;
    if !metadata.is_file() {
        return Err(unusable(file, "is not a regular file", "remove it"));
    }
    if metadata.permissions().mode() & 0o077 != 0 {
        let advice = format!("run `chmod 600 {file:?}`");
        return Err(unusable(file, "is open to other users", &advice));
    }
    let text = fs::read_to_string(file).map_err(unreadable)?;
    match text.trim_start_matches('\u{feff}').trim() {
        "" => Err(unusable(file, "is empty", START_AGAIN)),
        key if key.contains(char::is_control) => {
            Err(unusable(file, "is not one line of UTF-8 text", START_AGAIN))
        }
        key => Ok(Key::new(key)),
    }
}

fn unusable(file: &Path, fault: &str, advice: &str) -> Error {
    Error::invalid(describe(file, fault, advice))
}

fn failed(file: &Path, action: &str, error: io::Error, advice: &str) -> Error {
    let fault = format!("cannot be {action} ({error})");
    Error::new(ErrorKind::Io, describe(file, &fault, advice)).with_source(error)
}

fn describe(file: &Path, fault: &str, advice: &str) -> String {
    format!("the key file {} {fault}: {advice}, {OR_SET_THE_VARIABLE}", file.display())
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use tempfile::TempDir;

    use super::*;

    fn saved(text: &[u8], mode: u32) -> Result<Key> {
        let folder = TempDir::new().unwrap();
        let file = folder.path().join("key");
        fs::write(&file, text).unwrap();
        fs::set_permissions(&file, fs::Permissions::from_mode(mode)).unwrap();
        let key = read_or_make(&file, Duration::ZERO);
        assert_eq!(fs::read(&file).unwrap(), text);
        key
    }

    #[track_caller]
    fn assert_says<T: fmt::Debug>(outcome: Result<T>, expected: &str) {
        let text = outcome.unwrap_err().to_string();
        assert!(text.contains(expected) && text.contains("set `GRADWIRE_KEY`"), "{text}");
    }

    #[test]
    fn all_that_start_together_get_one_private_key() {
        let round = |_| {
            let (home, start) = (TempDir::new().unwrap(), Barrier::new(8));
            let folder = home.path().join(".config/gradwire");
            let file = folder.join("key");
            let obtain = || {
                start.wait();
                read_or_make(&file, Duration::from_secs(60)).unwrap().expose().to_vec()
            };
            let keys = thread::scope(|scope| {
                [(); 8].map(|()| scope.spawn(obtain)).map(|thread| thread.join().unwrap())
            });
            let text = fs::read_to_string(&file).unwrap();
            assert_eq!(keys, [text.trim_end_matches('\n').as_bytes(); 8]);
            let mode = |path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
            assert_eq!((mode(&folder), mode(&file), keys[0].len()), (0o700, 0o600, 64));
            assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
            text
        };
        assert_eq!(std::collections::BTreeSet::from_iter((0..50).map(round)).len(), 50);
    }

    #[test]
    fn a_writer_that_comes_late_leaves_the_key_as_it_is() {
        let folder = TempDir::new().unwrap();
        let [file, draft] = ["key", "key.new"].map(|name| folder.path().join(name));
        fs::write(&file, "first").unwrap();
        make(&file, &draft).unwrap();
        assert_eq!((&*fs::read_to_string(file).unwrap(), draft.exists()), ("first", false));
    }

    #[test]
    fn a_copy_is_the_same_key_however_it_was_saved() {
        for text in ["c0ffee", "c0ffee\n", "c0ffee\r\n", "\u{feff}c0ffee\r\n", "\n c0ffee \n\n"] {
            assert_eq!(saved(text.as_bytes(), 0o400).unwrap().expose(), b"c0ffee", "{text:?}");
            assert_eq!(Key::new(text).expose(), b"c0ffee", "{text:?}");
        }
    }

    #[test]
    fn a_file_that_holds_no_secret_is_refused_and_kept() {
        for mode in [0o640, 0o604, 0o620] {
            assert_says(saved(b"c0ffee", mode), "chmod 600");
        }
        assert_says(saved(b"", 0o600), "is empty");
        assert_says(saved("\u{feff}\r\n".as_bytes(), 0o600), "is empty");
        for text in [&b"c0\nffee"[..], b"c\x000\x00", b"\xff\xfec\x000\x00"] {
            assert_says(saved(text, 0o600), "UTF-8");
        }
    }

    #[test]
    fn what_is_in_the_way_is_named() {
        let home = TempDir::new().unwrap();
        let obtain = |name| read_or_make(&home.path().join(name), Duration::ZERO);
        fs::write(home.path().join("key.new"), "").unwrap();
        assert_says(obtain("key"), "key.new");
        // Unlike a read-only folder, this stops root too.
        assert_says(obtain("key.new/gradwire/key"), "a folder that you can write to");
        fs::create_dir(home.path().join("folder")).unwrap();
        assert_says(obtain("folder"), "is not a regular file");
        std::os::unix::fs::symlink("nowhere", home.path().join("link")).unwrap();
        assert_says(obtain("link"), "cannot be read");
    }

    #[test]
    fn the_file_is_in_the_first_absolute_folder() {
        let find = |config: Option<&str>, home: Option<&str>| {
            locate(config.map(Into::into), home.map(Into::into))
        };
        assert_eq!(find(Some("/c"), Some("/h")).unwrap(), Path::new("/c/gradwire/key"));
        for config in [None, Some(""), Some("c")] {
            assert_eq!(find(config, Some("/h")).unwrap(), Path::new("/h/.config/gradwire/key"));
            assert_says(find(config, None), "no home folder");
            assert_says(find(config, Some("h")), "no home folder");
        }
    }
}
