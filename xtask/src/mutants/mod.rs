//! `cargo xtask mutants`: plants bugs one by one in a copy of the source, and fails if a test misses one.

mod list;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use self::list::{MUTANTS, Mutant, Tests};
use crate::tally::Tally;
use crate::{Result, shell};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Only the mutants whose description contains this.
    #[arg(default_value = "")]
    filter: String,
}

pub(crate) fn run(options: &Options) -> Result {
    let chosen = MUTANTS.iter().filter(|mutant| mutant.bug.contains(&options.filter));
    let (chosen, copy) = (Vec::from_iter(chosen), Copy::new()?);
    // Otherwise a test that always fails would seem to catch its bug.
    for tests in BTreeSet::from_iter(chosen.iter().map(|mutant| mutant.caught_by)) {
        let outcome = copy.test(tests)?;
        if outcome.failed > 0 || outcome.passed == 0 {
            return Err(format!("with no bug planted, {tests:?} gives: {outcome}").into());
        }
    }
    let mut verdicts = Vec::new();
    for mutant in chosen {
        verdicts.push((mutant.bug, copy.catches(mutant)?));
    }
    let mut tally = Tally::default();
    for (bug, is_caught) in verdicts {
        println!("{:8} {bug}", if is_caught { "caught" } else { "SURVIVED" });
        tally.check(if is_caught { Ok(()) } else { Err(format!("no test fails if {bug}").into()) });
    }
    tally.close()
}

/// A copy of the working tree. It builds in a folder of its own, since cargo would take its
/// artifacts for the original's.
struct Copy {
    root: PathBuf,
}

impl Copy {
    fn new() -> Result<Self> {
        let root = shell::target_dir().join("mutants/source");
        if root.exists() {
            fs::remove_dir_all(&root)?;
        }
        let mut git = Command::new("git");
        git.current_dir(shell::root()).args(["ls-files", "-z", "-co", "--exclude-standard"]);
        for name in shell::output(&mut git)?.split('\0') {
            let (from, to) = (shell::root().join(name), root.join(name));
            if from.is_file() {
                fs::create_dir_all(to.parent().unwrap_or(&root))?;
                fs::write(to, fs::read(from)?)?;
            }
        }
        Ok(Self { root })
    }

    fn catches(&self, mutant: &Mutant) -> Result<bool> {
        eprintln!("\nplanting: {}", mutant.bug);
        let path = self.root.join(mutant.file);
        let original = fs::read_to_string(&path)?;
        fs::write(&path, mutant.planted_in(&self.root)?)?;
        let outcome = self.test(mutant.caught_by);
        fs::write(&path, original)?;
        Ok(outcome?.failed > 0)
    }

    /// Code that does not compile is an error, not a test that has failed.
    fn test(&self, tests: Tests) -> Result<Tally> {
        let cargo = || {
            let mut cargo = shell::cargo();
            cargo
                .current_dir(&self.root)
                .env("CARGO_TARGET_DIR", self.root.with_file_name("target"));
            cargo.args(["test", "--quiet"]).args(tests.target());
            cargo
        };
        shell::run(cargo().arg("--no-run"))?;
        let mut tally = Tally::default();
        tally.test(cargo().args(["--", tests.filter()]), |_, _| ())?;
        Ok(tally)
    }
}

impl Mutant {
    /// The text of its file under `root`, with the bug in it.
    fn planted_in(&self, root: &Path) -> Result<String> {
        let text = fs::read_to_string(root.join(self.file))?;
        match text.matches(self.right).count() {
            1 => Ok(text.replace(self.right, self.wrong)),
            count => {
                Err(format!("{} has {:?} {count} times, not once", self.file, self.right).into())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_mutant_still_has_its_place() {
        for mutant in MUTANTS {
            mutant.planted_in(shell::root()).unwrap();
        }
    }
}
