//! Where a model's layers get their weights.

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use parking_lot::Mutex;

use super::init;
use super::weight::Weight;

/// Makes named weights and remembers them, as candle's `VarBuilder` and `VarMap` do together.
///
/// A weight's first values depend only on the seed and on its full name. So they are the same in
/// whichever process, and in whichever order, the parts of a model are built. Clones share the weights.
#[derive(Clone, Debug)]
pub struct Weights {
    made: Arc<Mutex<BTreeMap<String, Weight>>>,
    seed: u64,
    prefix: String,
    dtype: DType,
}

impl Weights {
    /// An empty set that makes weights of `f32`.
    pub fn seeded(seed: u64) -> Self {
        Self { made: Arc::default(), seed, prefix: String::new(), dtype: DType::F32 }
    }

    /// The same set, with `part` and a dot before each name.
    #[must_use]
    pub fn pp(&self, part: impl ToString) -> Self {
        Self { prefix: self.full_name(&part.to_string()), ..self.clone() }
    }

    /// The same set, making weights of `dtype`, which is `F32` or `F64`.
    #[must_use]
    pub fn to_dtype(&self, dtype: DType) -> Self {
        Self { dtype, ..self.clone() }
    }

    /// The weight called `name`, which is drawn from `init` unless it exists.
    pub fn get(&self, shape: impl Into<Shape>, name: &str, init: Init) -> Result<Weight> {
        let (shape, name, dtype) = (shape.into(), self.full_name(name), self.dtype);
        let mut made = self.made.lock();
        if let Some(weight) = made.get(&name) {
            if (weight.tensor().dtype(), weight.tensor().shape()) != (dtype, &shape) {
                bail!("{weight:?} exists, and is asked for as {dtype:?} {shape:?}")
            }
            return Ok(weight.clone());
        }
        let mut sizes = shape.dims().iter().map(|&size| size.max(1));
        let bytes = sizes.try_fold(dtype.size_in_bytes(), usize::checked_mul);
        if bytes.is_none_or(|bytes| isize::try_from(bytes).is_err()) {
            bail!("the weight `{name}` of shape {shape:?} passes the limit of the address space")
        }
        let weight = Weight::new(&name, &init::draw(self.seed, &name, shape, dtype, init)?)?;
        made.insert(name, weight.clone());
        Ok(weight)
    }

    /// Adds a weight with a copy of `values`, such as pretrained ones, for a layer to find.
    pub fn insert(&self, name: &str, values: &Tensor) -> Result<Weight> {
        let weight = Weight::new(self.full_name(name), &values.detach())?;
        let mut made = self.made.lock();
        if made.contains_key(weight.name()) {
            bail!("the weight `{}` exists already", weight.name())
        }
        made.insert(weight.name().to_owned(), weight.clone());
        Ok(weight)
    }

    /// The same set, for the layers of `candle_nn` and any others that take a `VarBuilder`.
    pub fn var_builder(&self) -> VarBuilder<'static> {
        VarBuilder::from_backend(Box::new(Backend(self.clone())), self.dtype, Device::Cpu)
    }

    /// Every weight of the set, under any prefix, in order of name.
    pub fn all(&self) -> Vec<Weight> {
        self.made.lock().values().cloned().collect()
    }

    fn full_name(&self, name: &str) -> String {
        let dot = if self.prefix.is_empty() || name.is_empty() { "" } else { "." };
        format!("{}{dot}{name}", self.prefix)
    }
}

struct Backend(Weights);

impl Backend {
    fn find(&self, name: &str) -> Option<Weight> {
        self.0.made.lock().get(&self.0.full_name(name)).cloned()
    }
}

impl SimpleBackend for Backend {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        on: &Device,
    ) -> Result<Tensor> {
        self.0.to_dtype(dtype).get(shape, name, init)?;
        self.get_unchecked(name, dtype, on)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, on: &Device) -> Result<Tensor> {
        // A converted copy would not follow the updates.
        match self.find(name) {
            Some(weight) if weight.tensor().dtype() == dtype && on.is_cpu() => {
                Ok(weight.tensor().clone())
            }
            Some(weight) => bail!("{weight:?} is asked for as {dtype:?} on {:?}", on.location()),
            None => bail!("there is no weight `{}`", self.0.full_name(name)),
        }
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.find(name).is_some()
    }
}
