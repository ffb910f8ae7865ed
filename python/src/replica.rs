//! A replica's steps, with `gradwire.replica._state.State` as its state.
//!
//! Its futures are polled on the thread that called, so that is where the model computes.

use std::convert::identity;
use std::future::ready;

use gradwire::collectives::replica::{self, Options, Part, Totals, Values};
use gradwire::{Buffer, Failure, Result};
use parking_lot::{Mutex, MutexGuard};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::error::{OrRaise, failure};
use crate::memory::{Block, Elements};
use crate::process::{Object, Process, Unforked, call_in};
use crate::waiting::wait;
use crate::worker::{Worker, describe, limit};

struct State {
    object: Object,
    parts: usize,
}

fn in_python<T>(work: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T, Failure> {
    Ok(Process::attach(|py| work(py).map_err(|exception| failure(py, exception)))??)
}

impl State {
    fn method<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
        self.object.bind(py).getattr(name)
    }
}

impl replica::State for State {
    async fn apply(&mut self, totals: Totals<'_>) -> Result<(), Failure> {
        let factor = totals.weight().recip();
        let mean = |part| {
            Block::new(match totals.sum(part)? {
                Values::F32(all) => {
                    Buffer::from_vec(all.iter().map(|it| it * factor as f32).collect())
                }
                Values::F64(all) => Buffer::from_vec(all.iter().map(|it| it * factor).collect()),
            })
        };
        let means = Vec::from_iter((0..self.parts).map(mean));
        in_python(|py| call_in(&self.method(py, "apply")?, (means,)).map(drop))
    }

    async fn save(&mut self) -> Result<Vec<u8>, Failure> {
        in_python(|py| {
            let saved = self.method(py, "save")?.call0()?;
            Ok(saved.cast::<PyBytes>()?.as_bytes().to_vec())
        })
    }

    async fn load(&mut self, saved: Vec<u8>) -> Result<(), Failure> {
        in_python(|py| call_in(&self.method(py, "load")?, (saved,)).map(drop))
    }

    async fn digest(&mut self) -> Result<u64, Failure> {
        in_python(|py| self.method(py, "digest")?.call0()?.extract())
    }
}

#[pyclass(frozen, module = "gradwire._native")]
pub(crate) struct Shard(Unforked<replica::Shard>);

#[pymethods]
impl Shard {
    #[getter]
    fn index(&self) -> PyResult<usize> {
        Ok(self.0.get()?.index())
    }

    fn set_weight(&self, py: Python<'_>, weight: f64) -> PyResult<()> {
        self.0.get()?.set_weight(weight).or_raise(py)
    }

    /// `term` is contiguous, on the CPU, and of the part's type.
    fn add(&self, part: usize, term: &Bound<'_, PyAny>, is_f64: bool) -> PyResult<()> {
        let shard = self.0.get()?;
        let added = if is_f64 {
            shard.add(part, Values::F64(Elements::of(term, identity)?.as_ref()))
        } else {
            shard.add(part, Values::F32(Elements::of(term, identity)?.as_ref()))
        };
        added.or_raise(term.py())
    }
}

#[pyclass(frozen, module = "gradwire._native")]
pub(crate) struct Replica {
    replica: Unforked<Mutex<replica::Replica<State>>>,
    worker: Py<Worker>,
}

/// A replica whose wait is interrupted cannot go on, so it leaves, and the others do not wait for it.
fn wait_or_leave<T: Send>(
    worker: &Bound<'_, Worker>,
    future: impl Future<Output = Result<T>> + Send,
) -> PyResult<T> {
    let py = worker.py();
    match wait(py, future) {
        Ok(outcome) => outcome.or_raise(py),
        Err(interrupt) => {
            let why = format!("its program was ended by {}", interrupt.get_type(py).name()?);
            worker.get().abandon(py, &why).and(Err(interrupt))
        }
    }
}

impl Replica {
    fn lock(&self) -> PyResult<MutexGuard<'_, replica::Replica<State>>> {
        let busy = || PyRuntimeError::new_err("this replica is in the middle of a step");
        self.replica.get()?.try_lock().ok_or_else(busy)
    }
}

#[pymethods]
impl Replica {
    /// Each of the `parts` is a length, whether it is of `f64`, and whether it is rare.
    #[new]
    fn join(
        worker: &Bound<'_, Worker>,
        state: &Bound<'_, PyAny>,
        parts: Vec<(usize, bool, bool)>,
        team: (String, Option<Vec<u32>>),
        steps: u64,
        timeout: f64,
    ) -> PyResult<Self> {
        let part = |(length, is_f64, is_rare)| {
            let part = if is_f64 { Part::f64(length) } else { Part::f32(length) };
            if is_rare { part.maybe_unused() } else { part }
        };
        let parts = Vec::from_iter(parts.into_iter().map(part));
        let (name, ranks) = team;
        let options = Options::new().named(name).resuming_after(steps).timeout(limit(timeout));
        let options =
            options.among(move |it| ranks.as_ref().is_none_or(|ranks| ranks.contains(&it.rank())));
        let state = State { object: Object::new(state), parts: parts.len() };
        let joining = replica::Replica::join(worker.get().get()?, state, &parts, options);
        let replica = Unforked::new(Mutex::new(wait_or_leave(worker, joining)?));
        Ok(Self { replica, worker: worker.clone().unbind() })
    }

    fn step(&self, shards: usize, compute: &Bound<'_, PyAny>) -> PyResult<f64> {
        let (py, compute, mut replica) = (compute.py(), compute.clone().unbind(), self.lock()?);
        let step = replica.step(shards, |shard| {
            let shard = Shard(Unforked::new(shard));
            ready(in_python(|py| call_in(compute.bind(py), (shard,))?.extract()))
        });
        wait_or_leave(self.worker.bind(py), step)
    }

    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        wait_or_leave(self.worker.bind(py), self.lock()?.finish())
    }

    /// Its number of steps, and the replicas' names and ranks.
    fn standing(&self) -> PyResult<(u64, Vec<(String, u32)>)> {
        let replica = self.lock()?;
        Ok((replica.steps(), replica.members().iter().map(describe).collect()))
    }
}
