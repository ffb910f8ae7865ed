//! `cargo xtask freeze`: copies a release's programs, and writes one that uses its whole API.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::workspace::Workspace;
use super::{FEATURES, FLAGS, api, digests};
use crate::{Result, shell};

/// The programs. The example `pipeline` includes the licence, as the text that it learns.
const SOURCES: [&str; 4] = ["tests/api.rs", "examples", "conformance/examples", "LICENSE-APACHE"];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// A clean git checkout of the release.
    checkout: PathBuf,
    /// Where to freeze it, such as `compat/0.2.0`. Write its `flags.txt` first.
    folder: PathBuf,
}

pub(crate) fn run(Options { checkout, folder }: &Options) -> Result {
    if folder.join(digests::LIST).exists() {
        return Err(format!("{} is frozen already", folder.display()).into());
    }
    super::read(&folder.join(FLAGS))?;
    let git = |arguments: &[&str]| {
        shell::output(Command::new("git").current_dir(checkout).args(arguments))
    };
    if !git(&["status", "--porcelain", "--untracked-files=no"])?.is_empty() {
        return Err(format!("{} has uncommitted changes", checkout.display()).into());
    }

    let mut files = Vec::new();
    let sources = git(&[&["ls-files", "-z", "--"], &SOURCES[..]].concat())?;
    for source in sources.split_terminator('\0').filter(|path| !path.ends_with("Cargo.toml")) {
        files.push((source.to_owned(), fs::read(checkout.join(source))?));
    }
    let release = Workspace::at(checkout)?;
    let features = String::from_iter(release.features().into_iter().map(|line| line + "\n"));
    files.push((FEATURES.to_owned(), features.into()));
    let program = api::generate(checkout, &release)?.into_iter();
    files.extend(program.map(|(name, text)| (format!("api/src/{name}"), text.into())));

    files.iter().try_for_each(|(path, bytes)| write(&folder.join(path), bytes))?;
    let paths = files.into_iter().map(|(path, _)| path).chain([FLAGS.to_owned()]);
    digests::record(folder, &Vec::from_iter(paths))
}

fn write(path: &Path, bytes: &[u8]) -> Result {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    Ok(fs::write(path, bytes)?)
}
