//! Imports between folders go one way, as `docs/architecture.md` says.

mod source;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use source::{Crate, Import};

/// The core's folders, lowest first. Each may import those before it.
const CORE: [&str; 5] = ["kernel", "link", "services", "worker", "trace"];

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn cargo(arguments: &[&str]) -> String {
    let output = Command::new(env!("CARGO")).args(arguments).current_dir(root()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The root files of the workspace's libraries and programs.
fn crate_roots() -> Vec<PathBuf> {
    let metadata = cargo(&["metadata", "--no-deps", "--format-version=1"]);
    let metadata: serde_json::Value = serde_json::from_str(&metadata).unwrap();
    let packages = metadata["packages"].as_array().unwrap().iter();
    let targets = packages.flat_map(|package| package["targets"].as_array().unwrap());
    let products =
        targets.filter(|target| target["kind"][0] == "lib" || target["kind"][0] == "bin");
    products.map(|target| target["src_path"].as_str().unwrap().into()).collect()
}

/// The one exception: services hand a `Worker` to handlers and extensions.
fn is_a_handle_for_handlers(import: &Import) -> bool {
    import.from.first().is_some_and(|folder| folder == "services")
        && import.to == ["worker"]
        && ["Worker", "WeakWorker"].contains(&import.item.as_str())
}

/// Each folder from which imports lead, through its siblings or its parent's own file, back to it.
fn circles(source: &Crate) -> Vec<String> {
    let mut graph = BTreeMap::<&[String], BTreeMap<&[String], &Import>>::new();
    for import in source.imports.iter().filter(|import| !is_a_handle_for_handlers(import)) {
        let shared = import.from.iter().zip(&import.to).take_while(|(a, b)| a == b).count();
        let [from, to] = [&import.from, &import.to].map(|path| &path[..path.len().min(shared + 1)]);
        graph.entry(from).or_default().entry(to).or_insert(import);
    }
    let circle_through = |folder: &Vec<String>| {
        // Below this depth a folder's name stands for its own file, among its children.
        let is_sibling = |path: &[String]| path.len() <= folder.len();
        let (mut seen, mut routes) = (BTreeSet::new(), vec![(&folder[..], String::new())]);
        while let Some((here, route)) = routes.pop() {
            for (&next, import) in graph.get(here).into_iter().flatten() {
                let route = format!("{route}\n    {import}");
                if next == &folder[..] && is_sibling(here) {
                    return Some(format!("{}:{route}", folder.join("/")));
                }
                if is_sibling(next)
                    && next.starts_with(&folder[..folder.len() - 1])
                    && seen.insert(next)
                {
                    routes.push((next, route));
                }
            }
        }
        None
    };
    source.folders().filter_map(circle_through).collect()
}

#[test]
fn no_folders_import_each_other_in_a_circle() {
    let describe = |file: &PathBuf| {
        let circles = circles(&Crate::read(file)).into_iter();
        Vec::from_iter(circles.map(|circle| format!("{}: {circle}", file.display())))
    };
    let found = Vec::from_iter(crate_roots().iter().flat_map(describe));
    assert!(found.is_empty(), "{}", found.join("\n"));
}

#[test]
fn each_folder_of_the_core_imports_only_those_below_it() {
    let level = |path: &[String]| {
        let folder = path.first()?;
        Some(
            CORE.iter()
                .position(|known| known == folder)
                .expect("the folder has a place in `CORE`"),
        )
    };
    let core = Crate::read(&root().join("rpc-core/src/lib.rs"));
    let upwards = core.imports.iter().filter(|import| level(&import.to) > level(&import.from));
    let (allowed, wrong): (Vec<_>, Vec<_>) =
        upwards.partition(|import| is_a_handle_for_handlers(import));
    assert!(
        !allowed.is_empty(),
        "the exception is no longer needed, or imports are not being found"
    );
    assert_eq!(Vec::from_iter(wrong.iter().map(ToString::to_string)), [""; 0]);
}

#[test]
fn a_circle_is_found_through_re_exports_and_paths_in_code() {
    let folder = tempfile::tempdir().unwrap();
    let files = [
        ("lib.rs", "mod a; mod b; mod c; pub use a::One;"),
        ("a/mod.rs", "mod one; pub use one::One;"),
        ("a/one.rs", "pub struct One; fn f() { assert!(super::super::b::is_so()) }"),
        ("b.rs", "use crate::{One as Uno, c}; #[cfg(test)] use crate::c::Three;"),
        ("c/mod.rs", "mod three; #[cfg(test)] mod tests { use crate::b; }"),
        ("c/three.rs", ""),
    ];
    for (name, text) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let found = circles(&Crate::read(&folder.path().join("lib.rs")));
    assert_eq!(found, ["a:\n    a/one uses `is_so` of b\n    b uses `One` of a/one"]);
}

#[test]
fn no_package_depends_on_what_it_must_not_know() {
    let rules = [
        (
            "gradwire-autograd-core",
            "normal,build",
            &["candle", "ndarray", "safetensors", "tokio"][..],
        ),
        ("gradwire-core", "normal,build", &["candle", "gradwire-", "smol ", "tokio"]),
        (
            "gradwire-collectives",
            "normal,build",
            &[
                "candle",
                "ndarray",
                "gradwire-autograd",
                "gradwire-candle",
                "gradwire-nng",
                "gradwire-shm",
                "gradwire-tcp",
                "gradwire-zmq",
                "async-std",
                "smol ",
                "tokio",
            ],
        ),
        // Cargo builds a package's dev-dependencies for its examples.
        ("gradwire", "all", &["gradwire-conformance"]),
    ];
    for (package, edges, unwanted) in rules {
        let tree = cargo(&["tree", "--all-features", "--prefix=none", "-p", package, "-e", edges]);
        let is_unwanted = |line: &&str| unwanted.iter().any(|name| line.starts_with(name));
        assert_eq!(tree.lines().skip(1).find(is_unwanted), None, "in {package}");
    }
}
