//! `cargo xtask test`: everything that must pass.

use crate::conformance::{self, Options};
use crate::tally::Tally;
use crate::{Result, compat, shell};

pub(crate) fn run() -> Result {
    let (every_pair, mut tally) = (Options::default(), Tally::default());
    every_pair.provide_tools()?;

    let mut cargo = shell::cargo();
    cargo.args(["test", "--workspace", "--all-features", "--no-fail-fast", "--"]);
    tally.test(cargo.args(conformance::skip_matrix()), |_, _| ())?;

    compat::check(&mut tally)?;

    let features = features()?;
    let alone = features.iter().map(|feature| format!("--features={feature}"));
    for choice in alone.chain(["--features=".to_owned(), "--all-features".to_owned()]) {
        let check = ["check", "--quiet", "-p", "gradwire", "--no-default-features", &choice];
        tally.check(shell::run(shell::cargo().args(check)));
    }
    tally.check(smol_needs_no_tokio(&features));

    every_pair.matrix(&mut tally)?;
    tally.close()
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

fn output(arguments: &[&str]) -> Result<String> {
    shell::output(shell::cargo().args(arguments))
}
