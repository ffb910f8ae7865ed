//! The arithmetic of attention, for one block of one head's queries at a time.
//!
//! A block's scores stay in the cache, and the backward pass computes them again. Under a causal mask a
//! block skips the keys that none of its queries sees.

use candle_core::{Result, Tensor};
use rayon::prelude::*;

use crate::float::read3;
use crate::kernels::{Matrix, Real, Write, dot, is_worth_threads, multiply, softmax, vectorized};
use crate::nn::layers::dropout::Mask;
use crate::nn::ops::record::{Backward, Gradients, gradient_of, record};

const BLOCK: usize = 64;

/// Where the queries, the keys or the values lie.
#[derive(Clone, Copy)]
pub(super) struct Part {
    pub(super) input: usize,
    /// Their first column, and how far apart their positions are.
    pub(super) offset: usize,
    pub(super) stride: usize,
}

pub(super) struct Heads {
    pub(super) parts: [Part; 3],
    pub(super) batch: usize,
    pub(super) queries: usize,
    pub(super) keys: usize,
    pub(super) count: usize,
    /// How many heads of queries share one of keys.
    pub(super) group: usize,
    pub(super) width: usize,
    pub(super) is_causal: bool,
    pub(super) scale: f64,
    pub(super) key_mask: Option<Vec<u8>>,
    pub(super) dropout: Option<Vec<Mask>>,
}

/// Some queries of one head of one row of the batch, and how many keys the last of them sees.
#[derive(Clone, Copy)]
struct Block {
    row: usize,
    head: usize,
    first: usize,
    queries: usize,
    keys: usize,
}

impl Heads {
    fn blocks(&self, row: usize) -> impl Iterator<Item = Block> {
        let firsts = (0..self.queries).step_by(BLOCK).filter(|_| self.keys > 0);
        (0..self.count).flat_map(move |head| {
            firsts.clone().map(move |first| {
                let queries = BLOCK.min(self.queries - first);
                Block { row, head, first, queries, keys: self.seen_by(first + queries - 1) }
            })
        })
    }

    fn seen_by(&self, query: usize) -> usize {
        if self.is_causal { self.keys - self.queries + query + 1 } else { self.keys }
    }

    /// Where the block's queries, keys and values begin, within their rows of the batch.
    fn starts(&self, block: Block) -> [usize; 3] {
        let ([query, key, value], shared) = (self.parts, block.head / self.group * self.width);
        let own = block.first * query.stride + block.head * self.width;
        [query.offset + own, key.offset + shared, value.offset + shared]
    }

    fn operands<'a, F>(&self, inputs: [&'a [F]; 3], block: Block) -> [Matrix<'a, F>; 3] {
        let (starts, rows) = (self.starts(block), [block.queries, block.keys, block.keys]);
        std::array::from_fn(|part| {
            let start = block.row * (inputs[part].len() / self.batch) + starts[part];
            Matrix::new(&inputs[part][start..], rows[part], self.width, self.parts[part].stride)
        })
    }

    fn output_start(&self, block: Block) -> usize {
        (block.first * self.count + block.head) * self.width
    }

    fn mask(&self, block: Block, query: usize) -> Option<Mask> {
        let index = (block.head as u64) << 32 | (block.first + query) as u64;
        Some(self.dropout.as_ref()?[block.row].part(index))
    }

    /// Fills `scores` with the block's probabilities, before dropout.
    fn probabilities<F: Real>(&self, block: Block, operands: [Matrix<'_, F>; 3], scores: &mut [F]) {
        let [query, key, _] = operands;
        multiply((scores, block.keys), Write::Replace, F::of(self.scale), query, key.t());
        let key_mask = self.key_mask.as_ref().map(|mask| &mask[block.row * self.keys..]);
        vectorized(
            #[inline(always)]
            || {
                for (query, scores) in scores.chunks_exact_mut(block.keys).enumerate() {
                    let seen = self.seen_by(block.first + query) as u32;
                    for (key, score) in scores.iter_mut().enumerate() {
                        *score = if (key as u32) < seen { *score } else { F::NEG_INFINITY };
                    }
                    for (score, &is_seen) in scores.iter_mut().zip(key_mask.unwrap_or_default()) {
                        *score = if is_seen != 0 { *score } else { F::NEG_INFINITY };
                    }
                    softmax(scores);
                }
            },
        );
    }

    /// Calls `work` with each row of the batch, and with that row's part of each of `results`.
    fn for_each_row<F: Real>(
        &self,
        results: &mut [Vec<F>],
        work: impl Fn(usize, Vec<&mut [F]>) + Sync,
    ) {
        let mut rows = Vec::from_iter((0..self.batch).map(|_| Vec::new()));
        for all in results.iter_mut().filter(|_| self.batch * self.queries * self.keys > 0) {
            let length = all.len() / self.batch;
            rows.iter_mut().zip(all.chunks_mut(length)).for_each(|(row, part)| row.push(part));
        }
        let work = |(row, results)| work(row, results);
        if is_worth_threads(self.batch * self.count * self.queries * self.keys) {
            rows.into_par_iter().enumerate().for_each(work);
        } else {
            rows.into_iter().enumerate().for_each(work);
        }
    }

    pub(super) fn forward<F: Real>(self, inputs: &[Tensor]) -> Result<Tensor> {
        let stride = self.count * self.width;
        let mut output = [vec![F::zero(); self.batch * self.queries * stride]];
        read3(self.parts.map(|part| &inputs[part.input]).into(), |query: &[F], key, value| {
            self.for_each_row(&mut output, |row, mut output| {
                let mut scores = vec![F::zero(); BLOCK.min(self.queries) * self.keys];
                for block in self.blocks(row) {
                    let operands = self.operands([query, key, value], block);
                    let scores = &mut scores[..block.queries * block.keys];
                    self.probabilities(block, operands, scores);
                    self.drop_out(block, scores);
                    let scores = Matrix::new(scores, block.queries, block.keys, block.keys);
                    let result = (&mut output[0][self.output_start(block)..], stride);
                    multiply(result, Write::Replace, F::one(), scores, operands[2]);
                }
            });
        })?;
        let ([output], shape) = (output, (self.batch, self.queries, stride));
        record(&Vec::from_iter(inputs), (output, shape), move |it| self.backward::<F>(it))
    }

    fn drop_out<F: Real>(&self, block: Block, scores: &mut [F]) {
        vectorized(
            #[inline(always)]
            || {
                for (query, scores) in scores.chunks_exact_mut(block.keys).enumerate() {
                    let Some(mask) = self.mask(block, query) else { return };
                    mask.apply(scores);
                }
            },
        );
    }

    fn backward<F: Real>(&self, backward: Backward<'_>) -> Result<Gradients> {
        let inputs = &backward.inputs[..=self.parts[2].input];
        let mut results = Vec::from_iter(inputs.iter().map(|x| vec![F::zero(); x.elem_count()]));
        read3(self.parts.map(|part| inputs[part.input]).into(), |query: &[F], key, value| {
            crate::float::read(backward.gradient, |gradient: &[F]| {
                self.for_each_row(&mut results, |row, results| {
                    self.backward_row(row, [query, key, value], gradient, results);
                });
            })
        })??;
        let mut gradients = Gradients::default();
        for ((gradient, input), result) in gradients.iter_mut().zip(inputs).zip(results) {
            *gradient = gradient_of(input, result)?;
        }
        Ok(gradients)
    }

    fn backward_row<F: Real>(
        &self,
        row: usize,
        inputs: [&[F]; 3],
        gradient: &[F],
        mut results: Vec<&mut [F]>,
    ) {
        let (stride, scale) = (self.count * self.width, F::of(self.scale));
        let mut scratch = vec![F::zero(); 2 * BLOCK.min(self.queries) * self.keys];
        for block in self.blocks(row) {
            let operands @ [query, key, value] = self.operands(inputs, block);
            let start = row * self.queries * stride + self.output_start(block);
            let gradient = Matrix::new(&gradient[start..], block.queries, self.width, stride);
            let length = block.queries * block.keys;
            let (scores, for_scores) = scratch[..2 * length].split_at_mut(length);
            self.probabilities(block, operands, scores);
            multiply((for_scores, block.keys), Write::Replace, F::one(), gradient, value.t());
            self.drop_out(block, for_scores);
            through_softmax(scores, for_scores, block.keys);
            self.drop_out(block, scores);

            let [scores, for_scores] = [&*scores, &*for_scores]
                .map(|all| Matrix::new(all, block.queries, block.keys, block.keys));
            let products = [
                (scale, for_scores, key),
                (scale, for_scores.t(), query),
                (F::one(), scores.t(), gradient),
            ];
            for ((part, start), (scale, left, right)) in
                self.parts.into_iter().zip(self.starts(block)).zip(products)
            {
                let result = (&mut results[part.input][start..], part.stride);
                multiply(result, Write::Add, scale, left, right);
            }
        }
    }
}

/// Turns the gradient of rows of `probabilities` into that of their scores.
fn through_softmax<F: Real>(probabilities: &[F], gradient: &mut [F], width: usize) {
    vectorized(
        #[inline(always)]
        || {
            for (row, gradient) in probabilities.chunks(width).zip(gradient.chunks_mut(width)) {
                let mean = dot(row, gradient);
                for (gradient, &probability) in gradient.iter_mut().zip(row) {
                    *gradient = (probability * (*gradient - mean)).flush();
                }
            }
        },
    );
}
