//! Keeps tied weights equal.
//!
//! One copy *leads*: its share collects the gradients of the others, makes the update, and sends them the
//! new values whole. So they are equal by construction, the rule's state exists once, and a copy that has
//! missed an update is right again after the next.

use candle_core::Tensor;
use gradwire_autograd_core::{ContextId, Updates};
use gradwire_core::{Builder, RemoteFn, Result, RpcFuture, join_all};
use serde::{Deserialize, Serialize};

use super::gradients::Terms;
use super::share::Share;
use crate::calls::Method;
use crate::engine::{Candle, Context, Gradient};
use crate::error::{error, invalid};
use crate::nn::{Access, Weight, tying};

/// Also says whether the copy is frozen.
const GRADIENT: Method<Weight, (ContextId, Reading), (bool, Option<Gradient>)> =
    RemoteFn::new("gradwire.optim.tied_gradient");
/// The leader's version and values, and the context of their step.
const FOLLOW: Method<Weight, (u64, Tensor, Option<ContextId>), ()> =
    RemoteFn::new("gradwire.optim.follow");

/// Whether a gradient stays in its context.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Reading {
    Copy,
    Take,
}

impl Reading {
    pub(super) fn read(self, context: &Context, weight: &Tensor) -> Result<Option<Gradient>> {
        match self {
            Self::Copy => context.gradient(weight),
            Self::Take => context.take_gradient(weight),
        }
    }
}

impl Share {
    pub(super) fn has_followers(&self) -> bool {
        self.followers.iter().any(|copies| !copies.is_empty())
    }

    /// The followers' gradients. It must be called inside `context`.
    pub(super) async fn followers_terms(
        &self,
        context: ContextId,
        reading: Reading,
    ) -> Result<Terms> {
        let (mut places, mut calls, mut terms) = (Vec::new(), Vec::new(), Terms::new());
        for (place, copies) in self.followers.iter().enumerate() {
            places.extend(copies.iter().map(|_| place));
            calls.extend(copies.iter().map(|copy| copy.call(GRADIENT, (context, reading))));
        }
        for (place, (is_frozen, gradient)) in places.into_iter().zip(join_all(calls).await?) {
            let weight = &self.weights[place];
            if is_frozen != weight.is_frozen() {
                let name = weight.stored_name();
                return Err(invalid(format!("only some copies of the tied `{name}` are frozen")));
            }
            if let Some(gradient) = gradient {
                gradient.check_fits(weight.tensor()).map_err(error)?;
                terms.push((place, gradient));
            }
        }
        Ok(terms)
    }

    /// Runs `change`, and passes what it has changed on to the followers. If there are any, it blocks.
    pub(crate) fn change_all_copies(
        &self,
        updates: Updates<Candle>,
        by: Option<ContextId>,
        change: impl FnOnce(Access<'_>) -> Result<()>,
    ) -> Result<()> {
        let version = |weight: &Weight| weight.parameter().version();
        let leaders = self.weights.iter().zip(&self.followers).filter(|(_, it)| !it.is_empty());
        let before =
            Vec::from_iter(leaders.map(|(weight, copies)| (weight, copies, version(weight))));
        let outcome = change(Access::Owner(&updates, by));
        let mut calls = Vec::new();
        for (weight, copies, _) in before.into_iter().filter(|(it, _, old)| version(it) != *old) {
            let news = (version(weight), weight.values().map_err(error)?, by);
            calls.extend(copies.iter().map(|copy| copy.call(FOLLOW, news.clone())));
        }
        // A follower needs its own worker's turn, and that worker may be waiting for a follower here.
        drop(updates);
        calls.into_iter().map(RpcFuture::wait).fold(outcome, Result::and)
    }
}

pub(super) fn serve(builder: Builder) -> Builder {
    builder
        .serve(GRADIENT, |call, (weight, (context, reading))| async move {
            let (weight, context) = (weight.local().await?, Context::find(call.worker(), context)?);
            let is_frozen = weight.is_frozen();
            Ok((is_frozen, if is_frozen { None } else { reading.read(&context, weight.tensor())? }))
        })
        .serve(FOLLOW, |call, (weight, (version, values, by))| async move {
            let weight = weight.local().await?;
            let copy = Weight::clone(&weight);
            // The steps of several trainers may overtake each other on the way.
            let is_due = move || weight.follow(version);
            Ok(tying::overwrite(call.worker(), (copy, values), by, is_due).await?)
        })
}
