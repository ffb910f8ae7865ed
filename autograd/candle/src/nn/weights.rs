//! Where a model's layers get their weights.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use parking_lot::Mutex;

use super::init;
use super::stored::{LoadReport, Reader, Safetensors};
use super::weight::{Weight, is_statistic};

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
    /// Where this clone reads.
    files: Option<Arc<Source>>,
    /// Where any clone does, since a model may be made from another clone than its layers are.
    sources: Arc<Mutex<Vec<Arc<Source>>>>,
}

#[derive(Debug)]
struct Source {
    reader: Reader,
    /// The weights that were looked for in it.
    sought: Mutex<BTreeSet<String>>,
}

impl Weights {
    /// An empty set that makes weights of `f32`.
    pub fn seeded(seed: u64) -> Self {
        let (made, sources, prefix) = Default::default();
        Self { made, seed, prefix, dtype: DType::F32, files: None, sources }
    }

    /// The same set, reading each weight from `files` when a layer asks for it. No other tensor is read.
    ///
    /// [`Model::new`](super::Model::new) then names all the weights that the files lack.
    pub fn pretrained(&self, files: &Safetensors) -> gradwire_core::Result<Self> {
        let source = Arc::new(Source { reader: files.open()?, sought: Mutex::default() });
        self.sources.lock().push(source.clone());
        Ok(Self { files: Some(source), ..self.clone() })
    }

    /// The same set, with `part` and a dot before each name.
    #[must_use]
    pub fn pp(&self, part: impl ToString) -> Self {
        Self { prefix: self.full_name(&part.to_string()), ..self.clone() }
    }

    /// The same set, making weights of `dtype`, which is `F32`, `F64`, `BF16` or `F16`.
    #[must_use]
    pub fn to_dtype(&self, dtype: DType) -> Self {
        Self { dtype, ..self.clone() }
    }

    /// The weight called `name`, which is drawn from `init` unless it exists or is [stored](Self::pretrained).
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
        let stored = self.files.as_ref().map(|it| it.reader.read(&name, shape.dims())).transpose();
        let values = match stored.map_err(|cause| candle_core::Error::msg(cause.message()))? {
            Some(Some(values)) => values.to_dtype(dtype)?,
            _ => init::draw(self.seed, &name, shape, dtype, init)?,
        };
        let weight = Weight::new(&name, &values)?;
        if let Some(files) = &self.files {
            files.sought.lock().insert(name.clone());
        }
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
        self.builder(Backend { weights: self.clone(), is_frozen: false })
    }

    /// The same for layers that are never to be trained. They get constants, so no graph is kept for them
    /// and no backward pass goes through them in vain. Loading still changes them, and thawing does not.
    pub fn frozen_var_builder(&self) -> VarBuilder<'static> {
        self.builder(Backend { weights: self.clone(), is_frozen: true })
    }

    fn builder(&self, backend: Backend) -> VarBuilder<'static> {
        VarBuilder::from_backend(Box::new(backend), self.dtype, Device::Cpu)
    }

    /// Every weight of the set, under any prefix, in order of name.
    pub fn all(&self) -> Vec<Weight> {
        self.made.lock().values().cloned().collect()
    }

    pub(super) fn prefix(&self) -> &str {
        &self.prefix
    }

    pub(super) fn load_report(&self) -> gradwire_core::Result<Option<LoadReport>> {
        let report = |source: &Arc<Source>| source.reader.report(source.sought.lock().clone());
        let reports: Vec<_> =
            self.sources.lock().iter().map(report).collect::<gradwire_core::Result<_>>()?;
        Ok((!reports.is_empty()).then(|| LoadReport::of_all(&reports)))
    }

    fn full_name(&self, name: &str) -> String {
        let dot = if self.prefix.is_empty() || name.is_empty() { "" } else { "." };
        format!("{}{dot}{name}", self.prefix)
    }
}

struct Backend {
    weights: Weights,
    is_frozen: bool,
}

impl Backend {
    /// The shape of the weight `name`, if it exists or is stored.
    fn shape(&self, name: &str) -> Option<Vec<usize>> {
        let name = self.weights.full_name(name);
        let made = self.weights.made.lock().get(&name).map(|it| it.tensor().dims().to_vec());
        made.or_else(|| self.weights.files.as_ref()?.reader.shape(&name))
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
        let weight = self.weights.to_dtype(dtype).get(shape, name, init)?;
        // A converted copy would not follow the updates.
        if !on.is_cpu() {
            bail!("{weight:?} is asked for as {dtype:?} on {:?}", on.location())
        }
        // Batch norm would make a variable of its own from a constant, which nothing could load or save.
        if !self.is_frozen || is_statistic(name) {
            return Ok(weight.tensor().clone());
        }
        weight.set_frozen(true);
        Ok(weight.tensor().detach())
    }

    fn get_unchecked(&self, name: &str, dtype: DType, on: &Device) -> Result<Tensor> {
        match self.shape(name) {
            Some(shape) => self.get(shape.into(), name, Init::Const(0.0), dtype, on),
            None => bail!("there is no weight `{}`", self.weights.full_name(name)),
        }
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.shape(name).is_some()
    }
}
