//! Counts what has passed and failed, over many commands.

use std::fmt;
use std::io::{BufRead, BufReader};
use std::process::{self, Command, Stdio};

use crate::{Result, shell};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Tally {
    pub(crate) passed: usize,
    pub(crate) failed: usize,
    pub(crate) skipped: usize,
}

impl Tally {
    /// Counts a check that is not a test binary as one test.
    pub(crate) fn check(&mut self, outcome: Result) {
        match outcome {
            Ok(()) => self.passed += 1,
            Err(error) => {
                eprintln!("error: {error}");
                self.failed += 1;
            }
        }
    }

    /// Runs `cargo test`, shows all its output but the tests that passed, and counts them.
    ///
    /// `each` gets the name and the outcome of every test.
    pub(crate) fn test(
        &mut self,
        command: &mut Command,
        mut each: impl FnMut(&str, Self),
    ) -> Result {
        let shown = shell::announce(command);
        let mut child = command.stdout(Stdio::piped()).spawn()?;
        let failed_before = self.failed;
        for line in BufReader::new(child.stdout.take().ok_or("no output")?).split(b'\n') {
            let line = String::from_utf8_lossy(&line?).into_owned();
            match outcome_of_test(&line) {
                Some((name, outcome)) if outcome.failed == 0 => each(name, outcome),
                Some((name, outcome)) => {
                    println!("{line}");
                    each(name, outcome);
                }
                None if line.is_empty() => {}
                None => println!("{line}"),
            }
            self.add(summary(&line).unwrap_or_default());
        }
        // It did not compile, or a binary died before its summary.
        if !child.wait()?.success() && self.failed == failed_before {
            self.check(Err(format!("`{shown}` failed").into()));
        }
        Ok(())
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.passed += other.passed;
        self.failed += other.failed;
        self.skipped += other.skipped;
    }

    /// Exits with the count as the last line: in failure if anything failed, or nothing was run.
    pub(crate) fn close(self) -> ! {
        if self.skipped > 0 {
            println!("{} skipped", self.skipped);
        }
        if self.passed + self.failed == 0 {
            eprintln!("error: nothing was run");
        }
        println!("{self}");
        process::exit((self.failed > 0 || self.passed == 0).into())
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} passed, {} failed", self.passed, self.failed)
    }
}

/// Reads `test [ROWS] name ... ok`.
fn outcome_of_test(line: &str) -> Option<(&str, Tally)> {
    let (name, outcome) = line.strip_prefix("test ")?.split_once(" ... ")?;
    let name = name.split_once("] ").map_or(name, |(_rows, name)| name).trim();
    let is = |word| usize::from(outcome.starts_with(word));
    let outcome = Tally { passed: is("ok"), failed: is("FAILED"), skipped: is("ignored") };
    (outcome != Tally::default()).then_some((name, outcome))
}

/// Reads `test result: ok. 3 passed; 0 failed; 1 ignored; ...`.
fn summary(line: &str) -> Option<Tally> {
    let words = Vec::from_iter(line.strip_prefix("test result: ")?.split(' '));
    let count = |what| words.windows(2).find(|pair| pair[1] == what)?[0].parse().ok();
    Some(Tally {
        passed: count("passed;")?,
        failed: count("failed;")?,
        skipped: count("ignored;")?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn test_lines_and_summaries_are_read() {
        let failed = Tally { failed: 1, ..Tally::default() };
        let line = "test [CALL-1 CALL-2] tcp::smol::calls::x    ... FAILED";
        assert_eq!(outcome_of_test(line), Some(("tcp::smol::calls::x", failed)));
        let line = "test result: FAILED. 3 passed; 2 failed; 1 ignored; 0 measured";
        assert_eq!(outcome_of_test(line), None);
        assert_eq!(summary(line), Some(Tally { passed: 3, failed: 2, skipped: 1 }));
    }

    #[test]
    fn a_command_that_fails_without_a_summary_is_a_failure() {
        let mut tally = Tally::default();
        tally.test(&mut Command::new("false"), |_, _| ()).unwrap();
        assert_eq!(tally, Tally { failed: 1, ..Tally::default() });
    }
}
