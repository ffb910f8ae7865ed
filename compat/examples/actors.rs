//! Actors and a learner: each actor plays with a copy of the policy, and the learner improves it.
//!
//! The game is a corridor with a prize in the middle, and the method is REINFORCE. No gradient crosses
//! the wire, so the learner uses candle's own `backward`. Run it alone, or under `gradwire run -n 3`.

use std::collections::BTreeMap;

use gradwire::candle_core::{self, DType, Device, Tensor};
use gradwire::candle_nn::ops::{log_softmax, softmax};
use gradwire::nn::{Linear, Model, Weights};
use gradwire::optim::{Adam, LocalOptimizer};
use gradwire::{
    Error, ErrorKind, Failure, Group, LocalMeeting, RemoteFn, Worker, block_on, join_all,
};
use serde::{Deserialize, Serialize};

const CELLS: u32 = 9;
const PRIZE: u32 = CELLS / 2;
const MOVES_ALLOWED: usize = 8;
const EPISODES: usize = 16;

/// From the policy's weights and a seed, to some episodes.
const PLAY: RemoteFn<(BTreeMap<String, Tensor>, u64), Vec<Episode>> = RemoteFn::new("play");

type Episode = Vec<Move>;

#[derive(Serialize, Deserialize)]
struct Move {
    cell: u32,
    goes_right: bool,
    /// The discounted reward from here on.
    worth: f32,
}

fn layers(weights: &Weights) -> candle_core::Result<Linear> {
    Linear::without_bias(weights, CELLS as usize, 2)
}

/// A row for each cell, with the scores of going left and of going right.
fn scores(policy: &Model) -> candle_core::Result<Tensor> {
    policy.forward(&Tensor::eye(CELLS as usize, DType::F32, &Device::Cpu)?)
}

fn play(values: &BTreeMap<String, Tensor>, seed: u64) -> Result<Vec<Episode>, Failure> {
    let policy = Model::build_from("policy", values, layers)?;
    let chances: Vec<Vec<f32>> = softmax(&scores(&policy)?, 1)?.to_vec2()?;
    let mut random = fastrand::Rng::with_seed(seed);
    let episode = |_| {
        let (mut cell, mut moves) = (if random.bool() { 0 } else { CELLS - 1 }, Vec::new());
        while cell != PRIZE && moves.len() < MOVES_ALLOWED {
            let goes_right = random.f32() < chances[cell as usize][1];
            moves.push(Move { cell, goes_right, worth: 0.0 });
            cell = if goes_right { (cell + 1).min(CELLS - 1) } else { cell.saturating_sub(1) };
        }
        for (distance, earlier) in (0..).zip(moves.iter_mut().rev()) {
            earlier.worth = f32::from(cell == PRIZE) * 0.9f32.powi(distance);
        }
        moves
    };
    Ok((0..EPISODES).map(episode).collect())
}

fn loss(policy: &Model, moves: &[&Move]) -> candle_core::Result<Tensor> {
    let taken = moves.iter().map(|made| made.cell * 2 + u32::from(made.goes_right));
    let taken = Tensor::from_iter(taken, &Device::Cpu)?;
    let worth = Tensor::from_iter(moves.iter().map(|made| made.worth), &Device::Cpu)?;
    let likelihood = log_softmax(&scores(policy)?, 1)?.flatten_all()?.index_select(&taken, 0)?;
    (likelihood * worth)?.mean_all()?.neg()
}

async fn learn(worker: &Worker) -> Result<(), Failure> {
    let policy = Model::build("policy", 0, layers)?;
    let mut optimizer = LocalOptimizer::new(policy.parameters(), Adam::new(0.1))?;
    let (actors, mut random) = (worker.roster().split_off(1), fastrand::Rng::with_seed(0));
    for round in 1..=200 {
        let values = policy.values()?;
        let calls =
            actors.iter().map(|actor| worker.call(actor, PLAY, (values.clone(), random.u64(..))));
        let episodes = Vec::from_iter(join_all(calls).await?.into_iter().flatten());
        if episodes.iter().all(|moves| moves.len() == PRIZE as usize) {
            println!(
                "in round {round}, all {} episodes went straight to the prize",
                episodes.len()
            );
            return Ok(());
        }
        optimizer.step(&loss(&policy, &Vec::from_iter(episodes.iter().flatten()))?.backward()?)?;
    }
    Err("the actors still wander".into())
}

async fn run(group: Group) -> gradwire::Result<()> {
    let rank = group.rank();
    let name = if rank == 0 { "learner".to_owned() } else { format!("actor{rank}") };
    let builder =
        gradwire::worker(name).serve_blocking(PLAY, |_, (values, seed)| play(&values, seed));
    let worker = builder.join(group).await?;
    if rank == 0 {
        learn(&worker).await?;
    }
    worker.shutdown().await
}

fn main() -> gradwire::Result<()> {
    let meeting = LocalMeeting::new();
    let groups = match Group::try_from_env()? {
        Some(group) if group.size() == Some(1) => {
            return Err(Error::new(ErrorKind::Invalid, "there is no actor"));
        }
        Some(group) => vec![group],
        None => (0..3).map(|rank| Group::fixed(meeting.clone(), rank, 3)).collect(),
    };
    block_on(join_all(groups.into_iter().map(run))).map(drop)
}

#[test]
fn the_actors_find_the_shortest_way() {
    let (done, outcome) = std::sync::mpsc::channel();
    std::thread::spawn(move || done.send(main()));
    outcome.recv_timeout(std::time::Duration::from_secs(300)).unwrap().unwrap();
}

#[test]
fn weights_of_another_model_are_refused() {
    let other = Model::build("other", 0, layers).unwrap().values().unwrap();
    let error = play(&other, 0).err().unwrap().to_string();
    assert!(error.contains("no values for the weight `policy.weight`"), "{error}");
}
