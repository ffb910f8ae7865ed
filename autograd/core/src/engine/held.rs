//! Tensors that this crate keeps on an engine's behalf.

use std::ops::Deref;
use std::sync::Arc;

use smallvec::SmallVec;

use super::guard::dispose;
use super::interface::Engine;

/// Tensors that are let go through [`Engine::discard`], since each may own a deep graph.
pub(crate) struct Held<E: Engine>(SmallVec<[E::Tensor; 1]>);

impl<E: Engine> Held<E> {
    pub(crate) fn one(tensor: E::Tensor) -> Self {
        Self(SmallVec::from_buf([tensor]))
    }

    pub(crate) fn concat(parts: &[Arc<Self>]) -> Self {
        let mut all = Self::default();
        parts.iter().for_each(|part| all.extend(part));
        all
    }

    pub(crate) fn extend(&mut self, tensors: &[E::Tensor]) {
        tensors.iter().for_each(|tensor| self.0.push(tensor.clone()));
    }

    pub(crate) fn reverse(&mut self) {
        self.0.reverse();
    }
}

impl<E: Engine> Default for Held<E> {
    fn default() -> Self {
        Self(SmallVec::new())
    }
}

impl<E: Engine> From<&[E::Tensor]> for Held<E> {
    fn from(tensors: &[E::Tensor]) -> Self {
        let mut held = Self::default();
        held.extend(tensors);
        held
    }
}

impl<E: Engine> Deref for Held<E> {
    type Target = [E::Tensor];

    fn deref(&self) -> &[E::Tensor] {
        &self.0
    }
}

impl<E: Engine> Drop for Held<E> {
    fn drop(&mut self) {
        self.0.drain(..).for_each(|tensor| dispose(|| E::discard(tensor)));
    }
}
