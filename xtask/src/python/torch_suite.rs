//! `cargo xtask torch-suite`: torch's own tests of its RPC, on the drop-in.

use clap::Args;

use super::environment::{Environment, Interpreter, Profile};
use super::project::Project;
use crate::{Result, shell};

#[derive(Args)]
pub(crate) struct Options {
    /// Runs only the tests whose `Class.method` has a match for this regular expression.
    filter: Option<String>,
    /// Also shows why the listed tests fail.
    #[arg(long)]
    verbose: bool,
    /// How the extension is built.
    #[arg(long, value_enum, default_value_t)]
    profile: Profile,
    #[command(flatten)]
    interpreter: Interpreter,
}

pub(crate) fn run(options: &Options) -> Result {
    let environment = Environment::shared(&options.interpreter)?;
    // torch's tests import it.
    environment.install(&["expecttest"])?;
    environment.install_package(options.profile)?;

    let mut suite = environment.workers("python");
    suite.current_dir(Project::folder().join("torch_suite"));
    suite.args(["torch_suite.py", "--setup=gradwire.drop_in", "--failures=failures.toml"]);
    shell::run(suite.args(options.verbose.then_some("--verbose")).arg("--").args(&options.filter))
}
