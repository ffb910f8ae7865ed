//! Data-parallel replicas.

mod deaths;
mod mistakes;
#[cfg(feature = "candle")]
mod models;
mod newcomers;
mod steps;
mod trainee;

use crate::harness::{Case, family};

pub(super) fn cases() -> Vec<Case> {
    let modules = [
        deaths::cases(),
        steps::cases(),
        newcomers::cases(),
        mistakes::cases(),
        #[cfg(feature = "candle")]
        models::cases(),
    ];
    family("replicas", modules.into_iter().flatten())
}
