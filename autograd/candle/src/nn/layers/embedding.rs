//! A table whose gradient holds only the rows that were looked up.

use candle_core::{DType, Module, Result, Shape, Tensor, WithDType, bail};
use candle_nn::Init;
use half::{bf16, f16};

use crate::engine::{Gradient, Rows, deposit};
use crate::float;
use crate::nn::ops::record::{Backward, record};
use crate::nn::weight::Weight;
use crate::nn::weights::Weights;

/// Maps integer ids, in a tensor of any shape, to rows of a table.
///
/// Its gradient is [row-sparse](Rows). With [`SparseAdam`](crate::optim::SparseAdam), or with
/// [`Sgd`](crate::optim::Sgd) or [`Adagrad`](crate::optim::Adagrad) and no momentum or weight decay, the
/// cost of a step then depends on the rows that were used and not on the size of the table.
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
        let table = self.weight.operand();
        match table.dtype() {
            DType::F64 => look_up::<f64>(&table, indices, shape),
            DType::F16 => look_up::<f16>(&table, indices, shape),
            DType::BF16 => look_up::<bf16>(&table, indices, shape),
            _ => look_up::<f32>(&table, indices, shape),
        }
    }
}

fn look_up<T: WithDType>(table: &Tensor, indices: Vec<u32>, shape: Shape) -> Result<Tensor> {
    let (rows, width) = table.dims2()?;
    let mut found = Vec::with_capacity(shape.elem_count());
    float::read(table, |table: &[T]| {
        for &index in &indices {
            found.extend_from_slice(&table[index as usize * width..][..width]);
        }
    })?;
    // The gradient does not depend on the table, so no version of it is saved or copied.
    record(&[table], (found, shape), move |Backward { inputs: [table, ..], gradient, .. }| {
        let values = gradient.reshape((indices.len(), width))?;
        Ok([deposit(table, Gradient::Rows(Rows::new(rows, &indices, &values)?))?, None, None])
    })
}
