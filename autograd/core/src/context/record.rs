//! The edges and gradients of one context on one worker.
//!
//! It lies under the tape's lock, so nothing here calls the engine, or clones or drops a value of
//! its. Those are behind an `Arc`, and are handed back to be dropped once the lock is free.

use std::any::Any;
use std::sync::{Arc, Weak};

use gradwire_core::{Error, ErrorKind, Incarnation, Result, WorkerInfo};
use rustc_hash::FxHashMap;

use super::overlaps::Overlaps;
use super::samples::Samples;
use super::total::Total;
use crate::engine::{Engine, Held, TensorId};
use crate::ids::{Edge, EdgeSerial, PassId};
use crate::parameter::Moment;

/// What a context has recorded on one worker.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// How many edges begin here: tensors that were sent and need gradients.
    pub edges_out: u64,
    /// How many edges end here.
    pub edges_in: u64,
    /// How many gradients have come back along the edges that begin here, over all passes.
    pub gradients_in: u64,
    /// How many parameters have a gradient here.
    pub parameters: u64,
    /// The workers to which this one has carried the context, by rank.
    pub callees: Vec<WorkerInfo>,
}

/// Tensors at which a walk or a sweep may begin.
pub(crate) type Roots<E> = Arc<Held<E>>;

/// Where an edge begins.
pub(crate) enum Sent<E: Engine> {
    Held {
        tensor: Roots<E>,
        at: Moment,
    },
    /// The graph has been freed. These are the edges that it led to, which the pass that freed it may
    /// still have to discover.
    Spent(Arc<[Edge]>),
}

/// Where an edge ends.
struct Received {
    edge: Edge,
    /// Whether a gradient has taken it. That may still be on its way.
    is_used: bool,
}

pub(crate) struct Recorded<E: Engine> {
    /// By serial.
    sent: Vec<Sent<E>>,
    pub(crate) overlaps: Overlaps,
    pub(crate) samples: Samples,
    received: FxHashMap<TensorId, Received>,
    edges_in: u64,
    /// The edges whose received tensors were dropped unused, by the sender that is yet to be told.
    unused: FxHashMap<Incarnation, Vec<EdgeSerial>>,
    pub(super) gradients: FxHashMap<TensorId, Total<E::Gradient>>,
    pub(crate) gradients_in: u64,
    /// Sorted. They are told when the context closes.
    pub(crate) callees: Vec<WorkerInfo>,
    /// The passes that have work here. What one is, only the layer above knows.
    pub(crate) passes: FxHashMap<PassId, Weak<dyn Any + Send + Sync>>,
    /// Deep graphs, kept so that it is the context that drops them and not the program.
    pub(crate) kept: Vec<Roots<E>>,
}

impl<E: Engine> Default for Recorded<E> {
    fn default() -> Self {
        Self {
            sent: Vec::new(),
            overlaps: Overlaps::default(),
            samples: Samples::default(),
            received: FxHashMap::default(),
            edges_in: 0,
            unused: FxHashMap::default(),
            gradients: FxHashMap::default(),
            gradients_in: 0,
            callees: Vec::new(),
            passes: FxHashMap::default(),
            kept: Vec::new(),
        }
    }
}

impl<E: Engine> Recorded<E> {
    pub(crate) fn add_callee(&mut self, callee: &WorkerInfo) {
        if let Err(place) = self.callees.binary_search(callee) {
            self.callees.insert(place, callee.clone());
        }
    }

    pub(crate) fn next_serial(&self) -> EdgeSerial {
        EdgeSerial(self.sent.len() as u64)
    }

    pub(crate) fn add_sent(&mut self, tensor: Roots<E>, has_graph: bool, at: Moment) {
        if has_graph {
            self.overlaps.hold(self.next_serial());
        }
        self.sent.push(Sent::Held { tensor, at });
    }

    pub(crate) fn sent(&self, serial: EdgeSerial) -> Result<&Sent<E>> {
        usize::try_from(serial.0).ok().and_then(|index| self.sent.get(index)).ok_or_else(|| {
            Error::new(ErrorKind::Decode, format!("a pass names the unknown edge {}", serial.0))
        })
    }

    /// The tensors of those of `serials` that have not been freed.
    pub(crate) fn roots(&self, serials: &[EdgeSerial]) -> Vec<Roots<E>> {
        let root = |&serial| match self.sent(serial) {
            Ok(Sent::Held { tensor, .. }) => Some(tensor.clone()),
            _ => None,
        };
        serials.iter().filter_map(root).collect()
    }

    /// Takes the graph from under an edge. A parameter has none, so its edge serves any number of passes.
    #[must_use]
    pub(crate) fn spend(&mut self, serial: EdgeSerial, onward: &Arc<[Edge]>) -> Option<Roots<E>> {
        if !self.overlaps.free(serial) {
            return None;
        }
        match std::mem::replace(&mut self.sent[serial.0 as usize], Sent::Spent(onward.clone())) {
            Sent::Held { tensor, .. } => Some(tensor),
            Sent::Spent(_) => None,
        }
    }

    pub(crate) fn add_received(&mut self, tensor: TensorId, edge: Edge) {
        self.received.insert(tensor, Received { edge, is_used: false });
        self.edges_in += 1;
    }

    /// How many received tensors may still be in use.
    pub(crate) fn received_count(&self) -> usize {
        self.received.len()
    }

    /// The edge that brought `tensor`, if one did.
    pub(crate) fn edge_of(&self, tensor: TensorId) -> Option<&Edge> {
        self.received.get(&tensor).map(|received| &received.edge)
    }

    /// The same, for a gradient that is about to take it.
    pub(crate) fn use_edge_of(&mut self, tensor: TensorId) -> Option<Edge> {
        let received = self.received.get_mut(&tensor)?;
        received.is_used = true;
        Some(received.edge.clone())
    }

    /// A used edge is not reported: the news could overtake its gradient.
    pub(crate) fn forget_received(&mut self, tensor: TensorId) {
        if let Some(Received { edge, is_used: false }) = self.received.remove(&tensor) {
            self.unused.entry(edge.sender.incarnation()).or_default().push(edge.serial);
        }
    }

    /// Takes at most `most` of the edges that `sender` is to free.
    pub(crate) fn take_unused(&mut self, sender: Incarnation, most: usize) -> Vec<EdgeSerial> {
        let Some(unused) = self.unused.get_mut(&sender) else { return Vec::new() };
        unused.split_off(unused.len().saturating_sub(most))
    }

    pub(crate) fn report(&self) -> Report {
        Report {
            edges_out: self.sent.len() as u64,
            edges_in: self.edges_in,
            gradients_in: self.gradients_in,
            parameters: self.gradients.len() as u64,
            callees: self.callees.clone(),
        }
    }
}
