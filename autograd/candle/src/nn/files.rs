//! Loading files into models that exist, and exporting models.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io, process};

use candle_core::{DType, Tensor};
use gradwire_autograd_core::Updates;
use gradwire_core::{Builder, Incarnation, RemoteFn, Result, Worker, join_all};
use safetensors::View;

use super::access::Access;
use super::model::Model;
use super::remote::RemoteModule;
use super::stored::{LoadReport, Reader, SINGLE, Safetensors};
use super::tying::{self, Description};
use super::weight::Weight;
use crate::calls::{Method, all_answers, blocking};
use crate::engine::Candle;
use crate::error::{error, invalid};
use crate::files::{self, io_error};
use crate::header;

const CHECK: Method<Model, Safetensors, LoadReport> = RemoteFn::new("gradwire.model.check_files");
const LOAD: Method<Model, Safetensors, LoadReport> = RemoteFn::new("gradwire.model.load");

impl Safetensors {
    /// Has the owner of each module read its weights, in place. Handles and optimizers go on working.
    ///
    /// All owners check names and shapes before any weight changes. After that, a failing disk or
    /// dropping the future leaves only some loaded. Tied weights are read by the name of the first,
    /// and `modules` must hold all their copies.
    pub async fn load<'a>(
        &self,
        modules: impl IntoIterator<Item = &'a RemoteModule>,
    ) -> Result<LoadReport> {
        let modules = Vec::from_iter(modules);
        let weights = join_all(Vec::from_iter(modules.iter().map(|it| it.parameters()))).await?;
        if let Some(name) = tying::partly_given(&tying::describe(weights.concat()).await?) {
            return Err(invalid(format!("`{name}` is tied: load the modules of all its copies")));
        }
        let ask =
            |method| modules.iter().map(|it| it.reference().call(method, self.clone())).collect();
        all_answers(ask(CHECK)).await?;
        Ok(LoadReport::of_all(&all_answers(ask(LOAD)).await?))
    }

    /// As [`load`](Self::load), for models that no worker is training.
    pub fn load_local<'a>(
        &self,
        models: impl IntoIterator<Item = &'a Model>,
    ) -> Result<LoadReport> {
        let weights = Vec::from_iter(models.into_iter().flat_map(Model::parameters));
        load(&self.open()?, &weights, Access::Local)
    }

    /// Writes the weights of `modules` as one file, which replaces any that is there only when it is whole.
    ///
    /// Unless the path ends in `.safetensors`, it is a folder, and the file is its `model.safetensors`.
    /// With a `config.json` beside it, transformers opens that folder. The weights come to `worker` one at
    /// a time, so it needs neither room for all nor the owners' disks. Pause training meanwhile.
    ///
    /// If the future is dropped, the file is the old one or the new one.
    pub async fn export<'a>(
        &self,
        worker: &Worker,
        modules: impl IntoIterator<Item = &'a RemoteModule>,
    ) -> Result<()> {
        let weights = join_all(Vec::from_iter(modules.into_iter().map(RemoteModule::parameters)));
        let (weights, this) = (tying::describe(weights.await?.concat()).await?, self.clone());
        blocking(worker, move || this.write(weights, |it| it.call(tying::VALUES, ()).wait())).await
    }

    /// As [`export`](Self::export), in one process.
    pub fn export_local<'a>(&self, models: impl IntoIterator<Item = &'a Model>) -> Result<()> {
        let describe = |weight| {
            let description = Description::of(&weight, Incarnation(0));
            (weight, description)
        };
        let weights = models.into_iter().flat_map(Model::parameters).map(describe).collect();
        self.write(weights, |weight| weight.values().map_err(error))
    }

    fn write<W>(
        &self,
        weights: Vec<(W, Description)>,
        values: impl Fn(&W) -> Result<Tensor>,
    ) -> Result<()> {
        let entries = self.entries(weights)?;
        let described = entries.iter().map(|it| (&*it.name, it.dtype.into(), &*it.shape));
        // transformers refuses a file that does not say whose layouts it has.
        let header = header::encode(described, Some(("format", "pt")));
        let header = header.map_err(|cause| invalid(format!("cannot export: {cause}")))?;
        let path = match self.path().extension() {
            Some(extension) if extension == "safetensors" => self.path().to_owned(),
            _ => self.path().join(SINGLE),
        };
        replace(&path, |write| {
            write(&header)?;
            entries.iter().try_for_each(|Entry { weight, is_transposed, .. }| {
                let mut values = Ok(values(weight)?);
                if *is_transposed {
                    values = values.and_then(|matrix: Tensor| matrix.t()?.contiguous());
                }
                write(&values.map_err(error)?.data())
            })
        })
    }

    /// One for each stored name, widest types first.
    fn entries<W>(&self, weights: Vec<(W, Description)>) -> Result<Vec<Entry<W>>> {
        let mut entries = BTreeMap::new();
        for (weight, Description { identity, name, dtype, mut shape, tie, .. }) in weights {
            let (own, source) = tie.map_or((name, Err(identity)), |tie| (tie.name, Ok(tie.id)));
            let (name, is_transposed) = (self.stored_name(&own), self.is_transposed(&own, &shape));
            if is_transposed {
                shape.reverse();
            }
            let dtype = dtype.parse().map_err(|cause| invalid(format!("`{own}`: {cause}")))?;
            let entry = Entry { weight, name: name.clone(), dtype, shape, is_transposed };
            if entries.entry(name.clone()).or_insert((source.clone(), entry)).0 != source {
                return Err(invalid(format!(
                    "two weights that are not tied would be stored as `{name}`"
                )));
            }
        }
        let mut entries = Vec::from_iter(entries.into_values().map(|(_, entry)| entry));
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.dtype.size_in_bytes()));
        Ok(entries)
    }
}

/// A weight as it is stored.
struct Entry<W> {
    weight: W,
    name: String,
    dtype: DType,
    shape: Vec<usize>,
    is_transposed: bool,
}

fn replace(
    path: &Path,
    produce: impl FnOnce(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>,
) -> Result<()> {
    let folder = path.parent().ok_or_else(|| io_error(path, io::ErrorKind::InvalidInput.into()))?;
    files::make_folder(folder)?;
    let writer = format!("{}-{:?}", process::id(), std::thread::current().id());
    let partial = path.with_added_extension(writer).with_added_extension("partial");
    let outcome = files::write_with(&partial, produce)
        .and_then(|()| fs::rename(&partial, path).map_err(|cause| io_error(path, cause)));
    outcome.and(files::remove(&partial)).and_then(|()| files::sync_folder(folder))
}

fn check(reader: &Reader, weights: &[Weight]) -> Result<LoadReport> {
    weights.iter().try_for_each(|it| reader.check(&it.stored_name(), it.tensor().dims()))?;
    reader.report(weights.iter().map(Weight::stored_name).collect())
}

fn load(reader: &Reader, weights: &[Weight], access: Access<'_>) -> Result<LoadReport> {
    let report = check(reader, weights)?;
    for weight in weights {
        if let Some(values) = reader.read(&weight.stored_name(), weight.tensor().dims())? {
            access.assign(weight, &values)?;
        }
    }
    Ok(report)
}

pub(super) fn serve(builder: Builder) -> Builder {
    builder
        .serve(CHECK, |call, (model, files)| async move {
            let weights = model.local().await?.parameters();
            Ok(blocking(call.worker(), move || check(&files.open()?, &weights)).await?)
        })
        .serve(LOAD, |call, (model, files)| async move {
            let weights = model.local().await?.parameters();
            let updates = Updates::<Candle>::lock(call.worker()).await?;
            for weight in &weights {
                updates.prepare(weight.parameter()).await?;
            }
            let load = move || load(&files.open()?, &weights, Access::Owner(&updates, None));
            Ok(blocking(call.worker(), load).await?)
        })
}
