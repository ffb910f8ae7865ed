//! One share of an optimizer as a safetensors file.
//!
//! A weight is stored under its name, each part of its state under `name#part`, and under `name#` two
//! counts: its own updates, and its optimizer's steps. A weight of half precision is stored as its master.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use bytemuck::{cast_slice, pod_collect_to_vec};
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, DType, Storage, Tensor, WithDType};
use gradwire_core::{Error, ErrorKind, Result};
use safetensors::SafeTensors;
use safetensors::tensor::{Dtype, TensorView};

use super::folder::Folder;
use super::manifest::{Record, Records, check_unique};
use crate::error::error;
use crate::files::{damaged, io_error};
use crate::float::{self, with_float};
use crate::header;
use crate::nn::{Access, Weight};
use crate::optim::Slot;
use crate::optim::share::{Progress, Share};

pub(super) fn names(share: &Share) -> Vec<String> {
    share.weights.iter().map(Weight::stored_name).collect()
}

fn part_name(weight: &Weight, part: &str) -> String {
    format!("{}#{part}", weight.stored_name())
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
    let mut progress = share.progress.lock();
    for (weight, slot) in share.weights.iter().zip(&mut progress.slots) {
        slot.refresh_master(weight.tensor()).map_err(error)?;
    }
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
        let values = match float::is_half(weight.tensor().dtype()) {
            true => cast_slice(&progress.slots[place].master),
            false => bytes_of(float::on_cpu(&storages[place]).map_err(error)?),
        };
        add(weight.stored_name(), dtype, shape, values)?;
        add(part_name(weight, ""), Dtype::I64, &[2], cast_slice(&counts[place]))?;
        for (part, state) in share.state_names.iter().zip(&progress.slots[place].state) {
            add(part_name(weight, part), dtype, shape, bytes_of(state))?;
        }
        let record = Record { share: index, rule: share.rule_name.to_owned(), crc32 };
        records.insert(weight.stored_name(), record);
    }
    // The widest types come first, so that every tensor is aligned.
    tensors.sort_by(|left, right| right.1.dtype().cmp(&left.1.dtype()).then(left.0.cmp(&right.0)));
    let described = tensors.iter().map(|(name, view)| (&**name, view.dtype(), view.shape()));
    let header = header::encode(described, None).map_err(|cause| {
        Error::new(ErrorKind::Encode, format!("{}: {cause}", folder.share(index).display()))
    })?;
    let data = tensors.iter().map(|(_, view)| view.data());
    folder.write_share(index, [&header[..]].into_iter().chain(data))?;
    Ok(records)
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
        let record = records.get(&weight.stored_name()).ok_or_else(missing)?;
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
            let values = source.like(weight, &weight.stored_name())?;
            let state = state.map(|name| source.like(weight, &name)).collect::<Result<_>>()?;
            let master = match &values {
                CpuStorage::F32(all) if float::is_half(weight.tensor().dtype()) => all.clone(),
                _ => Vec::new(),
            };
            found.insert(place, (values, Slot { updates: counts[0], state, master }));
            steps = counts[1].max(steps);
        }
    }
    let (values, slots) = found.into_values().unzip();
    Ok(Loaded { values, progress: Progress { steps, slots } })
}

impl Loaded {
    pub(super) fn apply(self, share: &Share, access: Access<'_>) -> Result<()> {
        // They are gradients of the weights that are being replaced.
        share.discard_accumulated();
        let mut progress = share.progress.lock();
        for (weight, values) in share.weights.iter().zip(self.values) {
            let (values, shape) = (Storage::Cpu(values), weight.tensor().shape());
            access
                .assign(weight, &Tensor::from_storage(values, shape, BackpropOp::none(), false))?;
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
