//! The list of a release's frozen files, in the format of `sha256sum`.

use std::fs;
use std::path::Path;

use sha2::{Digest, Sha256};

use crate::Result;

pub(super) const LIST: &str = "SHA256SUMS";

pub(super) fn record(folder: &Path, files: &[String]) -> Result {
    let lines = files.iter().map(|file| Ok(format!("{}  {file}\n", digest(&folder.join(file))?)));
    Ok(fs::write(folder.join(LIST), lines.collect::<Result<String>>()?)?)
}

pub(super) fn verify(folder: &Path) -> Result {
    let list = super::read(&folder.join(LIST))?;
    let files = list.lines().map(|line| line.split_once("  ")).collect::<Option<Vec<_>>>();
    let mut files =
        files.filter(|files| !files.is_empty()).ok_or("the list of digests is damaged")?;
    files.retain(|(recorded, file)| !digest(&folder.join(file)).is_ok_and(|now| now == *recorded));
    if files.is_empty() {
        return Ok(());
    }
    let files = Vec::from_iter(files.iter().map(|(_, file)| *file)).join(", ");
    Err(format!("frozen files in {} were changed or removed; restore {files}", folder.display())
        .into())
}

fn digest(file: &Path) -> Result<String> {
    let bytes = fs::read(file).map_err(|error| format!("{}: {error}", file.display()))?;
    Ok(format!("{:x}", Sha256::digest(bytes)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_or_missing_file_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let (folder, files) = (folder.path(), ["a.rs", "b.rs", "c.rs"].map(String::from));
        files.iter().for_each(|file| fs::write(folder.join(file), "fn main() {}").unwrap());
        record(folder, &files).unwrap();
        verify(folder).unwrap();

        fs::write(folder.join("a.rs"), "fn main() {}\n").unwrap();
        fs::remove_file(folder.join("c.rs")).unwrap();
        assert!(verify(folder).unwrap_err().to_string().ends_with("restore a.rs, c.rs"));

        fs::write(folder.join(LIST), "").unwrap();
        assert!(verify(folder).is_err());
    }
}
