//! What a replica asks of one share of its optimizer, in this process or on the share's owner.

use std::hash::Hasher;
use std::iter::zip;

use bytemuck::{cast_slice, pod_collect_to_vec};
use candle_core::{DType, Device, Tensor, WithDType};
use gradwire_autograd_core::{ContextId, Updates};
use gradwire_core::wire::Numbers;
use gradwire_core::{Builder, RemoteFn, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use crate::calls::{Method, blocking};
use crate::engine::Gradient;
use crate::error::{error, invalid};
use crate::float::{self, widen, with_float};
use crate::nn::{Access, Weight, is_statistic};
use crate::optim::apply::Slot;
use crate::optim::gradients::Terms;
use crate::optim::owner::all_terms;
use crate::optim::share::{Progress, Share};
use crate::optim::tied::Reading;

/// A function of a share, with the name under which its owner serves it.
pub(super) struct Request<A, R> {
    pub(super) remote: Method<Share, A, R>,
    pub(super) local: fn(&Share, A, Access<'_>) -> Result<R>,
}

pub(super) const DESCRIBE: Request<(), Vec<Entry>> =
    Request { remote: RemoteFn::new("gradwire.replica.describe"), local: describe };
pub(super) const DIGEST: Request<(), u64> =
    Request { remote: RemoteFn::new("gradwire.replica.digest"), local: digest };
pub(super) const SAVE: Request<(), Saved> =
    Request { remote: RemoteFn::new("gradwire.replica.save"), local: save };
pub(super) const LOAD: Request<Saved, ()> =
    Request { remote: RemoteFn::new("gradwire.replica.load"), local: load };
/// Gives the running statistics. If it is given others, it puts those in their place.
pub(super) const SWAP_STATISTICS: Request<Terms, Terms> = Request {
    remote: RemoteFn::new("gradwire.replica.statistics"),
    local: |share, others, _| swap_statistics(&share.weights, &others),
};
/// Makes these the gradients of the next step.
pub(super) const GIVE: Request<Terms, ()> =
    Request { remote: RemoteFn::new("gradwire.replica.give"), local: give };
/// Takes the gradients out of a context.
pub(super) const TAKE: Method<Share, ContextId, Terms> = RemoteFn::new("gradwire.replica.take");

pub(in crate::optim) fn serve(builder: Builder) -> Builder {
    let builder = builder.serve(TAKE, |call, (share, context)| async move {
        Ok(all_terms(&call, &*share.local().await?, Some(context), Reading::Take).await?)
    });
    let builder = SAVE.serve(DIGEST.serve(DESCRIBE.serve(builder)));
    GIVE.serve(SWAP_STATISTICS.serve(LOAD.serve(builder)))
}

impl<A: DeserializeOwned + Send + 'static, R: Send + Sync + 'static> Request<A, R> {
    fn serve(self, builder: Builder) -> Builder {
        let Self { remote, local } = self;
        builder.serve(remote, move |call, (share, argument)| async move {
            let (share, updates) = (share.local().await?, Updates::lock(call.worker()).await?);
            let work = move || {
                let mut answer = None;
                share.change_all_copies(updates, None, |access| {
                    local(&share, argument, access).map(|it| answer = Some(it))
                })?;
                Ok(answer.expect("the change has succeeded"))
            };
            Ok(blocking(call.worker(), work).await?)
        })
    }
}

/// One weight of a share.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Entry {
    pub(super) shape: Vec<usize>,
    pub(super) is_f64: bool,
    pub(super) is_frozen: bool,
    pub(super) is_statistic: bool,
    /// Whether its rule leaves the rows alone that a sparse gradient lacks.
    pub(super) ignores_zeros: bool,
}

fn describe(share: &Share, (): (), _: Access<'_>) -> Result<Vec<Entry>> {
    let entry = |weight: &Weight| Entry {
        shape: weight.tensor().dims().into(),
        is_f64: weight.tensor().dtype() == DType::F64,
        is_frozen: weight.is_frozen(),
        is_statistic: is_statistic(weight.name()),
        ignores_zeros: share.rule.ignores_zeros(),
    };
    Ok(share.weights.iter().map(entry).collect())
}

fn with_bytes<T>(weight: &Weight, work: impl FnOnce(&[u8]) -> T) -> Result<T> {
    let wide = widen(&weight.tensor().detach()).map_err(error)?;
    with_float!(wide.dtype(), F => float::read(&wide, |all: &[F]| work(cast_slice(all))))
        .map_err(error)
}

/// A sum, so that it does not depend on how the weights are spread over shares.
fn digest(share: &Share, (): (), _: Access<'_>) -> Result<u64> {
    share.weights.iter().try_fold(0, |sum: u64, weight| {
        let mut hasher = XxHash3_64::new();
        hasher.write(weight.stored_name().as_bytes());
        with_bytes(weight, |bytes| hasher.write(bytes))?;
        Ok(sum.wrapping_add(hasher.finish()))
    })
}

#[derive(Serialize, Deserialize)]
pub(super) struct Saved {
    /// With the names of its state.
    rule: String,
    steps: u64,
    weights: Vec<SavedWeight>,
}

#[derive(Serialize, Deserialize)]
struct SavedWeight {
    /// Its name, type and shape.
    description: String,
    values: Numbers<u8>,
    updates: u64,
    state: Vec<Numbers<u8>>,
    master: Numbers<f32>,
}

fn rule_of(share: &Share) -> String {
    format!("`{}` with the state {:?}", share.rule_name, share.state_names)
}

fn save(share: &Share, (): (), _: Access<'_>) -> Result<Saved> {
    let progress = share.progress.lock();
    let save_weight = |(weight, slot): (&Weight, &Slot)| {
        let state = slot.state.iter().map(|state| {
            with_float!(weight.tensor().dtype(), F => {
                Ok(cast_slice(F::cpu_storage_as_slice(state).map_err(error)?).to_vec().into())
            })
        });
        Ok(SavedWeight {
            description: format!("{weight:?}"),
            values: with_bytes(weight, <[u8]>::to_vec)?.into(),
            updates: slot.updates,
            state: state.collect::<Result<_>>()?,
            master: slot.master.clone().into(),
        })
    };
    let weights = zip(&share.weights, &progress.slots).map(save_weight).collect::<Result<_>>()?;
    Ok(Saved { rule: rule_of(share), steps: progress.steps, weights })
}

fn load(share: &Share, saved: Saved, access: Access<'_>) -> Result<()> {
    let differs = |theirs: &str, own: &str| invalid(format!("it has {theirs}, and this one {own}"));
    if saved.rule != rule_of(share) {
        return Err(differs(&saved.rule, &rule_of(share)));
    }
    if saved.weights.len() != share.weights.len() {
        let [theirs, own] = [saved.weights.len(), share.weights.len()].map(|it| it.to_string());
        return Err(differs(&format!("{theirs} weights in a group"), &own));
    }
    let (mut progress, mut slots) = (share.progress.lock(), Vec::new());
    for (weight, saved) in zip(&share.weights, saved.weights) {
        let (tensor, own) = (weight.tensor(), format!("{weight:?}"));
        let length = tensor.elem_count();
        let bytes = length * with_float!(tensor.dtype(), F => size_of::<F>());
        let fits = saved.state.iter().chain([&saved.values]).all(|it| it.len() == bytes)
            && saved.state.len() == share.state_names.len()
            && saved.master.len() == if float::is_half(tensor.dtype()) { length } else { 0 };
        if saved.description != own || !fits {
            return Err(differs(&saved.description, &own));
        }
        let (values, state) = with_float!(tensor.dtype(), F => {
            let elements = |bytes: &Numbers<u8>| pod_collect_to_vec::<u8, F>(bytes);
            let state = saved.state.iter().map(|it| F::to_cpu_storage_owned(elements(it)));
            (Tensor::from_vec(elements(&saved.values), tensor.shape(), &Device::Cpu), state.collect())
        });
        access.assign(weight, &values.map_err(error)?)?;
        slots.push(Slot { updates: saved.updates, state, master: saved.master.into_vec() });
    }
    *progress = Progress { steps: saved.steps, slots };
    Ok(())
}

fn weight_at(weights: &[Weight], place: usize) -> Result<&Weight> {
    weights.get(place).ok_or_else(|| invalid(format!("the share has no weight {place}")))
}

pub(super) fn swap_statistics(weights: &[Weight], others: &Terms) -> Result<Terms> {
    let statistics = weights.iter().enumerate().filter(|(_, it)| is_statistic(it.name()));
    let present =
        statistics.map(|(place, weight)| Ok((place, Gradient::Dense(widen(&weight.values()?)?))));
    let present = present.collect::<candle_core::Result<_>>().map_err(error)?;
    for (place, values) in others {
        // A forward pass too changes them without a new version.
        float::assign(weight_at(weights, *place)?.tensor(), values.values()).map_err(error)?;
    }
    Ok(present)
}

fn give(share: &Share, terms: Terms, _: Access<'_>) -> Result<()> {
    terms.iter().try_for_each(|(place, _)| weight_at(&share.weights, *place).map(drop))?;
    share.discard_accumulated();
    share.accumulated.lock().add(terms, 1.0)
}
