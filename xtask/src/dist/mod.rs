//! `cargo xtask dist`: what would be published works for someone who has nothing else.

mod python;
mod rust;
mod workspace;

use tempfile::TempDir;

use crate::Result;
use crate::language::Language;
use crate::python::Interpreter;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Packages only this half.
    only: Option<Language>,
    #[command(flatten)]
    interpreter: Interpreter,
}

pub(crate) fn run(options: &Options) -> Result {
    let scratch = TempDir::new()?;
    let url = workspace::commit(&scratch.path().join("repository"))?;
    if Language::Rust.is_in(options.only) {
        rust::run(scratch.path(), &url)?;
    }
    if Language::Python.is_in(options.only) {
        python::run(&options.interpreter, scratch.path(), &url)?;
    }
    Ok(())
}
