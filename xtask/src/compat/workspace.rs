//! What cargo says of a workspace's packages, and the record of their features.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::{Result, shell};

#[derive(Deserialize)]
pub(super) struct Workspace {
    pub(super) packages: Vec<Package>,
    pub(super) target_directory: PathBuf,
}

#[derive(Deserialize)]
pub(super) struct Package {
    pub(super) name: String,
    /// The registries that it may go to, if not all.
    publish: Option<Vec<String>>,
    features: BTreeMap<String, Vec<String>>,
}

impl Workspace {
    pub(super) fn at(root: &Path) -> Result<Self> {
        let mut cargo = shell::cargo();
        cargo.current_dir(root).args(["metadata", "--no-deps", "--format-version=1"]);
        Ok(serde_json::from_str(&shell::output(&mut cargo)?)?)
    }

    pub(super) fn published(&self) -> impl Iterator<Item = &Package> {
        self.packages.iter().filter(|package| package.publish.is_none())
    }

    /// A line for each published feature, and for each other that it turns on, directly or not.
    pub(super) fn features(&self) -> BTreeSet<String> {
        let mut lines = BTreeSet::new();
        for Package { name, features, .. } in self.published() {
            for (feature, implied) in features {
                lines.insert(format!("{name}/{feature}"));
                let mut pending = Vec::from_iter(implied);
                while let Some(other) = pending.pop() {
                    // Dependencies and their features are the package's own business.
                    let Some(more) = features.get(other) else { continue };
                    if lines.insert(format!("{name}/{feature} turns on {other}")) {
                        pending.extend(more);
                    }
                }
            }
        }
        lines
    }

    /// Fails if a line of `released`, which `features` once gave, no longer holds.
    pub(super) fn keeps_features(&self, released: &str) -> Result {
        let live = self.features();
        let lost = Vec::from_iter(released.lines().filter(|line| !live.contains(*line)));
        if lost.is_empty() {
            Ok(())
        } else {
            Err(format!("lost from the features: {lost:?}").into())
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn with(features: Value) -> Workspace {
        let packages = json!([{"name": "one", "features": features}]);
        serde_json::from_value(json!({"packages": packages, "target_directory": ""})).unwrap()
    }

    #[test]
    fn features_may_be_added_and_regrouped_but_not_lost() {
        let released = with(json!({"default": ["a"], "a": ["dep:x"], "b": []})).features();
        let released = Vec::from_iter(released).join("\n");
        let keeps = |features| with(features).keeps_features(&released).is_ok();
        assert!(keeps(json!({"default": ["c"], "c": ["a"], "a": ["dep:y"], "b": []})));
        assert!(!keeps(json!({"default": ["a"], "a": ["dep:x"]})));
        assert!(!keeps(json!({"default": [], "a": ["dep:x"], "b": []})));
    }
}
