//! A model for replicas whose arithmetic is exact, so that no order of summation shows in it.
//!
//! Its gradients depend on all of its weights, so a shard that is lost, repeated or late shows for ever.

use gradwire_collectives::replica::{Part, Shard, State, Totals, Values};
use gradwire_core::{Failure, Result, wire};
use serde::{Deserialize, Serialize};

const LENGTHS: [usize; 4] = [3, 5, 2, 2];
const MODULUS: u64 = 1_000_003;

/// Whole weights, each with a momentum.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exact {
    weights: [Vec<u64>; 4],
    momenta: [Vec<u64>; 4],
}

/// What one shard adds to one part.
pub struct Term {
    part: usize,
    values: Vec<u8>,
}

impl Term {
    /// Adds it to `shard`.
    pub fn add_to(&self, shard: &Shard) -> Result<()> {
        let values = self.values.iter().copied();
        match self.part {
            0 => shard.add(0, Values::F64(&Vec::from_iter(values.map(f64::from)))),
            part => shard.add(part, Values::F32(&Vec::from_iter(values.map(f32::from)))),
        }
    }
}

impl Exact {
    /// They lie in three buckets.
    pub fn parts() -> [Part; 4] {
        let [first, second, third, last] = LENGTHS;
        [Part::f64(first), Part::f32(second), Part::f32(third), Part::f32(last).maybe_unused()]
    }

    /// One with first weights that differ with `seed`.
    pub fn new(seed: u64) -> Self {
        let filled = |value| LENGTHS.map(|length| vec![value; length]);
        Self { weights: filled(seed % MODULUS), momenta: filled(0) }
    }

    /// Of its weights.
    pub fn hash(&self) -> u64 {
        let mix = |hash: u64, weight: &u64| (hash ^ weight).wrapping_mul(0x100_0000_01b3);
        self.weights.iter().flatten().fold(1, mix)
    }

    /// A shard's weight, loss and terms. Some parts get none, and now and then the first gets a late one.
    pub fn shard(&self, step: u64, shard: usize) -> (f64, f64, Vec<Term>) {
        let mut rng = fastrand::Rng::with_seed(self.hash() ^ step << 32 ^ shard as u64);
        let mut terms = Vec::new();
        for (part, one_in) in [(0, 1), (2, 3), (3, 12), (1, 1), (0, 12)] {
            if rng.u8(..one_in) == 0 {
                terms.push(Term { part, values: (0..LENGTHS[part]).map(|_| rng.u8(..)).collect() });
            }
        }
        (rng.u8(1..4).into(), rng.u8(..).into(), terms)
    }

    /// Adds a shard's terms, and gives its loss.
    pub fn compute(&self, step: u64, shard: &Shard) -> Result<f64> {
        let (weight, loss, terms) = self.shard(step, shard.index());
        shard.set_weight(weight)?;
        terms.iter().try_for_each(|term| term.add_to(shard)).map(|()| loss)
    }

    /// Makes a step with no replica's help, and gives its loss.
    pub fn step_alone(&mut self, step: u64, shards: usize) -> f64 {
        let (mut sums, mut total, mut losses) = (<[Option<Vec<f64>>; 4]>::default(), 0.0, 0.0);
        for (weight, loss, terms) in (0..shards).map(|shard| self.shard(step, shard)) {
            (total, losses) = (total + weight, losses + weight * loss);
            for Term { part, values } in terms {
                let sum = sums[part].get_or_insert_with(|| vec![0.0; values.len()]);
                sum.iter_mut().zip(values).for_each(|(sum, it)| *sum += weight * f64::from(it));
            }
        }
        self.update(sums, total);
        losses / total
    }

    fn update(&mut self, sums: [Option<Vec<f64>>; 4], weight: f64) {
        for (part, sum) in sums.into_iter().enumerate() {
            for (place, sum) in sum.into_iter().flatten().enumerate() {
                let (own, momentum) =
                    (&mut self.weights[part][place], &mut self.momenta[part][place]);
                *momentum = (*momentum * 7 + sum as u64 + 1) % MODULUS;
                *own = (*own * 3 + *momentum + weight as u64) % MODULUS;
            }
        }
    }
}

impl State for Exact {
    async fn apply(&mut self, totals: Totals<'_>) -> Result<(), Failure> {
        let widen = |sum| match sum {
            Values::F32(all) => all.iter().copied().map(f64::from).collect(),
            Values::F64(all) => all.to_vec(),
        };
        self.update(std::array::from_fn(|part| totals.sum(part).map(widen)), totals.weight());
        Ok(())
    }

    async fn save(&mut self) -> Result<Vec<u8>, Failure> {
        Ok(wire::to_bytes(self)?)
    }

    async fn load(&mut self, saved: Vec<u8>) -> Result<(), Failure> {
        *self = wire::from_bytes(&saved)?;
        Ok(())
    }

    async fn digest(&mut self) -> Result<u64, Failure> {
        Ok(self.hash())
    }
}
