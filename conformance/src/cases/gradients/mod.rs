//! Gradient contexts and backward passes. Each case is written once, and runs on every engine.

mod cleanup;
mod contexts;
mod failures;
mod foreign;
mod graphs;
mod growth;
mod hosting;
mod lab;
#[cfg(feature = "candle")]
mod layouts;
mod math;
mod passes;
mod random;
#[cfg(feature = "candle")]
mod recordings;
#[cfg(feature = "candle")]
mod tensors;
mod unused;
mod waiting;
mod watched;

use self::math::Math;
use crate::harness::{Case, family};
use crate::tiny::Tiny;

/// The case that runs the function `body` on the engine `E`.
macro_rules! engine_case {
    ($body:ident $(, $row:literal)*) => {
        Case::new(format!("{}_on_{}", stringify!($body), E::NAME), &[$($row),*], $body::<E>)
    };
}
use engine_case;

pub(super) fn cases() -> Vec<Case> {
    let watched = family(
        "gradients",
        [growth::cases(), foreign::cases(), hosting::cases()].into_iter().flatten(),
    );
    let cases = on::<Tiny>().chain(watched);
    #[cfg(feature = "candle")]
    let cases = cases
        .chain(on::<gradwire_autograd::candle::Candle>())
        .chain(tensors::cases())
        .chain(layouts::cases())
        .chain(recordings::cases());
    cases.collect()
}

fn on<E: Math>() -> impl Iterator<Item = Case> {
    let gradients = [
        contexts::cases::<E>(),
        graphs::cases::<E>(),
        passes::cases::<E>(),
        failures::cases::<E>(),
        unused::cases::<E>(),
        waiting::cases::<E>(),
        random::cases::<E>(),
    ];
    let gradients = family("gradients", gradients.into_iter().flatten());
    gradients.into_iter().chain(family("cleanup", cleanup::cases::<E>()))
}
