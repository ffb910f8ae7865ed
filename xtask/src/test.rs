//! `cargo xtask test`: everything that must pass.

use crate::language::Language;
use crate::python::{Interpreter, Profile, pytest};
use crate::tally::Tally;
use crate::{Result, compat, conformance, shell};

const EVERYTHING: [&str; 2] = ["--workspace", "--all-features"];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Runs only this half.
    only: Option<Language>,
    /// How the Python package's extension is built.
    #[arg(long, value_enum, default_value_t)]
    profile: Profile,
    #[command(flatten)]
    interpreter: Interpreter,
    /// Arguments for pytest, which runs in python/.
    #[arg(last = true)]
    pytest: Vec<String>,
}

pub(crate) fn run(options: &Options) -> Result {
    if options.only != Some(Language::Python) && !options.pytest.is_empty() {
        return Err("what follows `--` is for pytest, and needs `cargo xtask test python`".into());
    }
    let mut tally = Tally::default();
    if Language::Rust.is_in(options.only) {
        tally.add(rust()?);
    }
    if Language::Python.is_in(options.only) {
        // After the Rust half, the peer has been built already with these.
        let flags: &[_] = if options.only.is_none() { &EVERYTHING } else { &[] };
        match pytest::run(&options.interpreter, options.profile, flags, &options.pytest) {
            Ok(python) => tally.add(python),
            Err(error) => tally.check(Err(error)),
        }
    }
    tally.close()
}

fn rust() -> Result<Tally> {
    let (every_pair, mut tally) = (conformance::Options::default(), Tally::default());
    every_pair.provide_tools()?;

    let mut cargo = shell::cargo();
    cargo.arg("test").args(EVERYTHING).args(["--no-fail-fast", "--"]);
    tally.test(cargo.args(conformance::skip_matrix()), |_, _| ())?;

    compat::check(&mut tally)?;

    let features = features()?;
    let alone = features.iter().map(|feature| format!("--features={feature}"));
    for choice in alone.chain(["--features=".to_owned(), "--all-features".to_owned()]) {
        let check = ["check", "--quiet", "-p", "gradwire", "--no-default-features", &choice];
        tally.check(shell::run(shell::cargo().args(check)));
    }
    tally.check(smol_needs_no_tokio(&features));
    tally.check(the_first_example_needs_no_hub());

    every_pair.matrix(&mut tally)?;
    Ok(tally)
}

/// The facade's features, as its manifest has them.
fn features() -> Result<Vec<String>> {
    let metadata = output(&["metadata", "--no-deps", "--format-version=1"])?;
    let metadata: serde_json::Value = serde_json::from_str(&metadata)?;
    let mut packages = metadata["packages"].as_array().into_iter().flatten();
    let facade = packages.find(|package| package["name"] == "gradwire");
    let features = facade.and_then(|facade| facade["features"].as_object());
    let names = features.ok_or("cargo does not list the features of `gradwire`")?.keys();
    Ok(names.filter(|name| *name != "default").cloned().collect())
}

fn smol_needs_no_tokio(features: &[String]) -> Result {
    let others = features.iter().filter(|name| !["tokio", "async-std"].contains(&name.as_str()));
    let features = format!("--features={}", Vec::from_iter(others.cloned()).join(","));
    let tree = ["tree", "-p", "gradwire", "--no-default-features", "-e=no-dev", "--prefix=none"];
    let tree = output(&[&tree[..], &[&features]].concat())?;
    let has = |name| tree.lines().any(|line| line.split(' ').next() == Some(name));
    if has("tokio") || !has("smol") {
        return Err("a build for smol alone must depend on smol, and not on tokio".into());
    }
    Ok(())
}

/// The README's first command builds the default features and every dev-dependency.
fn the_first_example_needs_no_hub() -> Result {
    let tree = output(&["tree", "-p", "gradwire", "--prefix=none"])?;
    let has = |name| tree.lines().any(|line| line.split(' ').next() == Some(name));
    if has("hf-hub") || has("ureq") || !has("mimalloc") {
        return Err("only the feature `hub` may bring the hub's client into a build".into());
    }
    Ok(())
}

fn output(arguments: &[&str]) -> Result<String> {
    shell::output(shell::cargo().args(arguments))
}
