//! A table whose gradient holds only the rows that were looked up.

use candle_core::{CpuStorage, CustomOp1, DType, Layout, Module, Result, Shape, Tensor, bail};
use candle_nn::Init;

use super::weight::Weight;
use super::weights::Weights;
use crate::engine::{Gradient, Rows, deposit};
use crate::float::{self, Float, with_float};

/// Maps integer ids, in a tensor of any shape, to rows of a table.
///
/// In a gradient context its gradient is [row-sparse](Rows). With [`Sgd`](crate::optim::Sgd) or
/// [`Adagrad`](crate::optim::Adagrad), and no momentum or weight decay, the cost of a step then
/// depends on the rows that were used and not on the size of the table.
#[derive(Clone, Debug)]
pub struct Embedding {
    weight: Weight,
}

impl Embedding {
    /// Takes `weight` from `weights`, with standard normal first values.
    pub fn new(weights: &Weights, rows: usize, width: usize) -> Result<Self> {
        let init = Init::Randn { mean: 0.0, stdev: 1.0 };
        Ok(Self { weight: weights.get((rows, width), "weight", init)? })
    }

    /// The table.
    pub fn weight(&self) -> &Weight {
        &self.weight
    }
}

impl Module for Embedding {
    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let (rows, width) = self.weight.tensor().dims2()?;
        if !ids.dtype().is_int() {
            bail!("the ids for {:?} are {:?}, not integers", self.weight, ids.dtype())
        }
        let row = |id: i64| match u32::try_from(id) {
            Ok(row) if (row as usize) < rows => Ok(row),
            _ => bail!("there is no row {id} in {:?}", self.weight),
        };
        let indices = ids.flatten_all()?.to_dtype(DType::I64)?.to_vec1::<i64>()?;
        let indices = indices.into_iter().map(row).collect::<Result<_>>()?;
        let shape = Shape::from([ids.dims(), &[width]].concat());
        self.weight.note_use();
        // The gradient does not depend on the table, so no version of it is saved or copied.
        self.weight.tensor().apply_op1(Lookup { indices, shape })
    }
}

struct Lookup {
    indices: Vec<u32>,
    shape: Shape,
}

impl Lookup {
    fn gather<F: Float>(&self, storage: &CpuStorage, layout: &Layout) -> Result<CpuStorage> {
        let (table, width) = (float::elements::<F>(storage, layout)?, layout.dim(1)?);
        let mut rows = Vec::with_capacity(self.shape.elem_count());
        for &index in &self.indices {
            rows.extend_from_slice(&table[index as usize * width..][..width]);
        }
        Ok(F::to_cpu_storage_owned(rows))
    }
}

impl CustomOp1 for Lookup {
    fn name(&self) -> &'static str {
        "gradwire-embedding"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let dtype = candle_core::backend::BackendStorage::dtype(storage);
        Ok((with_float!(dtype, F => self.gather::<F>(storage, layout))?, self.shape.clone()))
    }

    fn bwd(&self, table: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        let (rows, width) = table.dims2()?;
        let values = gradient.reshape((self.indices.len(), width))?;
        deposit(table, Gradient::Rows(Rows::new(rows, &self.indices, &values)?))
    }
}
