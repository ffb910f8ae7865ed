//! Finds every public path of a set of crates in rustdoc's JSON, across their re-exports.

use std::collections::{BTreeMap, HashMap};

use rustdoc_types::{Crate, Id, Item, ItemEnum, ItemKind};

use crate::Result;

/// Where an item is defined. Unlike an `Id`, it is the same in every crate's JSON.
type Definition = (Vec<String>, ItemKind);

/// An item, with the crate whose ids it uses.
#[derive(Clone, Copy)]
pub(super) struct Located<'a> {
    pub(super) krate: &'a Crate,
    pub(super) item: &'a Item,
}

/// A public path, and what it leads to unless that is another project's.
pub(super) struct Export<'a> {
    pub(super) path: String,
    pub(super) target: Option<Located<'a>>,
}

pub(super) struct Index<'a> {
    definitions: HashMap<Definition, Located<'a>>,
    /// Each crate's public paths, by its name.
    pub(super) exports: BTreeMap<&'a str, Vec<Export<'a>>>,
    /// Of each item's public paths, the one that signatures use.
    names: HashMap<Definition, String>,
}

impl<'a> Index<'a> {
    pub(super) fn new(crates: &'a BTreeMap<String, Crate>) -> Result<Self> {
        let mut definitions = HashMap::new();
        for krate in crates.values() {
            for item in krate.index.values().filter(|item| item.crate_id == 0) {
                let located = Located { krate, item };
                definitions.extend(definition(krate, item.id).map(|at| (at, located)));
            }
        }
        let exports = crates.keys().map(|name| (name.as_str(), Vec::new())).collect();
        let mut index = Self { definitions, exports, names: HashMap::new() };
        for (name, krate) in crates {
            let mut exports = Vec::new();
            index.walk(name, Located { krate, item: &krate.index[&krate.root] }, &mut exports)?;
            exports.sort_by(|one, other| one.path.cmp(&other.path));
            for Export { path, target } in &exports {
                let at = target.and_then(|target| definition(target.krate, target.item.id));
                if let Some(at) = at.filter(|at| at.0[0] == *name) {
                    index.names.entry(at).or_insert_with(|| path.clone());
                }
            }
            index.exports.insert(name, exports);
        }
        Ok(index)
    }

    /// The path by which a user names `id`. It fails for an item that has none.
    pub(super) fn name(&self, krate: &Crate, id: Id) -> Result<String> {
        let at = definition(krate, id).ok_or("a private item")?;
        if !self.exports.contains_key(at.0[0].as_str()) {
            return Ok(foreign_path(&at.0));
        }
        let name = self.names.get(&at).cloned();
        name.ok_or_else(|| format!("`{}` has no public path", at.0.join("::")).into())
    }

    fn walk(&self, prefix: &str, module: Located<'a>, exports: &mut Vec<Export<'a>>) -> Result {
        for (name, target) in self.members(module)? {
            let path = format!("{prefix}::{name}");
            if let Some(inner) = target.filter(|to| matches!(to.item.inner, ItemEnum::Module(_))) {
                self.walk(&path, inner, exports)?;
            }
            exports.push(Export { path, target });
        }
        Ok(())
    }

    fn members(&self, module: Located<'a>) -> Result<Vec<(&'a str, Option<Located<'a>>)>> {
        let Located { krate, item } = module;
        let ItemEnum::Module(module) = &item.inner else {
            return Err(format!("cannot list the members of {:?}", item.name).into());
        };
        let (mut members, mut globbed) = (Vec::new(), Vec::new());
        for item in module.items.iter().map(|id| &krate.index[id]) {
            let ItemEnum::Use(import) = &item.inner else {
                members.extend(item.name.as_deref().map(|it| (it, Some(Located { krate, item }))));
                continue;
            };
            let at = import.id.and_then(|id| definition(krate, id));
            let target = at.as_ref().and_then(|at| self.definitions.get(at)).copied();
            let is_foreign = at.is_some_and(|at| !self.exports.contains_key(at.0[0].as_str()));
            match target {
                Some(target) if import.is_glob => globbed.extend(self.members(target)?),
                None if import.is_glob || !is_foreign => {
                    return Err(format!("cannot follow `pub use {}`", import.source).into());
                }
                _ => members.push((import.name.as_str(), target)),
            }
        }
        globbed.retain(|(name, _)| members.iter().all(|(own, _)| own != name));
        Ok([members, globbed].concat())
    }
}

fn definition(krate: &Crate, id: Id) -> Option<Definition> {
    krate.paths.get(&id).map(|summary| (summary.path.clone(), summary.kind))
}

/// rustdoc says only where another project defines an item, which is often a private module. This
/// follows each project's habit of re-exporting; where it is wrong, the program does not compile.
fn foreign_path(defined: &[String]) -> String {
    let defined = Vec::from_iter(defined.iter().map(String::as_str));
    let (name, modules) = defined.split_last().expect("a path is not empty");
    let public = match *modules {
        ["std" | "core" | "alloc", "os", inner, ..] => vec!["std", "os", inner],
        ["std" | "core" | "alloc", module, ..] => vec!["std", module],
        ["serde" | "serde_core", module, ..] => vec!["serde", module],
        ["tokio" | "tracing_subscriber" | "tracing_core", module, ..] => vec![modules[0], module],
        ["candle_core", "backprop"] => modules.to_vec(),
        ["async_executor", ..] => vec!["smol"],
        _ => modules.iter().copied().take(1).collect(),
    };
    [&public[..], &[name]].concat().join("::")
}
