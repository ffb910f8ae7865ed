//! Optimizers, remote modules, pipelines, embeddings and checkpoints, which are written for candle.

mod arithmetic;
mod checkpoints;
mod embeddings;
mod inference;
mod modules;
mod optimizers;
mod pipelines;
pub(super) mod team;
mod tuning;
mod tying;
mod wiring;

use crate::harness::{Case, family};

pub(super) fn cases() -> Vec<Case> {
    let modules = [
        arithmetic::cases(),
        optimizers::cases(),
        modules::cases(),
        pipelines::cases(),
        wiring::cases(),
        tying::cases(),
        inference::cases(),
        tuning::cases(),
        embeddings::cases(),
        checkpoints::cases(),
    ];
    family("models", modules.into_iter().flatten())
}
