//! What a checkpoint holds: where each weight is, the checksums, and the program's own state.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use gradwire_core::{Error, ErrorKind, Result, wire};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::folder::Folder;
use super::lock::FileLock;
use crate::files::{self, damaged, io_error};

/// The version that is written. Every earlier one must stay readable.
const FORMAT: u32 = 2;

/// By the name of the weight.
pub(super) type Records = BTreeMap<String, Record>;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Record {
    /// The number in the name of its file.
    pub(super) share: usize,
    pub(super) rule: String,
    /// The checksum of each of its tensors, by name.
    pub(super) crc32: BTreeMap<String, u32>,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    format: u32,
    state_crc32: u32,
    /// The older checkpoints that its save left, best first. Format 1 does not say.
    kept: Option<Vec<u64>>,
    weights: Records,
}

impl Contents {
    fn read(folder: &Folder) -> Result<Self> {
        let path = folder.manifest();
        let text = files::read_text(&path).map_err(|cause| io_error(&path, cause))?;
        let Version { format } =
            serde_json::from_str(&text).map_err(|cause| damaged(&path, cause))?;
        if !(1..=FORMAT).contains(&format) {
            let advice = if format > FORMAT { "; it needs a newer gradwire" } else { "" };
            let cause = format!(
                "its format is {format}, and this gradwire reads formats 1 to {FORMAT}{advice}"
            );
            return Err(damaged(&path, cause));
        }
        serde_json::from_str(&text).map_err(|cause| damaged(&path, cause))
    }
}

/// The part of a manifest that every format has.
#[derive(Deserialize)]
struct Version {
    format: u32,
}

/// The older checkpoints that the save of `folder` left, best first, if its manifest says.
pub(super) fn kept_with(folder: &Folder) -> Option<Vec<u64>> {
    Contents::read(folder).ok()?.kept
}

pub(super) fn encode_state(state: &impl Serialize) -> Result<Vec<u8>> {
    wire::to_bytes(state).map_err(|cause| cause.context("the state cannot be saved"))
}

pub(super) fn encode(shares: Vec<Records>, state: &[u8], kept: &[u64]) -> Result<Vec<u8>> {
    check_unique(shares.iter().flat_map(BTreeMap::keys))?;
    let contents = Contents {
        format: FORMAT,
        state_crc32: crc32fast::hash(state),
        kept: Some(kept.to_vec()),
        weights: shares.into_iter().flatten().collect(),
    };
    serde_json::to_vec_pretty(&contents)
        .map_err(|cause| Error::new(ErrorKind::Encode, cause.to_string()))
}

pub(super) fn check_unique<'a>(
    names: impl IntoIterator<Item = &'a String>,
) -> Result<BTreeSet<&'a String>> {
    let mut seen = BTreeSet::new();
    match names.into_iter().find(|&name| !seen.insert(name)) {
        Some(name) => {
            let message = format!("a checkpoint needs unique names, and `{name}` comes twice");
            Err(Error::new(ErrorKind::Invalid, message))
        }
        None => Ok(seen),
    }
}

/// A checkpoint's description, and its state with the checksum verified.
pub(super) struct Manifest {
    pub(super) folder: Folder,
    format: u32,
    weights: Records,
    state: Vec<u8>,
    /// Keeps saves from removing the folder, where the file system has locks.
    _in_use: Option<FileLock>,
}

impl Manifest {
    pub(super) fn open(folder: Folder) -> Result<Self> {
        let _in_use = FileLock::shared(&folder.manifest()).ok();
        let Contents { format, state_crc32, weights, .. } = Contents::read(&folder)?;
        let path = folder.state();
        let state = fs::read(&path).map_err(|cause| io_error(&path, cause))?;
        if crc32fast::hash(&state) != state_crc32 {
            return Err(damaged(&path, "it does not have the checksum that the manifest gives"));
        }
        Ok(Self { folder, format, weights, state, _in_use })
    }

    /// Whether it is known not to load, without reading its shares. A later format is not damage.
    pub(super) fn is_damaged(folder: Folder) -> bool {
        let text = files::read_text(&folder.manifest()).unwrap_or_default();
        let is_later = serde_json::from_str(&text).is_ok_and(|Version { format }| format > FORMAT);
        folder.damage_note().exists() || !is_later && Self::open(folder).is_err()
    }

    pub(super) fn state<S: DeserializeOwned>(&self) -> Result<S> {
        let state = match self.format {
            1 => ciborium::from_reader(&self.state[..]).map_err(|cause| cause.to_string()),
            _ => wire::from_bytes(&self.state).map_err(|cause| cause.message().to_owned()),
        };
        state.map_err(|cause| {
            let (path, wanted) = (self.folder.state(), std::any::type_name::<S>());
            let message = format!("{}: it does not hold a `{wanted}`: {cause}", path.display());
            Error::new(ErrorKind::Invalid, message)
        })
    }

    /// The records for each list of `names`, which together must be exactly those that were saved.
    pub(super) fn records_for(&self, names: &[Vec<String>]) -> Result<Vec<Records>> {
        let mismatch = |cause: String| {
            Error::new(ErrorKind::Invalid, format!("{}: {cause}", self.folder.manifest().display()))
        };
        let record = |name: &String| match self.weights.get(name) {
            Some(record) => Ok((name.clone(), record.clone())),
            None => Err(mismatch(format!("it has no tensor `{name}`"))),
        };
        let wanted = check_unique(names.iter().flatten())?;
        let records = names.iter().map(|names| names.iter().map(record).collect());
        let records = records.collect::<Result<_>>()?;
        match self.weights.keys().find(|name| !wanted.contains(name)) {
            Some(name) => {
                Err(mismatch(format!("no optimizer has a weight for its tensor `{name}`")))
            }
            None => Ok(records),
        }
    }
}
