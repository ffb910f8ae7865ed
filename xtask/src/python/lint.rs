//! `cargo xtask lint-python`: ruff on the repository's Python, and mypy on the package.

use super::environment::{Environment, Interpreter};
use super::project::Project;
use crate::tally::Tally;
use crate::{Result, shell};

const TOOLS: [&str; 2] = ["ruff==0.17.8", "mypy==2.5.0"];

/// The released programs are frozen, and the two scripts are the references that we are compared with.
const EXEMPT: [&str; 4] =
    ["compat", "target", "xtask/bench/torch_peer.py", "conformance/src/cases/models/pytorch.py"];

pub(crate) fn run(interpreter: &Interpreter) -> Result {
    let environment = Environment::shared(interpreter)?;
    environment.install_dependencies()?;
    environment.install(&TOOLS)?;

    let exempt = serde_json::to_string(&EXEMPT.map(|path| shell::root().join(path)))?;
    let mut tally = Tally::default();
    for task in [&["check"][..], &["format", "--check"]] {
        let mut ruff = environment.tool("ruff");
        // Paths in the settings are relative to where it runs.
        ruff.current_dir(Project::folder()).args(task).arg("--config=pyproject.toml");
        ruff.arg(format!("--config=extend-exclude={exempt}")).arg("--no-cache");
        tally.check(shell::run(ruff.arg(shell::root())));
    }
    let mut mypy = environment.tool("python");
    mypy.current_dir(Project::folder()).env("MYPY_CACHE_DIR", shell::target_dir().join("mypy"));
    tally.check(shell::run(mypy.args(["-m", "mypy", "--strict", "gradwire"])));
    tally.close()
}
