//! A parameter's gradient as a few partial sums, so that adding to it costs about what is added.
//!
//! A sparse gradient grows with every term, and summing each into the whole would be quadratic. So a
//! term is summed only with parts that are not much larger. Dense ones are alike, and make one part.

use std::sync::Arc;

use gradwire_core::Result;
use smallvec::SmallVec;

use crate::engine::Guarded;

/// Each part is more than twice as large as the next. Clones share them.
pub(crate) struct Total<G>(SmallVec<[Part<G>; 1]>);

struct Part<G> {
    gradient: Arc<Guarded<G>>,
    size: usize,
}

/// What an engine does with its gradients.
pub(crate) struct Arithmetic<G> {
    pub(crate) add: fn(&G, &G) -> Result<G>,
    pub(crate) size: fn(&G) -> usize,
}

impl<G> Total<G> {
    pub(crate) fn new() -> Self {
        Self(SmallVec::new())
    }

    pub(crate) fn plus(&self, more: &Arc<Guarded<G>>, with: &Arithmetic<G>) -> Result<Self> {
        let Self(mut parts) = self.clone();
        let mut sum = Part { gradient: more.clone(), size: (with.size)(more) };
        while let Some(part) = parts.last().filter(|part| part.size / 2 <= sum.size) {
            let gradient = Arc::new(Guarded::new((with.add)(&part.gradient, &sum.gradient)?));
            sum = Part { size: (with.size)(&gradient), gradient };
            parts.pop();
        }
        parts.push(sum);
        Ok(Self(parts))
    }

    /// The sum of the parts, if there are any.
    pub(crate) fn whole(&self, with: &Arithmetic<G>) -> Result<Option<Arc<Guarded<G>>>> {
        let mut parts = self.0.iter().rev().map(|part| &part.gradient);
        let Some(smallest) = parts.next().cloned() else { return Ok(None) };
        let add = |sum: Arc<Guarded<G>>, part: &Arc<Guarded<G>>| {
            Ok(Arc::new(Guarded::new((with.add)(part, &sum)?)))
        };
        parts.try_fold(smallest, add).map(Some)
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        let address = |part: &Part<G>| Arc::as_ptr(&part.gradient);
        self.0.iter().map(address).eq(other.0.iter().map(address))
    }
}

impl<G> Clone for Total<G> {
    fn clone(&self) -> Self {
        Self(self.0.iter().map(|part| Part { gradient: part.gradient.clone(), ..*part }).collect())
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    thread_local! {
        static ROWS_COPIED: Cell<usize> = const { Cell::new(0) };
    }

    fn total_of_rows(count: usize, size: fn(&Vec<usize>) -> usize) -> Result<Total<Vec<usize>>> {
        let add = |left: &Vec<usize>, right: &Vec<usize>| {
            ROWS_COPIED.set(ROWS_COPIED.get() + left.len() + right.len());
            Ok([&left[..], right].concat())
        };
        let (with, mut total) = (Arithmetic { add, size }, Total::new());
        for row in 0..count {
            total = total.plus(&Arc::new(Guarded::new(vec![row])), &with)?;
        }
        assert_eq!(**total.whole(&with)?.unwrap(), Vec::from_iter(0..count));
        Ok(total)
    }

    #[test]
    fn each_row_of_a_sparse_gradient_is_copied_a_few_times() -> Result<()> {
        assert!(total_of_rows(4000, Vec::len)?.0.len() <= 12);
        assert!(ROWS_COPIED.get() < 20 * 4000, "{}", ROWS_COPIED.get());
        Ok(())
    }

    #[test]
    fn gradients_of_one_size_are_summed_at_once() -> Result<()> {
        assert_eq!((total_of_rows(9, |_| 0)?.0.len(), total_of_rows(9, |_| 100)?.0.len()), (1, 1));
        Ok(())
    }
}
