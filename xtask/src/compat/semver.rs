//! `cargo xtask compat`: compares the crates with the release, using cargo-semver-checks.

use crate::{Result, shell};

const RELEASE: &str = "f9b7dcc";

/// The tool sees only what a crate defines itself. So it would take all that `gradwire-autograd`
/// now re-exports for removed, and in `gradwire`, whose re-exports it sees on neither side, it
/// compares the rest. The program in `compat/api` covers both crates whole.
const PACKAGES: [&str; 7] = [
    "gradwire",
    "gradwire-conformance",
    "gradwire-core",
    "gradwire-nng",
    "gradwire-shm",
    "gradwire-tcp",
    "gradwire-zmq",
];

pub(crate) fn run() -> Result {
    if shell::output(shell::cargo().args(["semver-checks", "--version"])).is_err() {
        return Err("run `cargo install --locked cargo-semver-checks`, and then this again".into());
    }
    crate::conformance::Options::default().provide_tools()?;
    let mut cargo = shell::cargo();
    // Left to itself, the tool would allow any break once the version is 0.2.
    cargo.args([
        "semver-checks",
        "--baseline-rev",
        RELEASE,
        "--release-type=minor",
        "--all-features",
    ]);
    shell::run(cargo.args(PACKAGES.map(|name| format!("--package={name}"))))
}
