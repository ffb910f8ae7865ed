//! The Python half of `cargo xtask test`.

use std::fs;

use tempfile::TempDir;

use super::environment::{Environment, Interpreter, Profile};
use super::project::Project;
use crate::tally::Tally;
use crate::{Result, shell};

/// The Rust worker that the tests put in a group with Python ones.
const PEER: &str = "python_peer";

/// Installs the package as a user would, and tests that copy. `peer_flags` are cargo's, for the Rust worker.
pub(crate) fn run(
    interpreter: &Interpreter,
    profile: Profile,
    peer_flags: &[&str],
    arguments: &[String],
) -> Result<Tally> {
    let environment = Environment::shared(interpreter)?;
    environment.install(Project::read()?.test_dependencies()?)?;
    environment.install_package(profile)?;
    shell::run(shell::cargo().args(["build", "--example", PEER]).args(peer_flags))?;

    let scratch = TempDir::new()?;
    let report = scratch.path().join("report.xml");
    let mut pytest = environment.workers("python");
    // With -P the sources, which lack the extension, cannot hide the installed package.
    pytest.current_dir(Project::folder()).args(["-P", "-m", "pytest", "-p", "no:cacheprovider"]);
    pytest.args(["-o", "testpaths=tests torch_suite", "--junitxml"]).arg(&report).args(arguments);
    pytest.env("GRADWIRE_TEST_PEER", shell::target_dir().join("debug/examples").join(PEER));
    let outcome = shell::run(&mut pytest);

    let counted = fs::read_to_string(report).ok().and_then(|report| count(&report));
    match counted {
        Some(tally) if tally.failed > 0 => Ok(tally),
        Some(tally) if tally.passed > 0 => outcome.map(|()| tally),
        _ => outcome.and(Err("pytest passed no test".into())),
    }
}

/// Reads `<testsuite errors="0" failures="1" skipped="0" tests="3" ...>`.
fn count(report: &str) -> Option<Tally> {
    let (attributes, _) = report.split_once("<testsuite ")?.1.split_once('>')?;
    let number = |name: &str| -> Option<usize> {
        attributes.split_once(&format!("{name}=\""))?.1.split_once('"')?.0.parse().ok()
    };
    let (failed, skipped) = (number("errors")? + number("failures")?, number("skipped")?);
    Some(Tally { passed: number("tests")?.saturating_sub(failed + skipped), failed, skipped })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_count_as_failures() {
        let report = r#"<?xml version="1.0"?><testsuites name="pytest tests">
            <testsuite name="pytest" errors="1" failures="2" skipped="4" tests="15" time="0.1">"#;
        assert_eq!(count(report), Some(Tally { passed: 8, failed: 3, skipped: 4 }));
        assert_eq!(count("<testsuites>"), None);
    }
}
