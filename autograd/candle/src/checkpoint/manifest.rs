//! What a checkpoint holds: where each weight is, the checksums, and the program's own state.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use gradwire_core::{Error, ErrorKind, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::folder::{Directory, Folder, damaged, io_error};

/// The version that is written. Every earlier one must stay readable.
const FORMAT: u32 = 1;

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
    weights: Records,
}

pub(super) fn encode_state(state: &impl Serialize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    ciborium::into_writer(state, &mut bytes).map_err(|cause| {
        Error::new(ErrorKind::Encode, format!("the state cannot be saved: {cause}"))
    })?;
    Ok(bytes)
}

pub(super) fn encode(shares: Vec<Records>, state: &[u8]) -> Result<Vec<u8>> {
    check_unique(shares.iter().flat_map(BTreeMap::keys))?;
    let weights = shares.into_iter().flatten().collect();
    let contents = Contents { format: FORMAT, state_crc32: crc32fast::hash(state), weights };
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
    weights: Records,
    state: Vec<u8>,
}

impl Manifest {
    pub(super) fn current(directory: &Directory) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }
        let Some(folder) = directory.current()? else { return Ok(None) };
        let path = folder.manifest();
        let text = fs::read(&path).map_err(|cause| io_error(&path, cause))?;
        let Version { format } =
            serde_json::from_slice(&text).map_err(|cause| damaged(&path, cause))?;
        if format != FORMAT {
            let cause = format!("its format is {format}, and this gradwire reads format {FORMAT}");
            return Err(damaged(&path, cause));
        }
        let Contents { state_crc32, weights, .. } =
            serde_json::from_slice(&text).map_err(|cause| damaged(&path, cause))?;
        let path = folder.state();
        let state = fs::read(&path).map_err(|cause| io_error(&path, cause))?;
        if crc32fast::hash(&state) != state_crc32 {
            return Err(damaged(&path, "it does not have the checksum that the manifest gives"));
        }
        Ok(Some(Self { folder, weights, state }))
    }

    pub(super) fn state<S: DeserializeOwned>(&self) -> Result<S> {
        ciborium::from_reader(&self.state[..]).map_err(|cause| {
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
