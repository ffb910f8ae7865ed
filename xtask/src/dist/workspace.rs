//! The checkout as a source of packages.

use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::{Result, shell};

/// What cargo says of each member.
pub(super) fn packages() -> Result<Vec<Value>> {
    let metadata =
        shell::output(shell::cargo().args(["metadata", "--no-deps", "--format-version=1"]))?;
    let mut metadata: Value = serde_json::from_str(&metadata)?;
    Ok(serde_json::from_value(metadata["packages"].take())?)
}

/// Commits its files, uncommitted changes and all, to a new repository at `to`.
pub(super) fn commit(to: &Path) -> Result<String> {
    shell::run(Command::new("git").args(["init", "--quiet"]).arg(to))?;
    let git = |arguments: &[&str]| {
        let mut git = Command::new("git");
        git.current_dir(shell::root())
            .env("GIT_DIR", to.join(".git"))
            .env("GIT_WORK_TREE", shell::root());
        shell::run(
            git.args(["-c", "user.name=dist", "-c", "user.email=dist@localhost"]).args(arguments),
        )
    };
    git(&["add", "--all"])?;
    git(&["commit", "--quiet", "--no-gpg-sign", "--no-verify", "--message=dist"])?;
    Ok(format!("file://{}", to.display()))
}
