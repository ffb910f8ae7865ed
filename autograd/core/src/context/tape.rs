//! One worker's record of one context.

use std::any::Any;
use std::sync::{Arc, Weak};

use gradwire_core::{Error, ErrorKind, Result, WorkerInfo};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::plan::Plan;
use crate::engine::{EdgeRecorder, Engine, Held, Role, TensorId};
use crate::ids::{ContextId, ContextSerial, Edge, EdgeSerial, PassId};
use crate::parameter::{Moment, UpdateLog};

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

/// Where an edge begins.
pub(crate) enum Sent<E: Engine> {
    Held {
        tensor: Held<E>,
        at: Moment,
    },
    /// A pass has freed the graph. These are the edges that it led to, which the same pass may
    /// still have to discover.
    Spent(Arc<[Edge]>),
}

pub(crate) struct Tape<E: Engine> {
    pub(crate) id: ContextId,
    pub(crate) opener: WorkerInfo,
    /// When the context reached this worker.
    pub(crate) since: Moment,
    pub(crate) update_log: Arc<UpdateLog>,
    /// `None` once the context has closed.
    recorded: Mutex<Option<Recorded<E>>>,
}

pub(crate) struct Recorded<E: Engine> {
    /// By serial.
    pub(crate) sent: Vec<Sent<E>>,
    /// The edges with a graph that was still held when they were last listed, and all later ones.
    unspent: Vec<EdgeSerial>,
    pub(crate) received: FxHashMap<TensorId, Edge>,
    pub(crate) gradients: FxHashMap<TensorId, E::Gradient>,
    pub(crate) gradients_in: u64,
    /// Sorted. They are told when the context closes.
    pub(crate) callees: Vec<WorkerInfo>,
    /// The plan for a pass that has no loss here, and how many edges there were when it was made.
    pub(crate) plan: Option<(usize, Arc<Plan>)>,
    /// The passes that have work here. What one is, only the layer above knows.
    pub(crate) passes: FxHashMap<PassId, Weak<dyn Any + Send + Sync>>,
    /// Deep graphs, kept so that it is the context that drops them and not the program.
    pub(crate) kept: Held<E>,
}

impl<E: Engine> Tape<E> {
    pub(crate) fn new(
        opener: WorkerInfo,
        serial: ContextSerial,
        update_log: &Arc<UpdateLog>,
    ) -> Arc<Self> {
        let recorded = Recorded {
            sent: Vec::new(),
            unspent: Vec::new(),
            received: FxHashMap::default(),
            gradients: FxHashMap::default(),
            gradients_in: 0,
            callees: Vec::new(),
            plan: None,
            passes: FxHashMap::default(),
            kept: Held::default(),
        };
        Arc::new(Self {
            id: ContextId { opener: opener.incarnation(), serial },
            opener,
            since: update_log.now(),
            update_log: update_log.clone(),
            recorded: Mutex::new(Some(recorded)),
        })
    }

    /// Works on the record, or fails if the context has closed.
    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut Recorded<E>) -> T) -> Result<T> {
        self.recorded.lock().as_mut().map(work).ok_or_else(|| self.id.stale())
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        self.with(|_| ())
    }

    pub(crate) fn is_open(&self) -> bool {
        self.recorded.lock().is_some()
    }

    /// Takes the record, if nobody has before.
    pub(crate) fn close(&self) -> Option<Recorded<E>> {
        self.recorded.lock().take()
    }

    /// The edges at which gradients of `roots` would leave this worker.
    pub(crate) fn edges_under(&self, roots: &[E::Tensor]) -> Result<Vec<Edge>> {
        let mut reached = Vec::new();
        E::trace(roots, |_, tensor| reached.push(tensor))?;
        self.with(|recorded| {
            reached.iter().filter_map(|tensor| recorded.received.get(tensor)).cloned().collect()
        })
    }
}

impl<E: Engine> EdgeRecorder<E> for Tape<E> {
    fn record_received(&self, tensor: &E::Tensor, edge: Edge) {
        let tensor = E::id(tensor);
        // In a closed context the tensor is a constant.
        let _ = self.with(|recorded| recorded.received.insert(tensor, edge));
    }
}

impl<E: Engine> Recorded<E> {
    pub(crate) fn add_callee(&mut self, callee: &WorkerInfo) {
        if let Err(place) = self.callees.binary_search(callee) {
            self.callees.insert(place, callee.clone());
        }
    }

    pub(crate) fn add_sent(&mut self, tensor: &[E::Tensor], at: Moment) -> EdgeSerial {
        let serial = EdgeSerial(self.sent.len() as u64);
        self.sent.push(Sent::Held { tensor: tensor.into(), at });
        if E::role(&tensor[0]) == Role::Computed {
            self.unspent.push(serial);
        }
        serial
    }

    pub(crate) fn sent(&self, serial: EdgeSerial) -> Result<&Sent<E>> {
        usize::try_from(serial.0).ok().and_then(|index| self.sent.get(index)).ok_or_else(|| {
            Error::new(ErrorKind::Decode, format!("a pass names the unknown edge {}", serial.0))
        })
    }

    /// Frees the graph under an edge. A parameter has none, so its edge serves any number of passes.
    pub(crate) fn spend(&mut self, serial: EdgeSerial, onward: &Arc<[Edge]>) {
        let sent = &mut self.sent[serial.0 as usize];
        if matches!(sent, Sent::Held { tensor, .. } if E::role(&tensor[0]) == Role::Computed) {
            *sent = Sent::Spent(onward.clone());
        }
    }

    /// The edges that have graphs which have not been freed, oldest first.
    pub(crate) fn unspent(&mut self) -> Vec<EdgeSerial> {
        self.unspent.retain(|&serial| matches!(self.sent[serial.0 as usize], Sent::Held { .. }));
        self.unspent.clone()
    }

    pub(crate) fn report(&self) -> Report {
        Report {
            edges_out: self.sent.len() as u64,
            edges_in: self.received.len() as u64,
            gradients_in: self.gradients_in,
            parameters: self.gradients.len() as u64,
            callees: self.callees.clone(),
        }
    }
}
