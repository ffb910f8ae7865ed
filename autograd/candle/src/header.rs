//! The start of a safetensors file. The crate's own readers and writers need all tensors in memory.

use std::error::Error;
use std::fs::File;
use std::io::Read;

use safetensors::tensor::{Dtype, Metadata, TensorInfo};

const _: () = assert!(cfg!(target_endian = "little"), "safetensors files are little-endian");

/// Readers of safetensors refuse a longer header.
const MAX_HEADER_BYTES: usize = 100_000_000;

/// All that comes before the bytes of `tensors`, which follow in this order.
///
/// To have every tensor aligned, give the widest types first.
pub(crate) fn encode<'a>(
    tensors: impl IntoIterator<Item = (&'a str, Dtype, &'a [usize])>,
    metadata: Option<(&str, &str)>,
) -> Result<Vec<u8>, Box<dyn Error>> {
    let mut end = 0;
    let describe = |(name, dtype, shape): (&str, Dtype, &[usize])| {
        let data_offsets = (end, end + shape.iter().product::<usize>() * dtype.bitsize() / 8);
        end = data_offsets.1;
        (name.to_owned(), TensorInfo { dtype, shape: shape.to_vec(), data_offsets })
    };
    let metadata = metadata.map(|(key, value)| [(key.to_owned(), value.to_owned())].into());
    let tensors = tensors.into_iter().map(describe).collect();
    let mut header = serde_json::to_vec(&Metadata::new(metadata, tensors)?)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    if header.len() > MAX_HEADER_BYTES {
        return Err("it has too many tensors for one file".into());
    }
    Ok([&(header.len() as u64).to_le_bytes()[..], &header].concat())
}

/// The header of `file`, and where the tensors' bytes begin. They are all there.
pub(crate) fn decode(mut file: &File) -> Result<(Metadata, u64), Box<dyn Error>> {
    let (size, mut length) = (file.metadata()?.len(), [0; 8]);
    file.read_exact(&mut length).map_err(|_| format!("it has only {size} bytes"))?;
    if &length == b"version " {
        return Err("it is a Git LFS pointer: fetch the file itself with `git lfs pull`".into());
    }
    let length = u64::from_le_bytes(length);
    if length > MAX_HEADER_BYTES as u64 {
        return Err("it is not a safetensors file".into());
    }
    let mut header = Vec::new();
    file.take(length).read_to_end(&mut header)?;
    let header: Metadata = serde_json::from_slice(&header)
        .map_err(|cause| format!("its header is truncated or damaged: {cause}"))?;
    let needed = (8 + length).saturating_add(header.data_len() as u64);
    if size < needed {
        return Err(format!("it is truncated: it has {size} bytes of {needed}").into());
    }
    Ok((header, 8 + length))
}
