//! Shows that programs written against a release still work. `compat/README.md` describes the files.

mod api;
mod digests;
pub(crate) mod freeze;
mod programs;
pub(crate) mod semver;
mod workspace;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use self::programs::{Programs, command_lines};
use self::workspace::Workspace;
use crate::tally::Tally;
use crate::{Result, conformance, shell};

const FEATURES: &str = "features.txt";
const FLAGS: &str = "flags.txt";
const RUNS: &str = "runs.txt";

/// `cargo xtask frozen`.
pub(crate) fn run() -> Result {
    conformance::Options::default().provide_tools()?;
    let mut tally = Tally::default();
    check(&mut tally)?;
    tally.close()
}

/// Checks every frozen release against the live crates.
pub(crate) fn check(tally: &mut Tally) -> Result {
    let live = Workspace::at(shell::root())?;
    for release in releases()? {
        tally.check(digests::verify(&release));
        tally.check(live.keeps_features(&read(&release.join(FEATURES))?));

        let flags = read(&release.join(FLAGS))?;
        let flags = command_lines(&flags);
        match build_live(&flags) {
            Ok(programs) => flags.iter().for_each(|words| tally.check(programs.accepts(words))),
            Err(error) => tally.check(Err(error)),
        }

        let runs = read(&release.join(RUNS))?;
        match build_frozen(&release, &live) {
            Ok(programs) => command_lines(&runs).iter().for_each(|words| {
                eprintln!("$ {}", words.join(" "));
                tally.check(programs.run(words));
            }),
            Err(error) => tally.check(Err(error)),
        }
    }
    Ok(())
}

/// `compat`, which holds the first release, and the folders of later ones inside it.
fn releases() -> Result<BTreeSet<PathBuf>> {
    let first = shell::root().join("compat");
    let mut releases = BTreeSet::new();
    for entry in fs::read_dir(&first)? {
        releases.extend(Some(entry?.path()).filter(|folder| folder.join(FLAGS).exists()));
    }
    releases.insert(first);
    Ok(releases)
}

/// Builds the command and the examples that `lines` name, as the workspace's tests have built them.
fn build_live(lines: &[Vec<&str>]) -> Result<Programs> {
    let targets = lines.iter().map(|words| match words[0] {
        "gradwire" => "--bin=gradwire".to_owned(),
        example => format!("--example={example}"),
    });
    let mut cargo = shell::cargo();
    Programs::build(
        cargo.args(["build", "--workspace", "--all-features"]).args(BTreeSet::from_iter(targets)),
    )
}

/// Builds every frozen program, on the dependencies that the live workspace has built already.
fn build_frozen(release: &Path, live: &Workspace) -> Result<Programs> {
    fs::copy(shell::root().join("Cargo.lock"), release.join("Cargo.lock"))?;
    let mut cargo = shell::cargo();
    cargo
        .args(["test", "--no-run", "--workspace", "--manifest-path"])
        .arg(release.join("Cargo.toml"));
    cargo.arg("--target-dir").arg(&live.target_directory);
    // There the live crates are dependencies like any other, and optimising them would take minutes.
    let unoptimised =
        live.published().map(|it| format!("--config=profile.dev.package.{}.opt-level=0", it.name));
    Programs::build(cargo.args(unoptimised))
}

fn read(file: &Path) -> Result<String> {
    Ok(fs::read_to_string(file).map_err(|error| format!("{}: {error}", file.display()))?)
}
