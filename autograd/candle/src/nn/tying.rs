//! Copies of one weight on several workers, and what others need to know of a weight.

use std::collections::BTreeMap;

use candle_core::Tensor;
use gradwire_autograd_core::{ContextId, Updates};
use gradwire_core::{Builder, Incarnation, RRef, RemoteFn, Result, Worker, join_all};
use serde::{Deserialize, Serialize};

use super::access::Access;
use super::weight::{Tie, Weight};
use crate::calls::{Method, all_answers, blocking};
use crate::engine::Candle;
use crate::error::invalid;

const DESCRIBE: Method<Weight, Vec<RRef<Weight>>, Vec<Description>> =
    RemoteFn::new("gradwire.weight.describe");
pub(super) const VALUES: Method<Weight, (), Tensor> = RemoteFn::new("gradwire.weight.values");
/// Takes the values of the given copy, unless it is that one.
const TIE: Method<Weight, (RRef<Weight>, Tie), ()> = RemoteFn::new("gradwire.weight.tie");

/// Tells a weight from all others in the group, whichever reference leads to it.
pub(crate) type Identity = (Incarnation, u64);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Description {
    pub(crate) identity: Identity,
    pub(crate) name: String,
    pub(crate) dtype: String,
    pub(crate) shape: Vec<usize>,
    pub(crate) tie: Option<Tie>,
    pub(crate) is_frozen: bool,
}

impl Description {
    pub(crate) fn of(weight: &Weight, owner: Incarnation) -> Self {
        Self {
            identity: (owner, weight.parameter().id().0),
            name: weight.name().to_owned(),
            dtype: weight.tensor().dtype().as_str().to_owned(),
            shape: weight.tensor().dims().to_vec(),
            tie: weight.tie(),
            is_frozen: weight.is_frozen(),
        }
    }
}

/// Each distinct weight with its description, in the order of their first references.
pub(crate) async fn describe(
    weights: Vec<RRef<Weight>>,
) -> Result<Vec<(RRef<Weight>, Description)>> {
    let mut by_owner = BTreeMap::<_, Vec<_>>::new();
    for (place, weight) in weights.iter().enumerate() {
        by_owner.entry(weight.owner().incarnation()).or_default().push(place);
    }
    let ask = |places: &Vec<usize>| {
        weights[places[0]].call(DESCRIBE, places.iter().map(|&at| weights[at].clone()).collect())
    };
    let descriptions = join_all(Vec::from_iter(by_owner.values().map(ask))).await?.concat();
    let in_order = BTreeMap::from_iter(by_owner.into_values().flatten().zip(descriptions));
    let mut seen = rustc_hash::FxHashSet::default();
    let described = weights.into_iter().zip(in_order.into_values());
    Ok(described.filter(|(_, description)| seen.insert(description.identity)).collect())
}

/// The name of a tied weight that is among `weights` without all of its copies.
pub(super) fn partly_given(weights: &[(RRef<Weight>, Description)]) -> Option<&str> {
    let ties = || weights.iter().filter_map(|(_, it)| Some((&*it.name, it.tie.as_ref()?)));
    let given = |tie: &Tie| ties().filter(|(_, other)| other.id == tie.id).count();
    ties().find(|(_, tie)| given(tie) < tie.copies).map(|(name, _)| name)
}

/// Declares that `weights`, on whichever workers, are one weight, and gives all the first one's values.
///
/// An optimizer that is built afterwards sums their gradients, counts that sum once in its norm, and
/// keeps them equal to the bit. Checkpoints and exports store one, under the first one's name. Within one
/// model nothing need be tied: ask for the same name twice. [`Pipeline::tie`](super::Pipeline::tie) finds
/// the weights by name.
///
/// Dropping the future may leave only some tied, which optimizers refuse.
pub async fn tie(weights: impl IntoIterator<Item = RRef<Weight>>) -> Result<()> {
    let copies = describe(weights.into_iter().collect()).await?;
    let [(source, first), _, ..] = &copies[..] else { return Ok(()) };
    for (_, Description { name, dtype, shape, .. }) in &copies {
        if (dtype, shape) != (&first.dtype, &first.shape) {
            let first = format!("`{}` of {} {:?}", first.name, first.dtype, first.shape);
            return Err(invalid(format!(
                "`{name}` of {dtype} {shape:?} cannot be tied to {first}"
            )));
        }
    }
    if let Some(name) = partly_given(&copies) {
        return Err(invalid(format!("`{name}` is tied to other weights: tie all in one call")));
    }
    let id = format!("{:?}", Vec::from_iter(copies.iter().map(|(_, copy)| copy.identity)));
    let join = |(index, (copy, _)): (usize, &(RRef<Weight>, _))| {
        let tie = Tie { id: id.clone(), name: first.name.clone(), index, copies: copies.len() };
        copy.call(TIE, (source.clone(), tie))
    };
    all_answers(copies.iter().enumerate().map(join).collect()).await.map(drop)
}

/// Sets a weight of `worker`'s to `values` as a step of the context `by`, if it `is_due` when its turn comes.
pub(crate) async fn overwrite(
    worker: &Worker,
    (weight, values): (Weight, Tensor),
    by: Option<ContextId>,
    is_due: impl FnOnce() -> bool + Send + 'static,
) -> Result<()> {
    let updates = Updates::<Candle>::lock(worker).await?;
    updates.prepare(weight.parameter()).await?;
    let assign = move || match is_due() {
        true => Access::Owner(&updates, by).assign(&weight, &values),
        false => Ok(()),
    };
    blocking(worker, assign).await
}

pub(super) fn serve(builder: Builder) -> Builder {
    builder
        .serve(DESCRIBE, |call, (_, weights)| async move {
            let mut descriptions = Vec::new();
            for weight in weights {
                let owner = call.worker().info().incarnation();
                descriptions.push(Description::of(&*weight.local().await?, owner));
            }
            Ok(descriptions)
        })
        .serve(VALUES, |call, (weight, ())| async move {
            let weight = weight.local().await?;
            Ok(call.worker().spawn_blocking(move || Ok(weight.values()?)).await?)
        })
        .serve(TIE, |call, (weight, (first, tie))| async move {
            let weight = Weight::clone(&*weight.local().await?);
            if tie.index > 0 {
                let values = first.call(VALUES, ()).await?;
                overwrite(call.worker(), (weight.clone(), values), None, || true).await?;
            }
            weight.set_tie(tie);
            Ok(())
        })
}
