//! Saving on several owners, and going on in a new group.

use std::ffi::OsStr;
use std::fs;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::pin::pin;
use std::time::Duration;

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
        case!(saves_that_wait_hold_no_threads, "OPT-12").once(),
        case!(saves_at_any_point_of_a_load_leave_it_whole, "OPT-12").once(),
        case!(any_path_will_do, "OPT-12").once(),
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
        let team = Team::with(rig, 3, |_, builder| builder.blocking_threads(2)).await?;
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

    fn is_at_rest(&self) -> bool {
        self.team.workers.iter().all(|worker| worker.snapshot().counts["work.active"] == 0)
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
    assert_eq!(fs::read_dir(&unfinished)?.count(), 0, "the failed save still takes room");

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
    let at_rest = || run.is_at_rest();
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

async fn saves_that_wait_hold_no_threads(rig: &Rig) -> Outcome {
    let mut run = Run::start(rig, [1, 2]).await?;
    run.checkpoints = run.checkpoints.timeout(Duration::from_secs(20));
    join_all((0..20).map(|_| run.save(0))).await?;
    assert_eq!(fs::read_to_string(rig.dir().join("checkpoints/CURRENT"))?, "checkpoint-000020\n");
    Ok(())
}

async fn saves_at_any_point_of_a_load_leave_it_whole(rig: &Rig) -> Outcome {
    let (mut run, reader) = (Run::start(rig, [1, 2]).await?, Run::start(rig, [1, 2]).await?);
    run.checkpoints = run.checkpoints.keep(1);
    run.save(0).await?;
    let (saved, mut load, mut polls) = (run.values(), pin!(reader.load()), 0);
    // A save replaces the checkpoint between any two steps of the load.
    let steps = loop {
        if let Some(outcome) = load.as_mut().now_or_never() {
            break outcome?.ok_or("there is no checkpoint")?;
        }
        eventually("the load can go on", || reader.is_at_rest()).await?;
        run.train(polls..polls + 1).await?;
        polls += 1;
        run.save(polls).await?;
        assert!(polls < 20, "the load starts again and again");
    };
    assert_eq!((steps, reader.values()), (0, saved));
    run.save(polls).await?;
    assert_eq!(fs::read_dir(rig.dir().join("checkpoints"))?.count(), 3, "more than one is kept");
    Ok(())
}

async fn any_path_will_do(rig: &Rig) -> Outcome {
    let mut run = Run::start(rig, [1, 2]).await?;
    let here = std::env::current_dir()?;
    let root = std::path::PathBuf::from_iter(here.ancestors().skip(1).map(|_| ".."));
    let relative = root.join(rig.dir().strip_prefix("/")?).join("relative");
    let odd = rig.dir().join(" -é*?\n%20#{0}\\:.d/checkpoint-000001/CURRENT/");
    let mut paths = vec![relative, odd];
    if cfg!(target_os = "linux") {
        paths.push(rig.dir().join(OsStr::from_bytes(b"caf\xe9")));
    }
    for (steps, path) in paths.into_iter().enumerate() {
        run.checkpoints = Checkpoints::new(&path);
        run.save(steps).await?;
        assert_eq!(run.load().await?, Some(steps));
        assert!(path.join("checkpoint-000001/share-1.safetensors").exists());
    }
    Ok(())
}
