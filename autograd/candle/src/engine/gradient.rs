//! A parameter's gradient: dense, or just the rows of a table that were used.

use std::sync::Arc;

use candle_core::{Result, Tensor, bail};
use gradwire_core::wire::Numbers;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::float;

/// A parameter's gradient, as a context stores it. Clones share its storage.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Gradient {
    /// A tensor of the parameter's shape.
    Dense(#[serde(with = "gradwire_core::wire")] Tensor),
    /// Some rows of such a tensor. The others are zero.
    Rows(Rows),
}

impl Gradient {
    /// The gradient as a tensor of the parameter's shape.
    pub fn to_dense(&self) -> Result<Tensor> {
        match self {
            Self::Dense(tensor) => Ok(tensor.clone()),
            Self::Rows(rows) => rows.add_to(&zeros_with_rows(&rows.values, rows.table_rows)?),
        }
    }

    /// The elements that it stores.
    pub(crate) fn values(&self) -> &Tensor {
        match self {
            Self::Dense(values) | Self::Rows(Rows { values, .. }) => values,
        }
    }

    /// The same with other elements, of the same shape.
    pub(crate) fn map(&self, change: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Self> {
        let values = change(self.values())?;
        Ok(match self {
            Self::Dense(_) => Self::Dense(values),
            Self::Rows(rows) => Self::Rows(Rows { values, ..rows.clone() }),
        })
    }

    pub(crate) fn add(&self, other: &Self) -> Result<Self> {
        match (self, other) {
            (Self::Dense(left), Self::Dense(right)) => left.add(right).map(Self::Dense),
            (Self::Dense(dense), Self::Rows(rows)) | (Self::Rows(rows), Self::Dense(dense)) => {
                rows.add_to(dense).map(Self::Dense)
            }
            (Self::Rows(left), Self::Rows(right)) => {
                let indices = [left.indices(), right.indices()].concat();
                let values = Tensor::cat(&[&left.values, &right.values], 0)?;
                Rows::new(left.table_rows, &indices, &values).map(Self::Rows)
            }
        }
    }

    pub(crate) fn detach(self) -> Self {
        match self {
            Self::Dense(tensor) => Self::Dense(tensor.detach()),
            rows @ Self::Rows(_) => rows,
        }
    }

    pub(crate) fn check_fits(&self, parameter: &Tensor) -> Result<()> {
        let (values, fits) = match self {
            Self::Dense(values) => (values, values.dims() == parameter.dims()),
            Self::Rows(Rows { table_rows, values, .. }) => {
                (values, parameter.dims().split_first() == Some((table_rows, &values.dims()[1..])))
            }
        };
        if !fits || values.dtype() != parameter.dtype() {
            let (dtype, shape) = (parameter.dtype(), parameter.shape());
            let (own_dtype, own_shape) = (values.dtype(), values.shape());
            bail!(
                "a gradient of {own_dtype:?} {own_shape:?} does not fit a parameter of {dtype:?} {shape:?}"
            )
        }
        Ok(())
    }
}

/// The rows of a table's gradient that may differ from zero.
#[derive(Clone, Debug)]
pub struct Rows {
    table_rows: usize,
    indices: Arc<[u32]>,
    values: Tensor,
}

impl Rows {
    /// Says that row `i` of `values` belongs to row `indices[i]` of the table. Repeats are summed.
    pub fn new(table_rows: usize, indices: &[u32], values: &Tensor) -> Result<Self> {
        if values.dims().first() != Some(&indices.len()) {
            bail!("{} indices do not fit values of shape {:?}", indices.len(), values.shape())
        }
        if let Some(index) = indices.iter().find(|&&index| index as usize >= table_rows) {
            bail!("there is no row {index} in a table of {table_rows}")
        }
        let values = values.detach().contiguous()?;
        if indices.is_sorted_by(|earlier, later| earlier < later) {
            return Ok(Self { table_rows, indices: indices.into(), values });
        }
        let mut unique = indices.to_vec();
        unique.sort_unstable();
        unique.dedup();
        let place = |index: &u32| unique.partition_point(|other| other < index) as u32;
        let places = Tensor::from_iter(indices.iter().map(place), values.device())?;
        // In bf16, a sum of ones would stop at 256.
        let wide = values.to_dtype(float::wide(values.dtype()).unwrap_or(values.dtype()))?;
        let sums = zeros_with_rows(&wide, unique.len())?.index_add(&places, &wide, 0)?;
        let values = sums.to_dtype(values.dtype())?;
        Ok(Self { table_rows, indices: unique.into(), values })
    }

    /// How many rows the whole table has.
    pub fn table_rows(&self) -> usize {
        self.table_rows
    }

    /// Which rows these are: ascending, each once.
    pub fn indices(&self) -> &[u32] {
        &self.indices
    }

    /// Their gradients, one row for each index.
    pub fn values(&self) -> &Tensor {
        &self.values
    }

    fn add_to(&self, dense: &Tensor) -> Result<Tensor> {
        let indices = Tensor::new(self.indices(), dense.device())?;
        dense.contiguous()?.index_add(&indices, &self.values, 0)
    }
}

#[derive(Serialize, Deserialize)]
struct SentRows(usize, Numbers<u32>, #[serde(with = "gradwire_core::wire")] Tensor);

impl Serialize for Rows {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        SentRows(self.table_rows, self.indices.to_vec().into(), self.values.clone())
            .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Rows {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        let SentRows(table_rows, indices, values) = SentRows::deserialize(deserializer)?;
        Self::new(table_rows, &indices, &values).map_err(de::Error::custom)
    }
}

fn zeros_with_rows(like: &Tensor, rows: usize) -> Result<Tensor> {
    Tensor::zeros([&[rows], &like.dims()[1..]].concat(), like.dtype(), like.device())
}

#[cfg(test)]
mod tests {
    use candle_core::Device;

    use super::*;

    fn rows(indices: &[u32], values: &[f32]) -> Result<Gradient> {
        let values = Tensor::new(values, &Device::Cpu)?.unsqueeze(1)?;
        Rows::new(4, indices, &values).map(Gradient::Rows)
    }

    #[test]
    fn sparse_sums_stay_sparse_and_agree_with_dense_ones() -> Result<()> {
        let (left, right) = (rows(&[3, 0, 3], &[1.0, 2.0, 4.0])?, rows(&[0, 1], &[8.0, 16.0])?);
        let sparse = left.add(&right)?;
        assert!(matches!(&sparse, Gradient::Rows(rows) if rows.indices() == [0, 1, 3]));
        for sum in [sparse, Gradient::Dense(left.to_dense()?).add(&right)?] {
            assert_eq!(sum.to_dense()?.flatten_all()?.to_vec1::<f32>()?, [10.0, 16.0, 0.0, 5.0]);
        }
        Ok(())
    }

    #[test]
    fn rows_that_do_not_fit_are_refused() {
        assert!(rows(&[4], &[1.0]).unwrap_err().to_string().contains("no row 4"));
        assert!(rows(&[0, 1], &[1.0]).unwrap_err().to_string().contains("2 indices"));
    }
}
