//! The hook through which a worker's calls carry contexts and leave edges.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use gradwire_core::{
    Ambient, Builder, CallInfo, Error, ErrorKind, Extension, Message, ReplyHook, Result, Worker,
    WorkerInfo,
};
use parking_lot::Mutex;

use crate::context::current::Inside;
use crate::context::tape::Tape;
use crate::context::{headers, release, table::Table};
use crate::engine::Engine;
use crate::parameter::Ledger;
use crate::pass;

/// Gives the worker that `builder` makes gradient contexts for the engine `E`.
///
/// A worker has one engine, and all workers that share a context must have the same.
pub fn install<E: Engine>(builder: Builder) -> Builder {
    let ledger = Arc::new(Ledger::default());
    let autograd = Autograd::<E> {
        table: Mutex::default(),
        outside: Arc::new(Inside::new(ledger.clone(), None)),
        ledger,
        passes_begun: AtomicU64::new(0),
        passes_running: AtomicU64::new(0),
    };
    pass::protocol::serve::<E>(release::serve::<E>(builder.extension(Arc::new(autograd))))
}

/// All that one worker knows about gradients.
pub(crate) struct Autograd<E: Engine> {
    pub(crate) table: Mutex<Table<E>>,
    pub(crate) ledger: Arc<Ledger>,
    /// The state of every request that is in no context.
    outside: Arc<Inside<E>>,
    pub(crate) passes_begun: AtomicU64,
    pub(crate) passes_running: AtomicU64,
}

impl<E: Engine> Autograd<E> {
    pub(crate) fn of(worker: &Worker) -> Result<Arc<Self>> {
        worker.extension().ok_or_else(|| {
            let (worker, engine) = (worker.info(), std::any::type_name::<E>());
            let message = format!(
                "worker {worker} has no gradient contexts for `{engine}`: \
                 pass its builder through `install`"
            );
            Error::new(ErrorKind::Invalid, message)
        })
    }

    /// The context that the running code is in, open or not.
    pub(crate) fn current(&self) -> Option<Arc<Tape<E>>> {
        Inside::current(&self.ledger)
    }

    pub(crate) fn inside(&self, tape: Arc<Tape<E>>) -> Inside<E> {
        Inside::new(self.ledger.clone(), Some(tape))
    }
}

impl<E: Engine> Extension for Autograd<E> {
    fn capture(&self) -> Option<Arc<dyn Ambient>> {
        Some(Arc::new(self.inside(self.current()?)))
    }

    fn on_call(&self, call: &CallInfo<'_>, request: &mut Message) -> Result<Option<ReplyHook>> {
        let tape = if call.control { None } else { self.current() };
        let tape = tape.filter(|tape| headers::write_request(tape, call.peer, request));
        self.ledger.copy_lent_parameters::<E>(request);
        Ok(tape.map(|tape| {
            let callee = call.peer.clone();
            Box::new(move |reply: Result<&mut Message, &Error>| {
                reply.map_or(Ok(()), |reply| headers::read_edges(&tape, &callee, reply))
            }) as ReplyHook
        }))
    }

    fn on_request(
        &self,
        call: &CallInfo<'_>,
        request: &mut Message,
    ) -> Result<Option<Arc<dyn Ambient>>> {
        let tape = match headers::read_context(request)? {
            Some(origin) => self.admit(call.worker, origin, call.peer)?,
            None => None,
        };
        let Some(tape) = tape else { return Ok(Some(self.outside.clone())) };
        headers::read_edges(&tape, call.peer, request)?;
        Ok(Some(Arc::new(self.inside(tape))))
    }

    fn on_peer_gone(&self, worker: &Worker, peer: &WorkerInfo) {
        self.peer_gone(worker, peer);
    }

    fn on_stop(&self) {
        let tapes = self.table.lock().stop();
        tapes.iter().for_each(|tape| drop(tape.close()));
    }

    fn counts(&self) -> Vec<(&'static str, u64)> {
        vec![
            ("gradient_contexts", self.table.lock().len() as u64),
            ("backward_passes", self.passes_running.load(Ordering::SeqCst)),
        ]
    }
}
