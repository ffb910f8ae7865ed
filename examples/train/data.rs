//! The images: reading them from IDX files, and dealing them out in batches.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use flate2::read::MultiGzDecoder;
use gradwire::candle_core::{Device, Tensor};

use crate::Result;
use crate::digits::{self, Split};

pub(crate) const CLASSES: usize = 10;
const BATCH: usize = 128;

pub(crate) struct Dataset {
    train: Split,
    test: Split,
}

impl Dataset {
    /// The IDX files in `directory`, or else the bundled digits.
    pub(crate) fn load(directory: Option<&Path>) -> Result<Self> {
        let Some(directory) = directory else {
            let (train, test) = digits::load();
            return Ok(Self { train, test });
        };
        let train = read_split(directory, "train", None)?;
        let test = read_split(directory, "t10k", Some(train.width))?;
        Ok(Self { train, test })
    }

    pub(crate) fn width(&self) -> usize {
        self.train.width
    }

    /// Images and labels, in an order that depends only on the seed and the epoch.
    pub(crate) fn batches(
        &self,
        seed: u64,
        epoch: u32,
    ) -> impl ExactSizeIterator<Item = Result<(Tensor, Tensor)>> {
        let Split { pixels, labels, width } = &self.train;
        let mut order: Vec<usize> = (0..labels.len()).collect();
        fastrand::Rng::with_seed(seed.rotate_left(32) ^ u64::from(epoch)).shuffle(&mut order);
        (0..order.len()).step_by(BATCH).map(move |first| {
            let rows = &order[first..order.len().min(first + BATCH)];
            let images: Vec<_> = rows.iter().map(|row| &pixels[row * width..][..*width]).collect();
            let images = Tensor::from_vec(images.concat(), (rows.len(), *width), &Device::Cpu)?;
            Ok((images, Tensor::from_iter(rows.iter().map(|row| labels[*row]), &Device::Cpu)?))
        })
    }

    pub(crate) fn test_set(&self) -> Result<(Tensor, &[u32])> {
        let Split { pixels, labels, width } = &self.test;
        Ok((Tensor::from_slice(pixels, (labels.len(), *width), &Device::Cpu)?, labels))
    }
}

fn read_split(directory: &Path, split: &str, expected_width: Option<usize>) -> Result<Split> {
    let images = Idx::read(directory, &format!("{split}-images"), 3)?;
    let labels = Idx::read(directory, &format!("{split}-labels"), 1)?;
    let (count, width) = (images.shape[0], images.shape[1] * images.shape[2]);
    let (images_path, labels_path) = (images.path.display(), labels.path.display());
    if labels.shape[0] != count {
        return Err(format!(
            "{labels_path} has {} labels, but {images_path} has {count} images",
            labels.shape[0]
        )
        .into());
    }
    if let Some(expected) = expected_width.filter(|expected| *expected != width) {
        return Err(format!(
            "{images_path} has images of {width} pixels, but those for training have {expected}"
        )
        .into());
    }
    if let Some(label) = labels.values.iter().find(|label| usize::from(**label) >= CLASSES) {
        return Err(format!(
            "{labels_path} has the label {label}, but the model has {CLASSES} classes"
        )
        .into());
    }
    let pixels = images.values.iter().map(|pixel| f32::from(*pixel) / 255.0).collect();
    Ok(Split { pixels, labels: labels.values.into_iter().map(u32::from).collect(), width })
}

/// An IDX file of unsigned bytes, with at least one of them.
struct Idx {
    path: PathBuf,
    shape: Vec<usize>,
    values: Vec<u8>,
}

impl Idx {
    fn read(directory: &Path, stem: &str, dimensions: u8) -> Result<Self> {
        // Some mirrors and unpackers write a dot before `idx`.
        let spellings = [("-", ""), ("-", ".gz"), (".", ""), (".", ".gz")];
        let paths = spellings
            .map(|(joint, end)| directory.join(format!("{stem}{joint}idx{dimensions}-ubyte{end}")));
        let path = paths.iter().find(|path| path.is_file());
        let path = path
            .ok_or_else(|| format!("{} is missing, with or without `.gz`", paths[0].display()))?;
        let (shape, values) =
            parse(path, dimensions).map_err(|cause| format!("{}: {cause}", path.display()))?;
        Ok(Self { path: path.clone(), shape, values })
    }
}

fn parse(path: &Path, dimensions: u8) -> std::result::Result<(Vec<usize>, Vec<u8>), String> {
    let mut bytes = fs::read(path).map_err(|error| error.to_string())?;
    // By content, not by name: browsers unpack a download and leave its `.gz`.
    if bytes.starts_with(&[0x1f, 0x8b]) {
        let packed = std::mem::take(&mut bytes);
        let unpacked = MultiGzDecoder::new(&packed[..]).read_to_end(&mut bytes);
        unpacked.map_err(|error| format!("its gzip data is truncated or damaged: {error}"))?;
    }
    let header_length = 4 + 4 * usize::from(dimensions);
    let (header, values) =
        bytes.split_at_checked(header_length).ok_or("it is truncated within its header")?;
    if header[..4] != [0, 0, 8, dimensions] {
        return Err(format!("it is not an IDX file of bytes in {dimensions} dimensions"));
    }
    let shape: Vec<_> =
        header[4..].as_chunks().0.iter().map(|size| u32::from_be_bytes(*size) as usize).collect();
    match shape.iter().fold(1, |product: usize, size| product.saturating_mul(*size)) {
        0 => Err(format!("it is empty: its shape is {shape:?}")),
        expected if expected == values.len() => Ok((shape, bytes.split_off(header_length))),
        expected => {
            let fault = if values.len() < expected { "truncated" } else { "too long" };
            Err(format!(
                "it is {fault}: its shape {shape:?} needs {expected} bytes, and it has {}",
                values.len()
            ))
        }
    }
}
