//! The arrays that a step sums, and the buckets in which they are reduced.

use std::hash::Hasher;
use std::ops::Range;

use gradwire_core::{Error, ErrorKind, Result};
use twox_hash::XxHash3_64;

/// A bucket is closed once it has this much, and so large a part has its own. Smaller ones start sooner, and each costs a few messages.
const BUCKET_BYTES: usize = 4 << 20;
/// So that a rare part that is used takes little along that is not.
const RARE_BUCKET_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Precision {
    F32,
    F64,
}

/// An array that is summed over the shards of a step, such as one weight's gradient.
///
/// Neighbours in a list of parts share a bucket, so list them by layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part {
    precision: Precision,
    length: usize,
    is_rare: bool,
}

impl Part {
    /// One of `length` elements of `f32`.
    pub fn f32(length: usize) -> Self {
        Self { precision: Precision::F32, length, is_rare: false }
    }

    /// One of `length` elements of `f64`.
    pub fn f64(length: usize) -> Self {
        Self { precision: Precision::F64, ..Self::f32(length) }
    }

    /// Says that steps may well add nothing to it, as for a frozen weight.
    ///
    /// It then takes no memory and no traffic until one does, and costs that step a round trip.
    #[must_use]
    pub fn maybe_unused(self) -> Self {
        Self { is_rare: true, ..self }
    }

    fn bytes(self) -> usize {
        self.length.saturating_mul(if self.precision == Precision::F32 { 4 } else { 8 })
    }
}

/// The elements of a [`Part`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Values<'a> {
    F32(&'a [f32]),
    F64(&'a [f64]),
}

impl Values<'_> {
    fn as_part(self) -> Part {
        match self {
            Self::F32(all) => Part::f32(all.len()),
            Self::F64(all) => Part::f64(all.len()),
        }
    }
}

/// The elements of a bucket.
#[derive(Clone, Debug)]
pub(super) enum Array {
    F32(Vec<f32>),
    F64(Vec<f64>),
}

impl Array {
    pub(super) fn slice(&self, range: Range<usize>) -> Values<'_> {
        match self {
            Self::F32(all) => Values::F32(&all[range]),
            Self::F64(all) => Values::F64(&all[range]),
        }
    }
}

#[derive(Debug)]
pub(super) struct Bucket {
    /// Its elements as a whole.
    shape: Part,
    pub(super) parts: Vec<usize>,
}

impl Bucket {
    pub(super) fn is_rare(&self) -> bool {
        self.shape.is_rare
    }

    pub(super) fn zeros(&self) -> Array {
        match self.shape.precision {
            Precision::F32 => Array::F32(vec![0.0; self.shape.length]),
            Precision::F64 => Array::F64(vec![0.0; self.shape.length]),
        }
    }
}

/// Where a part lies.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Place {
    pub(super) bucket: usize,
    pub(super) range: Range<usize>,
}

/// It depends on the parts alone, so it is the same on every replica and in every view.
#[derive(Debug)]
pub(super) struct Layout {
    pub(super) buckets: Vec<Bucket>,
    pub(super) places: Vec<Place>,
    /// Differs between lists of parts that differ.
    pub(super) fingerprint: u64,
}

impl Layout {
    pub(super) fn new(parts: &[Part]) -> Result<Self> {
        let bytes = parts.iter().fold(0, |sum: usize, part| sum.saturating_add(part.bytes()));
        if isize::try_from(bytes).is_err() {
            return Err(Error::new(ErrorKind::Invalid, "the parts are larger than any memory"));
        }
        let (mut buckets, mut places) = (Vec::<Bucket>::new(), Vec::new());
        let mut hasher = XxHash3_64::new();
        for (index, part) in parts.iter().enumerate() {
            let empty = Part { length: 0, ..*part };
            let limit = if part.is_rare { RARE_BUCKET_BYTES } else { BUCKET_BYTES };
            let is_open = |it: &Bucket| {
                let has_room = it.shape.bytes().max(part.bytes()) < limit;
                Part { length: 0, ..it.shape } == empty && has_room
            };
            let bucket = buckets.iter().rposition(is_open).unwrap_or_else(|| {
                buckets.push(Bucket { shape: empty, parts: Vec::new() });
                buckets.len() - 1
            });
            let Bucket { shape, parts } = &mut buckets[bucket];
            places.push(Place { bucket, range: shape.length..shape.length + part.length });
            shape.length += part.length;
            parts.push(index);
            hasher.write(&(part.length as u64).to_le_bytes());
            hasher.write(&[part.precision as u8, part.is_rare.into()]);
        }
        Ok(Self { buckets, places, fingerprint: hasher.finish() })
    }

    /// The place of `part`, if `values` fit it.
    pub(super) fn place_for(&self, part: usize, values: Values<'_>) -> Result<&Place> {
        let invalid = |message| Error::new(ErrorKind::Invalid, message);
        let place = self.places.get(part).ok_or_else(|| {
            invalid(format!("there is no part {part} among {}", self.places.len()))
        })?;
        let (precision, length) = (self.buckets[place.bucket].shape.precision, place.range.len());
        let given = values.as_part();
        if (given.precision, given.length) != (precision, length) {
            return Err(invalid(format!(
                "part {part} has {length} elements of {precision:?}, not {} of {:?}",
                given.length, given.precision
            )));
        }
        Ok(place)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_of_one_kind_share_a_bucket_until_it_is_full() -> Result<()> {
        let (half, small) = (Part::f32(BUCKET_BYTES / 8), Part::f32(3));
        let layout = Layout::new(&[half, Part::f64(2), small.maybe_unused(), half, small, small])?;
        let buckets = Vec::from_iter(layout.buckets.iter().map(|bucket| &bucket.parts[..]));
        assert_eq!(buckets, [&[0, 3][..], &[1], &[2], &[4, 5]]);
        assert_eq!(layout.places[5], Place { bucket: 3, range: 3..6 });
        Ok(())
    }

    #[test]
    fn what_does_not_fit_is_refused() -> Result<()> {
        let layout = Layout::new(&[Part::f32(2)])?;
        let refusal = |part, values| layout.place_for(part, values).unwrap_err().to_string();
        assert!(refusal(1, Values::F32(&[0.0; 2])).contains("no part 1"));
        assert!(refusal(0, Values::F32(&[0.0])).contains("2 elements of F32, not 1 of F32"));
        assert!(refusal(0, Values::F64(&[0.0; 2])).contains("not 2 of F64"));
        assert!(Layout::new(&[Part::f64(usize::MAX / 2)]).is_err());
        Ok(())
    }
}
