//! Saving on several owners, and going on in a new group.

use std::fs;
use std::ops::Range;
use std::pin::pin;

use futures_util::FutureExt;
use gradwire_autograd::candle::WorkerExt;
use gradwire_autograd::checkpoint::Checkpoints;
use gradwire_autograd::optim::{Adam, DistributedOptimizer, Schedule, Sgd};
use gradwire_core::{ErrorKind, Result, join_all};

use super::team::{Placed, Team, dense, matrix};
use crate::harness::{Case, Outcome, Rig, case, eventually, fails_with};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(a_new_group_goes_on_as_if_unbroken, "OPT-12"),
        case!(a_save_that_an_owner_cuts_short_leaves_the_previous, "OPT-12"),
        case!(a_save_dropped_at_any_point_leaves_a_whole_checkpoint, "OPT-12").once(),
        case!(damage_to_one_share_changes_no_owners_weights, "OPT-12"),
    ]
}

/// Two layers, each with an optimizer of its own, in a new group.
struct Run {
    team: Team,
    layers: [Placed; 2],
    optimizers: [DistributedOptimizer; 2],
    checkpoints: Checkpoints,
}

impl Run {
    async fn start(rig: &Rig, owners: [u32; 2]) -> Outcome<Self> {
        let team = Team::new(rig, 3).await?;
        let first = team.place(owners[0], dense("first", 3, 4)?).await?;
        let second = team.place(owners[1], dense("second", 4, 2)?).await?;
        let adam = team.optimizer(&[&first], Adam::new(0.1)).await?;
        let sgd = team.optimizer(&[&second], Sgd::new(0.1).momentum(0.9)).await?;
        let optimizers = [adam.schedule(Schedule::cosine(8, 0.0)), sgd];
        let checkpoints = Checkpoints::new(rig.dir().join("checkpoints"));
        Ok(Self { team, layers: [first, second], optimizers, checkpoints })
    }

    async fn train(&self, steps: Range<usize>) -> Result<()> {
        for step in steps {
            let step = self.team.driver().autograd(async |context| {
                let hidden = self.layers[0].module.forward(&matrix(2, 3, step)).await?;
                context.backward(&self.layers[1].module.forward(&hidden).await?.sum_all()?).await?;
                Ok(join_all(self.optimizers.iter().map(|own| own.step(&context))).await?)
            });
            step.await?;
        }
        Ok(())
    }

    async fn save(&self, steps: usize) -> Result<()> {
        self.checkpoints.save(self.team.driver(), &self.optimizers, &steps).await
    }

    async fn load(&self) -> Result<Option<usize>> {
        self.checkpoints.load(self.team.driver(), &self.optimizers).await
    }

    fn values(&self) -> Vec<f64> {
        self.layers.iter().flat_map(Placed::values).collect()
    }
}

async fn a_new_group_goes_on_as_if_unbroken(rig: &Rig) -> Outcome {
    let unbroken = Run::start(rig, [1, 2]).await?;
    assert_eq!(unbroken.load().await?, None);
    unbroken.train(0..3).await?;
    unbroken.save(3).await?;
    unbroken.train(3..6).await?;

    let resumed = Run::start(rig, [2, 0]).await?;
    assert_eq!(resumed.load().await?, Some(3));
    assert_ne!(resumed.values(), unbroken.values());
    resumed.train(3..6).await?;
    assert_eq!(resumed.values(), unbroken.values());
    Ok(())
}

async fn a_save_that_an_owner_cuts_short_leaves_the_previous(rig: &Rig) -> Outcome {
    let broken = Run::start(rig, [1, 2]).await?;
    broken.train(0..1).await?;
    broken.save(1).await?;
    let saved = broken.values();
    broken.train(1..2).await?;
    broken.team.workers[2].stop();
    fails_with(broken.save(2).await, ErrorKind::Connection, &[]);
    let unfinished = rig.dir().join("checkpoints/checkpoint-000002");
    assert!(unfinished.join("share-0.safetensors").exists());

    let resumed = Run::start(rig, [1, 2]).await?;
    assert_eq!((resumed.load().await?, resumed.values()), (Some(1), saved));
    resumed.save(1).await?;
    assert!(!unfinished.exists());
    Ok(())
}

async fn a_save_dropped_at_any_point_leaves_a_whole_checkpoint(rig: &Rig) -> Outcome {
    let (run, reader) = (Run::start(rig, [1, 2]).await?, Run::start(rig, [1, 2]).await?);
    run.save(0).await?;
    let mut history = vec![run.values()];
    let at_rest =
        || run.team.workers.iter().all(|worker| worker.snapshot().counts["work.active"] == 0);
    for polls in 1.. {
        run.train(polls - 1..polls).await?;
        history.push(run.values());
        let mut outcome = None;
        {
            let mut save = pin!(run.save(polls));
            for poll in 0..polls {
                if poll > 0 {
                    eventually("the save can go on", at_rest).await?;
                }
                outcome = outcome.or_else(|| save.as_mut().now_or_never());
            }
        }
        eventually("the save has ended", at_rest).await?;
        let steps = reader.load().await?.ok_or("there is no checkpoint")?;
        assert_eq!(reader.values(), history[steps], "after {polls} polls");
        if outcome.transpose()?.is_some() {
            assert_eq!(steps, polls);
            break;
        }
    }
    Ok(())
}

async fn damage_to_one_share_changes_no_owners_weights(rig: &Rig) -> Outcome {
    let run = Run::start(rig, [1, 2]).await?;
    run.save(0).await?;
    run.train(0..1).await?;
    let (before, file) = (run.values(), "checkpoint-000001/share-1.safetensors");
    let path = rig.dir().join("checkpoints").join(file);
    let mut bytes = fs::read(&path)?;
    *bytes.last_mut().ok_or("the share is empty")? ^= 1;
    fs::write(&path, bytes)?;
    fails_with(run.load().await, ErrorKind::Decode, &[file, "tensor `second.weight", "checksum"]);
    assert_eq!(run.values(), before);
    Ok(())
}
