//! A replica's steps, with `gradwire.replica._state.State` as its state.
//!
//! Its futures are polled on the thread that called, so that is where the model computes.

use std::future::ready;

use bytemuck::try_cast_slice;
use gradwire::collectives::replica::{self, Options, Part, Totals, Values};
use gradwire::{Buffer, Failure, Result};
use gradwire_autograd_core::tensor::ElementType;
use parking_lot::{Mutex, MutexGuard};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::error::{OrRaise, failure};
use crate::memory::{self, Block};
use crate::process::{Object, Process, Unforked, call_in};
use crate::waiting::wait;
use crate::worker::{Worker, limit};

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
        let element_type = if is_f64 { ElementType::F64 } else { ElementType::F32 };
        let (_, buffer) = memory::export(term, element_type, Some(term))?;
        let values = match buffer.as_bytes() {
            [] => return Ok(()),
            bytes if is_f64 => try_cast_slice(bytes).map(Values::F64),
            bytes => try_cast_slice(bytes).map(Values::F32),
        };
        let values = values.map_err(|_| PyValueError::new_err("a gradient is not aligned"))?;
        self.0.get()?.add(part, values).or_raise(term.py())
    }
}

#[pyclass(frozen, module = "gradwire._native")]
pub(crate) struct Replica(Unforked<Mutex<replica::Replica<State>>>);

impl Replica {
    fn lock(&self) -> PyResult<MutexGuard<'_, replica::Replica<State>>> {
        let busy = || PyRuntimeError::new_err("this replica is in the middle of a step");
        self.0.get()?.try_lock().ok_or_else(busy)
    }
}

#[pymethods]
impl Replica {
    /// Each of the `parts` is a length, whether it is of `f64`, and whether it is rare.
    #[new]
    fn join(
        worker: &Worker,
        state: &Bound<'_, PyAny>,
        parts: Vec<(usize, bool, bool)>,
        team: (String, Option<Vec<u32>>),
        steps: u64,
        timeout: f64,
    ) -> PyResult<Self> {
        let part = |(length, is_f64, is_rare)| {
            let part = if is_f64 { Part::f64(length) } else { Part::f32(length) };
            if is_rare { part.rare() } else { part }
        };
        let (py, parts) = (state.py(), Vec::from_iter(parts.into_iter().map(part)));
        let (name, ranks) = team;
        let options = Options::new().named(name).resuming_after(steps).timeout(limit(timeout));
        let options =
            options.among(move |it| ranks.as_ref().is_none_or(|ranks| ranks.contains(&it.rank())));
        let state = State { object: Object::new(state), parts: parts.len() };
        let joining = replica::Replica::join(worker.get()?, state, &parts, options);
        Ok(Self(Unforked::new(Mutex::new(wait(py, joining)?.or_raise(py)?))))
    }

    fn step(&self, shards: usize, compute: &Bound<'_, PyAny>) -> PyResult<f64> {
        let (py, compute, mut replica) = (compute.py(), compute.clone().unbind(), self.lock()?);
        let step = replica.step(shards, |shard| {
            let shard = Shard(Unforked::new(shard));
            ready(in_python(|py| call_in(compute.bind(py), (shard,))?.extract()))
        });
        wait(py, step)?.or_raise(py)
    }

    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        wait(py, self.lock()?.finish())?.or_raise(py)
    }

    /// Its number of steps, and the replicas' names and ranks.
    fn standing(&self) -> PyResult<(u64, Vec<(String, u32)>)> {
        let replica = self.lock()?;
        let members = replica.members().iter().map(|it| (it.name().into(), it.rank()));
        Ok((replica.steps(), members.collect()))
    }
}
