//! Deals the weights of a new group out to their owners.

use std::collections::{BTreeMap, BTreeSet};

use gradwire_core::{RRef, Result};

use super::owner::Member;
use super::share::{in_two_groups, no_weights};
use crate::error::invalid;
use crate::nn::Weight;
use crate::nn::tying::Description;

/// The members of each owner's share, by rank. `earlier` are the weights of the optimizer's other groups.
pub(super) fn deal(
    weights: &[(RRef<Weight>, Description)],
    earlier: &[Description],
) -> Result<Vec<Vec<Member>>> {
    let taken = BTreeSet::from_iter(earlier.iter().map(|weight| weight.identity));
    if let Some((_, weight)) = weights.iter().find(|(_, it)| taken.contains(&it.identity)) {
        return Err(in_two_groups(&weight.name));
    }
    let mut by_owner = BTreeMap::<_, Vec<_>>::new();
    for (reference, weight) in weights {
        let followers = followers(weight, weights)?;
        if weight.tie.as_ref().is_none_or(|tie| tie.leads()) {
            let owner = (reference.owner().rank(), reference.owner().incarnation());
            by_owner.entry(owner).or_default().push((reference.clone(), followers));
        }
    }
    if by_owner.is_empty() {
        return Err(no_weights());
    }
    warn_of_repeats(weights.iter().map(|(_, weight)| weight), earlier);
    Ok(by_owner.into_values().collect())
}

/// The other copies of `weight`, all of which must be among `weights`.
fn followers(
    weight: &Description,
    weights: &[(RRef<Weight>, Description)],
) -> Result<Vec<RRef<Weight>>> {
    let Some(tie) = &weight.tie else { return Ok(Vec::new()) };
    let is_copy = |other: &Description| {
        other.identity != weight.identity && other.tie.as_ref().is_some_and(|it| it.id == tie.id)
    };
    let others =
        Vec::from_iter(weights.iter().filter(|(_, it)| is_copy(it)).map(|(it, _)| it.clone()));
    if others.len() + 1 < tie.copies {
        let (name, given, copies) = (&weight.name, others.len() + 1, tie.copies);
        return Err(invalid(format!(
            "`{name}` is tied, and this group has only {given} of its {copies} copies: give it all"
        )));
    }
    Ok(others)
}

fn warn_of_repeats<'a>(weights: impl Iterator<Item = &'a Description>, earlier: &'a [Description]) {
    let tie = |weight: &'a Description| weight.tie.as_ref().map(|tie| &tie.id);
    let mut first_ties = BTreeMap::from_iter(earlier.iter().map(|it| (&it.name, tie(it))));
    let is_repeat = |weight: &&'a Description| match first_ties.insert(&weight.name, tie(weight)) {
        Some(other) => other.is_none() || other != tie(weight),
        None => false,
    };
    let repeated = BTreeSet::from_iter(weights.filter(is_repeat).map(|weight| &weight.name));
    if !repeated.is_empty() {
        tracing::warn!(
            target: "gradwire_autograd::optim::distributed",
            "each of {repeated:?} names several weights, which are trained apart. If they are meant \
             to be one, tie them. If not, give them different names, as checkpoints need"
        );
    }
}
