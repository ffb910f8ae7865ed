//! Weights as they lie in safetensors files: finding them, and reading one at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
use gradwire_core::Result;
use safetensors::tensor::TensorInfo;
use serde::{Deserialize, Serialize};

use crate::error::{error, invalid};
use crate::files::{damaged, io_error, read_text};
use crate::{float, header};

/// The names that transformers gives to a model's one file, and to the index of its shards.
pub(super) const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// Where a model's weights are stored, and how the names and shapes there differ from its own.
///
/// It holds only a path and rules, so it can go in a call, and each owner reads its own weights. The
/// same rules serve to [build](super::Weights::pretrained), to [load](Self::load) and to
/// [export](Self::export). Floats are converted to the type of their weight.
///
/// ```
/// use gradwire::nn::{Linear, Model, Safetensors, Weights};
///
/// # let folder = tempfile::tempdir()?;
/// let files = Safetensors::new(folder.path()).rename("mlp.up", "c_fc").transpose("up.weight");
/// files.export_local([&Model::build("mlp.up", 7, |weights| Linear::new(weights, 2, 3))?])?;
/// assert_eq!(files.names()?, ["c_fc.bias", "c_fc.weight"]);
///
/// let weights = Weights::seeded(0).pretrained(&files)?;
/// let model = Model::new(&weights, Linear::without_bias(&weights.pp("mlp.up"), 2, 3)?)?;
/// assert_eq!(model.load_report().unwrap().unused, ["c_fc.bias"]);
/// # Ok::<(), gradwire::Failure>(())
/// ```
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Safetensors {
    /// It is no `PathBuf`, because serde refuses those that are not UTF-8.
    path: OsString,
    renames: Vec<(String, String)>,
    transposed: Vec<String>,
    allows_missing: bool,
}

/// How the weights of a model and the tensors in its files have met. Each list is sorted.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LoadReport {
    /// The weights that were read.
    pub loaded: Vec<String>,
    /// The weights that the files lack.
    pub missing: Vec<String>,
    /// The tensors in the files that no weight has taken, by their names there.
    pub unused: Vec<String>,
}

impl LoadReport {
    /// The report of a whole, from those of its parts.
    pub(super) fn of_all(parts: &[Self]) -> Self {
        let union = |list: fn(&Self) -> &Vec<String>| {
            Vec::from_iter(BTreeSet::from_iter(parts.iter().flat_map(list).cloned()))
        };
        let mut unused = union(|part| &part.unused);
        unused.retain(|name| parts.iter().all(|part| part.unused.binary_search(name).is_ok()));
        Self { loaded: union(|part| &part.loaded), missing: union(|part| &part.missing), unused }
    }
}

impl Safetensors {
    /// `path` is a file, an index of shards that ends in `.json`, or a folder with `model.safetensors`
    /// or `model.safetensors.index.json`. Nothing is opened yet.
    pub fn new(path: impl AsRef<Path>) -> Self {
        // Workers differ in their working directories. A path that has no absolute form fails when opened.
        let path = std::path::absolute(&path).unwrap_or_else(|_| path.as_ref().into()).into();
        Self { path, renames: Vec::new(), transposed: Vec::new(), allows_missing: false }
    }

    /// Where a weight's name has the dotted parts `own`, the stored name has `stored`.
    ///
    /// Rules apply in order, each at its first match. An empty `stored` leaves the parts out, and an
    /// empty `own` puts a prefix on every name.
    #[must_use]
    pub fn rename(mut self, own: &str, stored: &str) -> Self {
        self.renames.push((own.into(), stored.into()));
        self
    }

    /// Each matrix whose own name has the dotted parts `own` is stored transposed, as GPT-2's are.
    #[must_use]
    pub fn transpose(mut self, own: &str) -> Self {
        self.transposed.push(own.into());
        self
    }

    /// Leaves a weight that the files lack with the values that it has, as a new head needs. Otherwise
    /// that is an error.
    #[must_use]
    pub fn allow_missing(self) -> Self {
        Self { allows_missing: true, ..self }
    }

    /// The names of the tensors in the files, sorted.
    pub fn names(&self) -> Result<Vec<String>> {
        Ok(self.open()?.tensors.into_keys().collect())
    }

    pub(super) fn path(&self) -> &Path {
        self.path.as_ref()
    }

    pub(super) fn stored_name(&self, own: &str) -> String {
        let mut name = parts(own);
        for (own, stored) in &self.renames {
            if let Some(range) = find(&name, own) {
                name.splice(range, parts(stored));
            }
        }
        name.join(".")
    }

    pub(super) fn is_transposed(&self, own: &str, shape: &[usize]) -> bool {
        shape.len() == 2 && self.transposed.iter().any(|rule| find(&parts(own), rule).is_some())
    }

    /// Reads the headers.
    pub(super) fn open(&self) -> Result<Reader> {
        let mut tensors = BTreeMap::new();
        for path in self.shards()? {
            let file = File::open(&path).map_err(|cause| io_error(&path, cause))?;
            let (header, start) = header::decode(&file).map_err(|cause| damaged(&path, cause))?;
            let shard = Arc::new(Shard { path, file, start });
            for (name, info) in header.tensors() {
                if tensors.insert(name.clone(), (shard.clone(), info.clone())).is_some() {
                    return Err(damaged(&shard.path, format!("another shard has `{name}` too")));
                }
            }
        }
        Ok(Reader { rules: self.clone(), tensors })
    }

    fn shards(&self) -> Result<BTreeSet<PathBuf>> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, PathBuf>,
        }
        let mut path = self.path().to_owned();
        if path.is_dir() {
            let found =
                [SINGLE, INDEX].map(|name| path.join(name)).into_iter().find(|it| it.exists());
            path = found.ok_or_else(|| damaged(&path, format!("it has no {SINGLE} or {INDEX}")))?;
        }
        if path.extension().is_none_or(|extension| extension != "json") {
            return Ok([path].into());
        }
        let text = read_text(&path).map_err(|cause| io_error(&path, cause))?;
        let Index { weight_map } = serde_json::from_str(&text).map_err(|it| damaged(&path, it))?;
        Ok(weight_map.into_values().map(|shard| path.with_file_name(shard)).collect())
    }
}

fn parts(name: &str) -> Vec<&str> {
    name.split_terminator('.').collect()
}

fn find(name: &[&str], pattern: &str) -> Option<std::ops::Range<usize>> {
    let pattern = parts(pattern);
    let start = (0..=name.len()).find(|&start| name[start..].starts_with(&pattern))?;
    Some(start..start + pattern.len())
}

#[derive(Debug)]
struct Shard {
    path: PathBuf,
    file: File,
    /// Where the tensors' bytes begin.
    start: u64,
}

/// Open files. Its methods take the names of weights.
#[derive(Debug)]
pub(super) struct Reader {
    rules: Safetensors,
    tensors: BTreeMap<String, (Arc<Shard>, TensorInfo)>,
}

impl Reader {
    /// The shape that the stored tensor gives a weight, if there is one.
    pub(super) fn shape(&self, name: &str) -> Option<Vec<usize>> {
        let mut shape = self.tensors.get(&self.rules.stored_name(name))?.1.shape.clone();
        if self.rules.is_transposed(name, &shape) {
            shape.reverse();
        }
        Some(shape)
    }

    /// The stored tensor and its type, if there is one. It fails unless that fits a weight of `shape`.
    fn find(&self, name: &str, shape: &[usize]) -> Result<Option<(&Shard, &TensorInfo, DType)>> {
        let stored = self.rules.stored_name(name);
        let Some((shard, info)) = self.tensors.get(&stored) else { return Ok(None) };
        let dtype = DType::try_from(info.dtype).ok().filter(|&dtype| float::wide(dtype).is_some());
        match dtype.filter(|_| self.shape(name).as_deref() == Some(shape)) {
            Some(dtype) => Ok(Some((shard, info, dtype))),
            None => {
                let how = if self.rules.is_transposed(name, shape) {
                    "transposed"
                } else {
                    "not transposed"
                };
                Err(invalid(format!(
                    "{}: `{stored}` is {:?} {:?} and {how}, but the weight `{name}` is floats of {shape:?}",
                    shard.path.display(),
                    info.dtype,
                    info.shape
                )))
            }
        }
    }

    pub(super) fn check(&self, name: &str, shape: &[usize]) -> Result<()> {
        self.find(name, shape).map(drop)
    }

    pub(super) fn read(&self, name: &str, shape: &[usize]) -> Result<Option<Tensor>> {
        let Some((shard, info, dtype)) = self.find(name, shape)? else { return Ok(None) };
        let (start, end) = info.data_offsets;
        let mut bytes = vec![0; end - start];
        let read = shard.file.read_exact_at(&mut bytes, shard.start + start as u64);
        read.map_err(|cause| io_error(&shard.path, cause))?;
        let mut tensor = Tensor::from_raw_buffer(&bytes, dtype, &info.shape, &Device::Cpu);
        if self.rules.is_transposed(name, shape) {
            tensor = tensor.and_then(|matrix| matrix.t()?.contiguous());
        }
        tensor.map(Some).map_err(error)
    }

    /// How the weights of these `names` meet the files. It fails if one is missing and may not be.
    pub(super) fn report(&self, names: BTreeSet<String>) -> Result<LoadReport> {
        let taken = BTreeSet::from_iter(names.iter().map(|name| self.rules.stored_name(name)));
        let (loaded, missing): (Vec<_>, Vec<_>) =
            names.into_iter().partition(|name| self.shape(name).is_some());
        let unused = Vec::from_iter(self.tensors.keys().filter(|it| !taken.contains(*it)).cloned());
        if missing.is_empty() || self.rules.allows_missing {
            return Ok(LoadReport { loaded, missing, unused });
        }
        let sought = Vec::from_iter(missing.iter().map(|name| self.rules.stored_name(name)));
        let (path, sought, unused) = (self.rules.path().display(), some(&sought), some(&unused));
        Err(invalid(format!("{path}: missing are {sought}; unused are {unused}")))
    }
}

/// The first few `names`, for a message.
fn some(names: &[String]) -> String {
    match names.split_at_checked(8) {
        Some((first, rest @ [_, ..])) => format!("{first:?} and {} more", rest.len()),
        _ => format!("{names:?}"),
    }
}
