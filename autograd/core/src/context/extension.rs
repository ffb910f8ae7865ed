//! The hook through which a worker's calls carry contexts and leave edges.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use gradwire_core::{
    Ambient, CallInfo, Error, Extension, Message, ReplyHook, Result, Worker, WorkerInfo,
};

use super::headers;
use super::state::WorkerState;
use super::tape::Closing;
use crate::engine::Engine;
use crate::no_grad::is_grad_enabled;

impl<E: Engine> Extension for WorkerState<E> {
    fn capture(&self) -> Option<Arc<dyn Ambient>> {
        if !is_grad_enabled() {
            return Some(self.no_grad.clone());
        }
        Some(Arc::new(self.inside(self.current()?)))
    }

    fn on_call(&self, call: &CallInfo<'_>, request: &mut Message) -> Result<Option<ReplyHook>> {
        self.stacks.make_current();
        if !call.control && !is_grad_enabled() {
            headers::write_no_grad(request);
        }
        let tape = match if call.control { None } else { self.current() } {
            Some(tape) if headers::write_request(&tape, call.peer, request)? => Some(tape),
            _ => None,
        };
        self.update_log.copy_lent_parameters::<E>(request);
        let closed = self.unreleased.riders(call.peer);
        if !closed.is_empty() {
            headers::write_closed(&closed, request);
        } else if tape.is_none() {
            return Ok(None);
        }
        let (callee, unreleased) = (call.peer.clone(), self.unreleased.clone());
        Ok(Some(Box::new(move |reply: Result<&mut Message, &Error>| {
            let Ok(reply) = reply else { return Ok(()) };
            closed.into_iter().for_each(|serial| _ = unreleased.remove(&callee, serial));
            tape.map_or(Ok(()), |tape| headers::read_edges(&tape, &callee, reply))
        })))
    }

    fn on_request(
        &self,
        call: &CallInfo<'_>,
        request: &mut Message,
    ) -> Result<Option<Arc<dyn Ambient>>> {
        self.stacks.make_current();
        for serial in headers::read_closed(request)? {
            self.release(call.worker, call.peer, serial, Some(call.peer));
        }
        if headers::read_no_grad(request) {
            return Ok(Some(self.no_grad.clone()));
        }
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
        self.stacks.make_current();
        // All are closed before any is dropped, since destructors may be slow.
        drop(Vec::from_iter(tapes.iter().map(|tape| tape.close(Closing::WorkerStopped))));
    }

    fn counts(&self) -> Vec<(&'static str, u64)> {
        vec![
            ("gradient_contexts", self.table.lock().len() as u64),
            ("backward_passes", self.passes_running.load(Ordering::SeqCst)),
        ]
    }
}
