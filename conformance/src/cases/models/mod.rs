//! Optimizers, remote modules, pipelines, embeddings and checkpoints, which are written for candle.

mod arithmetic;
mod checkpoints;
mod embeddings;
mod modules;
mod optimizers;
mod pipelines;
mod team;

use crate::harness::{Case, family};

pub(super) fn cases() -> Vec<Case> {
    let modules = [
        arithmetic::cases(),
        optimizers::cases(),
        modules::cases(),
        pipelines::cases(),
        embeddings::cases(),
        checkpoints::cases(),
    ];
    family("models", modules.into_iter().flatten())
}
