//! What `python/pyproject.toml` says.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use serde::Deserialize;

use crate::{Result, shell};

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) struct Project {
    pub(crate) dependencies: Vec<String>,
    #[serde(default)]
    optional_dependencies: BTreeMap<String, Vec<String>>,
}

#[derive(Deserialize)]
struct File {
    project: Project,
}

impl Project {
    pub(crate) fn folder() -> PathBuf {
        shell::root().join("python")
    }

    pub(crate) fn read() -> Result<Self> {
        let path = Self::folder().join("pyproject.toml");
        let read = || -> Result<File> { Ok(toml::from_str(&fs::read_to_string(&path)?)?) };
        Ok(read().map_err(|error| format!("cannot read {}: {error}", path.display()))?.project)
    }

    pub(crate) fn test_dependencies(&self) -> Result<&[String]> {
        Ok(self.optional_dependencies.get("test").ok_or("pyproject.toml has no extra `test`")?)
    }

    /// The least version of torch that the package accepts.
    pub(crate) fn oldest_torch(&self) -> Result<String> {
        let least = |requirement: &String| {
            let bounds = requirement.strip_prefix("torch")?.split(';').next()?;
            let version = bounds.split(',').find_map(|bound| bound.trim().strip_prefix(">="))?;
            bounds.trim().starts_with(['<', '>', '!']).then(|| version.trim().to_owned())
        };
        Ok(self.dependencies.iter().find_map(least).ok_or("pyproject.toml has no `torch>=…`")?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_torch_is_the_lower_bound_of_torch_itself() {
        let oldest = |list: &str| {
            let project: Project = toml::from_str(&format!("dependencies = {list}")).unwrap();
            project.oldest_torch().ok()
        };
        assert_eq!(oldest("['torchvision<1,>=0.2', 'torch <3, >= 2.6']").unwrap(), "2.6");
        assert_eq!(oldest("['torch']"), None);
    }
}
