//! `cargo xtask finetune`: the example on a real model, judged by transformers.

use std::time::Duration;

use crate::python::{Environment, Interpreter};
use crate::{Result, shell};

const TIME_LIMIT: Duration = Duration::from_secs(3600);

#[derive(clap::Args)]
pub(crate) struct Options {
    /// A model of the GPT-2 family, by its name on the hub or its folder.
    #[arg(long, default_value = "distilbert/distilgpt2")]
    model: String,
    #[command(flatten)]
    interpreter: Interpreter,
}

pub(crate) fn run(options: &Options) -> Result {
    let environment = Environment::shared(&options.interpreter)?;
    environment.install(&["transformers"])?;
    shell::run(shell::cargo().args([
        "build",
        "--release",
        "--features=hub",
        "--example=finetune",
    ]))?;
    let mut judge = environment.tool("python");
    judge.arg(shell::root().join("xtask/src/finetune/judge.py"));
    judge.arg(shell::target_dir().join("release/examples/finetune")).arg(&options.model);
    shell::run_within(judge.arg(shell::root().join("LICENSE-APACHE")), TIME_LIMIT)
}
