//! How long training stands still when one of three replicas is killed or frozen.
//!
//! This process is no replica. It starts them, strikes one, and hears the others' longest step.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use gradwire::collectives::replica::{Options, Part, Replica, State, Totals, Values};
use gradwire::{Failure, Worker, wire};
use harness::{Peer, Sample};

pub const REPLICAS: u32 = 3;
/// The default of ten seconds would only make each launch longer.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(1);

const SHARDS: usize = 6;
/// As many as the perceptron of `ddp-mlp` has.
const WEIGHTS: usize = 203_530;
/// Before the fault, and again after it.
const STEPS: u64 = 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    Kill,
    Freeze,
}

/// Each step adds its gradients, which are whole numbers, so a shard that is lost or repeated shows.
struct Weights(Vec<f32>);

impl State for Weights {
    async fn apply(&mut self, totals: Totals<'_>) -> Result<(), Failure> {
        let Some(Values::F32(sums)) = totals.sum(0) else { return Err("no gradient".into()) };
        self.0.iter_mut().zip(sums).for_each(|(weight, sum)| *weight += sum);
        Ok(())
    }

    async fn save(&mut self) -> Result<Vec<u8>, Failure> {
        Ok(wire::to_bytes(&self.0)?)
    }

    async fn load(&mut self, saved: Vec<u8>) -> Result<(), Failure> {
        self.0 = wire::from_bytes(&saved)?;
        Ok(())
    }

    async fn digest(&mut self) -> Result<u64, Failure> {
        Ok(self.0.iter().map(|weight| u64::from(weight.to_bits())).sum())
    }
}

/// The longest time in milliseconds from the end of one step to the end of the next, on any survivor.
pub fn longest_gap(fault: Fault, victim: usize) -> Result<Sample> {
    let replicas = (0..REPLICAS).map(|rank| Peer::start(rank, Stdio::piped()));
    let mut replicas = replicas.collect::<Result<Vec<_>>>()?;
    let meeting = replicas[0].hear()?;
    for replica in &mut replicas[1..] {
        replica.hear()?;
        replica.tell(&meeting)?;
    }
    for replica in &mut replicas {
        replica.hear()?;
    }
    let victim = replicas.remove(victim);
    match fault {
        Fault::Kill => drop(victim),
        Fault::Freeze => victim.freeze()?,
    }
    let mut longest = 0f64;
    for survivor in &mut replicas {
        longest = longest.max(survivor.hear()?.parse()?);
    }
    Ok(Sample::of(longest))
}

/// What each replica does. It prints a line once training is under way, and then its longest step.
pub async fn train(worker: &Worker) -> Result<()> {
    let (weights, parts) = (Weights(vec![0.0; WEIGHTS]), [Part::f32(WEIGHTS)]);
    let mut replica = Replica::join(worker, weights, &parts, Options::new()).await?;
    let gradients = &Vec::from_iter((1..=SHARDS).map(|shard| vec![shard as f32; WEIGHTS]));
    let (mut longest, mut last, mut steps_since_fault) = (Duration::ZERO, Instant::now(), 0);
    loop {
        // The loss is the same everywhere, so through it the survivors agree on their last step.
        let loss = f64::from(steps_since_fault >= STEPS);
        let step = replica.step(SHARDS, |shard| async move {
            shard.add(0, Values::F32(&gradients[shard.index()]))?;
            Ok(loss)
        });
        if step.await? > 0.0 {
            break;
        }
        longest = longest.max(last.elapsed());
        last = Instant::now();
        steps_since_fault += u64::from(replica.members().len() < REPLICAS as usize);
        if replica.steps() == STEPS {
            longest = Duration::ZERO;
            println!("training");
        }
    }
    let expected = (replica.steps() as usize * (1..=SHARDS).sum::<usize>()) as f32;
    ensure!(replica.state().0.iter().all(|&weight| weight == expected), "the weights are wrong");
    replica.finish().await?;
    worker.shutdown().await?;
    println!("{}", longest.as_secs_f64() * 1e3);
    Ok(())
}
