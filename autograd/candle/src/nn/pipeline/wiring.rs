//! Which stage takes which tensor from where.

use std::collections::{BTreeMap, BTreeSet};

use gradwire_core::{RRef, Result};

use super::batch::Batch;
use super::stage::{Fetched, Job, KEEP, Outputs, Precision};
use crate::error::invalid;
use crate::nn::model::Model;
use crate::nn::remote::RemoteModule;

#[derive(Clone, Debug)]
pub(super) struct Stage {
    pub(super) module: RemoteModule,
    pub(super) takes: Vec<String>,
    pub(super) gives: Vec<String>,
}

/// The latest of the `earlier` stages that gives `name`, and which of its outputs that is.
fn source(earlier: &[Stage], name: &str) -> Option<(usize, usize)> {
    let output = |stage: &Stage| stage.gives.iter().position(|given| given == name);
    earlier.iter().enumerate().rev().find_map(|(index, stage)| Some((index, output(stage)?)))
}

/// Fails unless every tensor that is taken is there, and every stage and input is of use.
pub(super) fn check(stages: &[Stage], batch: &Batch) -> Result<()> {
    let (mut idle_stages, mut idle_inputs) = (BTreeSet::new(), BTreeSet::from_iter(batch.names()));
    for (index, Stage { takes, gives, .. }) in stages.iter().enumerate() {
        for name in takes {
            match source(&stages[..index], name) {
                Some((earlier, _)) => _ = idle_stages.remove(&earlier),
                None if batch.get(name).is_some() => _ = idle_inputs.remove(name),
                None => {
                    let cause = "which neither the batch nor an earlier stage gives";
                    return Err(invalid(format!("stage {index} takes `{name}`, {cause}")));
                }
            }
        }
        if BTreeSet::from_iter(gives).len() < gives.len() {
            return Err(invalid(format!("stage {index} gives a name twice: {gives:?}")));
        }
        idle_stages.insert(index);
    }
    idle_stages.pop_last().ok_or_else(|| invalid("a pipeline needs a stage"))?;
    match (idle_stages.first(), idle_inputs.first()) {
        (Some(index), _) => Err(invalid(format!("no later stage takes what stage {index} gives"))),
        (_, Some(name)) => Err(invalid(format!("no stage takes the batch's `{name}`"))),
        (None, None) => Ok(()),
    }
}

/// Starts all stages but the last on a micro-batch that has been checked, and gives the last one's job.
pub(super) fn start<'a>(
    stages: &'a [Stage],
    batch: &Batch,
    precision: Precision,
) -> Result<(&'a RRef<Model>, Job)> {
    let job = |stage: &Stage, outputs: &[RRef<Outputs>]| {
        let (mut given, mut fetched) = (Vec::new(), BTreeMap::new());
        for (place, name) in stage.takes.iter().enumerate() {
            let Some((earlier, index)) = source(&stages[..outputs.len()], name) else {
                given.extend(batch.get(name).map(|tensor| (place, tensor.clone())));
                continue;
            };
            let (from, (indices, places)) = (outputs[earlier].clone(), Default::default());
            let fetched = fetched.entry(earlier).or_insert(Fetched { from, indices, places });
            fetched.indices.push(index);
            fetched.places.push(place);
        }
        Job {
            given,
            fetched: fetched.into_values().collect(),
            precision,
            outputs: stage.gives.len(),
        }
    };
    let (last, earlier) = stages.split_last().ok_or_else(|| invalid("a pipeline needs a stage"))?;
    let mut outputs = Vec::new();
    for stage in earlier {
        outputs.push(stage.module.reference().remote(KEEP, job(stage, &outputs))?);
    }
    Ok((last.module.reference(), job(last, &outputs)))
}
