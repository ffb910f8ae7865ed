//! Writes a program that uses every public item of a release, from rustdoc's JSON.

mod index;
mod items;
mod syntax;
mod traits;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use rustdoc_types::{Crate, FORMAT_VERSION, ItemEnum};

use self::index::{Export, Index};
use self::syntax::Syntax;
use super::workspace::Workspace;
use crate::{Result, shell};

const HEADER: &str = "// Written by `cargo xtask freeze`. Do not edit.\n";

/// The program's source files by name: `main.rs`, and a module for each crate in `checkout`.
pub(super) fn generate(checkout: &Path, release: &Workspace) -> Result<BTreeMap<String, String>> {
    let crates = document(checkout, release)?;
    let index = Index::new(&crates)?;
    let (mut files, mut main) = (BTreeMap::new(), format!("{HEADER}\n"));
    for (name, krate) in &crates {
        files.insert(format!("of_{name}.rs"), module(&index, name, krate)?);
        main += &format!("mod of_{name};\n");
    }
    files.insert("main.rs".to_owned(), main + "\nfn main() {}\n");
    Ok(files)
}

fn document(checkout: &Path, release: &Workspace) -> Result<BTreeMap<String, Crate>> {
    let mut cargo = shell::cargo();
    cargo.current_dir(checkout).args([
        "doc",
        "--locked",
        "--workspace",
        "--lib",
        "--all-features",
        "--no-deps",
    ]);
    // The JSON is unstable. Only these crates are named, so their dependencies build as usual.
    let names = Vec::from_iter(release.packages.iter().map(|it| it.name.replace('-', "_")));
    cargo.env("RUSTC_BOOTSTRAP", names.join(","));
    shell::run(cargo.env("RUSTDOCFLAGS", "-Zunstable-options --output-format=json"))?;

    let read = |name: String| {
        let json = fs::read(release.target_directory.join(format!("doc/{name}.json")))?;
        match serde_json::from_slice::<Crate>(&json) {
            Ok(krate) if krate.format_version == FORMAT_VERSION => Ok((name, krate)),
            _ => Err("give xtask the version of `rustdoc-types` that suits this rustdoc".into()),
        }
    };
    release.published().map(|package| read(package.name.replace('-', "_"))).collect()
}

fn module(index: &Index, name: &str, krate: &Crate) -> Result<String> {
    let scoped = |code: &String| format!("const _: () = {{ {code} }};\n");
    let mut text = format!("{HEADER}\n");
    for Export { path, target } in &index.exports[name] {
        text += &format!("use {path} as _;\n");
        if let Some(target) = target {
            let uses = items::uses(Syntax::new(index, target.krate), path, target.item);
            text.extend(uses.map_err(|error| format!("{path}: {error}"))?.iter().map(scoped));
        }
    }

    // Sets, because rustdoc's order is that of a hash map.
    let (mut members, mut implemented, mut left_out) =
        (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
    for item in krate.index.values().filter(|item| item.crate_id == 0) {
        let ItemEnum::Impl(block) = &item.inner else { continue };
        let syntax = Syntax::new(index, krate);
        match traits::uses_of_impl(syntax, block) {
            Ok(uses) if block.trait_.is_none() => members.insert(uses),
            Ok(uses) => implemented.insert(uses),
            // A public type's methods are never left out.
            Err(error) if block.trait_.is_none() && syntax.ty(&block.for_).is_ok() => {
                return Err(error);
            }
            Err(error) => left_out.insert(error.to_string()),
        };
    }
    left_out.iter().for_each(|why| eprintln!("{name}: left out `impl` blocks, since {why}"));
    for section in [members, implemented] {
        text += "\n";
        text.extend(section.iter().flatten().map(scoped));
    }
    Ok(text.trim_end().to_owned() + "\n")
}
