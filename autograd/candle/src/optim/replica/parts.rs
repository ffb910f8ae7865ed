//! The weights of an optimizer as the parts that a replica sums.
//!
//! A weight's part holds its gradient, and a running statistic's how a forward pass has changed it. Gradients
//! are summed densely. For a rule that leaves absent rows alone, a second part says which rows came.

use std::iter::zip;

use candle_core::{Device, Tensor};
use gradwire_collectives::replica::{Part, Shard, Totals, Values};
use gradwire_core::Result;

use super::owner::Entry;
use crate::engine::{Gradient, Rows};
use crate::error::{error, invalid};
use crate::float::{self, Float, widen};
use crate::optim::gradients::Terms;

/// A share, and a weight's place in it.
pub(super) type Position = (usize, usize);

struct Placed {
    entry: Entry,
    part: usize,
    rows_part: Option<usize>,
}

pub(super) struct Parts {
    shares: Vec<Vec<Placed>>,
    pub(super) list: Vec<Part>,
}

impl Parts {
    pub(super) fn new(shares: Vec<Vec<Entry>>) -> Self {
        let mut list = Vec::new();
        let mut push = |part| {
            list.push(part);
            list.len() - 1
        };
        let mut place = |entry: Entry| {
            let length = entry.shape.iter().product();
            let part = if entry.is_f64 { Part::f64(length) } else { Part::f32(length) };
            let part = push(if entry.is_frozen && !entry.is_statistic {
                part.maybe_unused()
            } else {
                part
            });
            let rows = entry.shape.first().filter(|_| entry.ignores_zeros);
            Placed {
                part,
                rows_part: rows.map(|&rows| push(Part::f32(rows).maybe_unused())),
                entry,
            }
        };
        let shares = shares.into_iter().map(|all| all.into_iter().map(&mut place).collect());
        Self { shares: shares.collect(), list }
    }

    pub(super) fn has_statistics(&self) -> bool {
        self.shares.iter().flatten().any(|placed| placed.entry.is_statistic)
    }

    fn at(&self, (share, place): Position) -> Result<&Placed> {
        self.shares[share].get(place).ok_or_else(|| invalid(format!("no weight is at {place}")))
    }

    pub(super) fn add_gradient(&self, shard: &Shard, at: Position, term: &Gradient) -> Result<()> {
        let placed = self.at(at)?;
        if placed.entry.is_statistic {
            return Ok(());
        }
        add(shard, placed, &term.to_dense().map_err(error)?)?;
        if let (Gradient::Rows(rows), Some(part)) = (term, placed.rows_part) {
            let mut came = vec![0.0; rows.table_rows()];
            rows.indices().iter().for_each(|&row| came[row as usize] = 1.0);
            shard.add(part, Values::F32(&came))?;
        }
        Ok(())
    }

    /// Adds how the statistics of each share have changed.
    pub(super) fn add_changes(
        &self,
        shard: &Shard,
        before: &[Terms],
        after: &[Terms],
    ) -> Result<()> {
        for (share, (before, after)) in zip(before, after).enumerate() {
            for ((place, before), (_, after)) in zip(before, after) {
                let change = (after.values() - before.values()).map_err(error)?;
                add(shard, self.at((share, *place))?, &change)?;
            }
        }
        Ok(())
    }

    /// For each share, the mean gradients of those weights that have any.
    pub(super) fn gradients(&self, totals: Totals<'_>) -> Result<Vec<Terms>> {
        let of_share = |weights: &Vec<Placed>| {
            let mut terms = Terms::new();
            for (place, placed) in weights.iter().enumerate().filter(|it| !it.1.entry.is_statistic)
            {
                let Some(dense) = mean(totals, placed)? else { continue };
                terms.push(match placed.rows_part.and_then(|part| totals.sum(part)) {
                    Some(Values::F32(came)) => (place, Gradient::Rows(rows_of(&dense, came)?)),
                    _ => (place, Gradient::Dense(dense)),
                });
            }
            Ok(terms)
        };
        self.shares.iter().map(of_share).collect::<candle_core::Result<_>>().map_err(error)
    }

    /// Changes the `statistics` of each share by the mean of what the shards did to them.
    pub(super) fn advance(&self, statistics: &mut [Terms], totals: Totals<'_>) -> Result<()> {
        for (share, terms) in statistics.iter_mut().enumerate() {
            for (place, values) in terms {
                if let Some(change) = mean(totals, self.at((share, *place))?).map_err(error)? {
                    *values = values.map(|before| before + change).map_err(error)?;
                }
            }
        }
        Ok(())
    }
}

fn add(shard: &Shard, placed: &Placed, term: &Tensor) -> Result<()> {
    let term = widen(term).map_err(error)?;
    let added = match placed.entry.is_f64 {
        true => float::read(&term, |all| shard.add(placed.part, Values::F64(all))),
        false => float::read(&term, |all| shard.add(placed.part, Values::F32(all))),
    };
    added.map_err(error)?
}

fn mean(totals: Totals<'_>, placed: &Placed) -> candle_core::Result<Option<Tensor>> {
    fn scaled<F: Float>(sum: &[F], factor: f64, shape: &[usize]) -> candle_core::Result<Tensor> {
        let factor = F::from_f64(factor);
        Tensor::from_vec(sum.iter().map(|&sum| sum * factor).collect(), shape, &Device::Cpu)
    }
    let (factor, shape) = (totals.weight().recip(), &placed.entry.shape);
    let mean = totals.sum(placed.part).map(|sum| match sum {
        Values::F32(sum) => scaled(sum, factor, shape),
        Values::F64(sum) => scaled(sum, factor, shape),
    });
    mean.transpose()
}

/// The rows that `came` in sparse terms, and any others that a dense one has changed.
fn rows_of(dense: &Tensor, came: &[f32]) -> candle_core::Result<Rows> {
    let width = dense.elem_count().checked_div(came.len()).unwrap_or(0);
    let is_changed = |row: usize, all: &[u8]| all[row * width..][..width].contains(&1);
    let indices = float::read(&dense.ne(0.0)?, |all: &[u8]| {
        let rows = (0..came.len()).filter(|&row| came[row] > 0.0 || is_changed(row, all));
        Vec::from_iter(rows.map(|row| row as u32))
    })?;
    let values = dense.index_select(&Tensor::new(&indices[..], &Device::Cpu)?, 0)?;
    Rows::new(came.len(), &indices, &values)
}
