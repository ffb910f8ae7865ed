//! One share of an optimizer as a safetensors file.
//!
//! A weight is stored under its name, each part of its state under `name#part`, and under `name#` two
//! counts: its own updates, and its optimizer's steps.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use bytemuck::{cast_slice, pod_collect_to_vec};
use candle_core::{CpuStorage, DType, WithDType};
use gradwire_core::{Error, ErrorKind, Result};
use safetensors::SafeTensors;
use safetensors::tensor::{Dtype, Metadata, TensorInfo, TensorView};

use super::files::{damaged, io_error};
use super::folder::Folder;
use super::manifest::{Record, Records, check_unique};
use crate::error::error;
use crate::float::{self, with_float};
use crate::nn::Weight;
use crate::optim::share::{Access, Progress, Share, Slot};

const _: () = assert!(cfg!(target_endian = "little"), "safetensors files are little-endian");

/// Readers of safetensors refuse a longer header.
const MAX_HEADER_BYTES: usize = 100_000_000;

pub(super) fn names(share: &Share) -> Vec<String> {
    share.weights.iter().map(|weight| weight.name().to_owned()).collect()
}

fn part_name(weight: &Weight, part: &str) -> String {
    format!("{}#{part}", weight.name())
}

fn stored_type(weight: &Weight) -> Dtype {
    if weight.tensor().dtype() == DType::F64 { Dtype::F64 } else { Dtype::F32 }
}

fn bytes_of(storage: &CpuStorage) -> &[u8] {
    match storage {
        CpuStorage::F32(elements) => cast_slice(elements),
        CpuStorage::F64(elements) => cast_slice(elements),
        _ => &[],
    }
}

/// Writes the file `index` of `folder`, straight from where the tensors lie.
pub(super) fn write(share: &Share, folder: &Folder, index: usize) -> Result<Records> {
    check_unique(&names(share))?;
    let progress = share.progress.lock();
    let storages: Vec<_> =
        share.weights.iter().map(|w| w.tensor().storage_and_layout().0).collect();
    let counts: Vec<_> = progress.slots.iter().map(|slot| [slot.updates, progress.steps]).collect();
    let (mut tensors, mut records) = (Vec::new(), Records::new());
    for (place, weight) in share.weights.iter().enumerate() {
        let mut crc32 = BTreeMap::new();
        let mut add = |name: String, dtype, shape: &[usize], bytes| {
            crc32.insert(name.clone(), crc32fast::hash(bytes));
            let view = TensorView::new(dtype, shape.to_vec(), bytes).map_err(|cause| {
                Error::new(ErrorKind::Encode, format!("`{name}` cannot be saved: {cause}"))
            });
            view.map(|view| tensors.push((name, view)))
        };
        let (dtype, shape) = (stored_type(weight), weight.tensor().dims());
        let values = bytes_of(float::on_cpu(&storages[place]).map_err(error)?);
        add(weight.name().to_owned(), dtype, shape, values)?;
        add(part_name(weight, ""), Dtype::I64, &[2], cast_slice(&counts[place]))?;
        for (part, state) in share.state_names.iter().zip(&progress.slots[place].state) {
            add(part_name(weight, part), dtype, shape, bytes_of(state))?;
        }
        let record = Record { share: index, rule: share.rule_name.to_owned(), crc32 };
        records.insert(weight.name().to_owned(), record);
    }
    // The widest types come first, so that every tensor is aligned.
    tensors.sort_by(|left, right| right.1.dtype().cmp(&left.1.dtype()).then(left.0.cmp(&right.0)));
    let header = header(&tensors).map_err(|cause| {
        Error::new(ErrorKind::Encode, format!("{}: {cause}", folder.share(index).display()))
    })?;
    let length = (header.len() as u64).to_le_bytes();
    let data = tensors.iter().map(|(_, view)| view.data());
    folder.write_share(index, [&length[..], &header].into_iter().chain(data))?;
    Ok(records)
}

/// safetensors' own writers either copy all tensors, or need to truncate and rename a file.
fn header(tensors: &[(String, TensorView<'_>)]) -> Result<Vec<u8>, Box<dyn std::error::Error>> {
    let mut end = 0;
    let describe = |(name, view): &(String, TensorView<'_>)| {
        let data_offsets = (end, end + view.data().len());
        end = data_offsets.1;
        (
            name.clone(),
            TensorInfo { dtype: view.dtype(), shape: view.shape().to_vec(), data_offsets },
        )
    };
    let mut header =
        serde_json::to_vec(&Metadata::new(None, tensors.iter().map(describe).collect())?)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    if header.len() > MAX_HEADER_BYTES {
        return Err("it has too many tensors for one file".into());
    }
    Ok(header)
}

/// All that a share needs, read and checked but not yet applied.
pub(super) struct Loaded {
    values: Vec<CpuStorage>,
    progress: Progress,
}

pub(super) fn read(share: &Share, folder: &Folder, records: &Records) -> Result<Loaded> {
    let mut by_file = BTreeMap::<usize, Vec<_>>::new();
    for (place, weight) in share.weights.iter().enumerate() {
        let missing =
            || damaged(&folder.manifest(), format!("it has no tensor `{}`", weight.name()));
        let record = records.get(weight.name()).ok_or_else(missing)?;
        by_file.entry(record.share).or_default().push((place, weight, record));
    }
    let (mut found, mut steps) = (BTreeMap::new(), 0);
    for (index, wanted) in by_file {
        let path = folder.share(index);
        let about = |cause: Error| cause.context(format_args!("reading `{}`", wanted[0].1.name()));
        let bytes = fs::read(&path).map_err(|cause| about(io_error(&path, cause)))?;
        let tensors =
            SafeTensors::deserialize(&bytes).map_err(|cause| about(damaged(&path, cause)))?;
        for &(place, weight, record) in &wanted {
            let source = Source { path: &path, tensors: &tensors, record };
            source.check_rule(share, weight)?;
            let counts: Vec<u64> =
                pod_collect_to_vec(source.bytes(&part_name(weight, ""), Dtype::I64, &[2])?);
            let state = share.state_names.iter().map(|part| part_name(weight, part));
            let values = source.like(weight, weight.name())?;
            let state = state.map(|name| source.like(weight, &name)).collect::<Result<_>>()?;
            found.insert(place, (values, Slot { updates: counts[0], state }));
            steps = counts[1].max(steps);
        }
    }
    let (values, slots) = found.into_values().unzip();
    Ok(Loaded { values, progress: Progress { steps, slots } })
}

impl Loaded {
    pub(super) fn apply(self, share: &Share, access: Access<'_>) -> Result<()> {
        let mut progress = share.progress.lock();
        for (weight, values) in share.weights.iter().zip(&self.values) {
            access.change(weight, |tensor| {
                with_float!(tensor.dtype(), F => F::cpu_storage_as_slice(values).and_then(|values| {
                    float::write(tensor, |weights: &mut [F]| weights.copy_from_slice(values))
                }))
                .map_err(error)
            })?;
        }
        *progress = self.progress;
        Ok(())
    }
}

/// Where one weight's tensors come from.
struct Source<'a> {
    path: &'a Path,
    tensors: &'a SafeTensors<'a>,
    record: &'a Record,
}

impl Source<'_> {
    fn mismatch(&self, name: &str, cause: String) -> Error {
        Error::new(ErrorKind::Invalid, format!("{}: tensor `{name}` {cause}", self.path.display()))
    }

    fn check_rule(&self, share: &Share, weight: &Weight) -> Result<()> {
        let (saved, own) = (&self.record.rule, share.rule_name);
        if saved != own {
            return Err(
                self.mismatch(weight.name(), format!("was trained by `{saved}`, not `{own}`"))
            );
        }
        let is_unused = |name: &&String| match name.split_once('#') {
            Some((_, part)) => !part.is_empty() && !share.state_names.contains(&part),
            None => false,
        };
        match self.record.crc32.keys().find(is_unused) {
            Some(name) => {
                Err(self.mismatch(name, "is state that these settings do not keep".into()))
            }
            None => Ok(()),
        }
    }

    /// The tensor `name`, which has the type and shape of `weight`.
    fn like(&self, weight: &Weight, name: &str) -> Result<CpuStorage> {
        let bytes = self.bytes(name, stored_type(weight), weight.tensor().dims())?;
        Ok(with_float!(weight.tensor().dtype(), F => {
            F::to_cpu_storage_owned(pod_collect_to_vec(bytes))
        }))
    }

    fn bytes(&self, name: &str, dtype: Dtype, shape: &[usize]) -> Result<&[u8]> {
        let (Ok(view), Some(&crc32)) = (self.tensors.tensor(name), self.record.crc32.get(name))
        else {
            return Err(self.mismatch(name, "is missing".into()));
        };
        if (view.dtype(), view.shape()) != (dtype, shape) {
            let cause =
                format!("is {:?} {:?}, not {dtype:?} {shape:?}", view.dtype(), view.shape());
            return Err(self.mismatch(name, cause));
        }
        if crc32fast::hash(view.data()) != crc32 {
            return Err(damaged(
                self.path,
                format!("tensor `{name}` is damaged: its checksum differs"),
            ));
        }
        Ok(view.data())
    }
}
