//! Collective operations on the memory of torch's tensors. `gradwire.collectives` prepares those.

use futures_channel::oneshot;
use futures_util::FutureExt;
use futures_util::future::Shared;
use gradwire::collectives::{self, Element, Reduction, bf16, f16};
use gradwire::{BoxFuture, Error, ErrorKind, Result};
use pyo3::exceptions::{PyMemoryError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::error::OrRaise;
use crate::memory::Elements;
use crate::process::{Object, Unforked};
use crate::waiting::{wait, wait_unless_ready};
use crate::worker::{Worker, limit};

/// `gradwire.collectives._running.Operation`.
#[derive(FromPyObject)]
struct Operation<'py> {
    name: PyBackedStr,
    reduction: PyBackedStr,
    root: usize,
    element: PyBackedStr,
    /// `None` if it is in place.
    input: Option<Bound<'py, PyAny>>,
    output: Bound<'py, PyAny>,
}

enum Input<T> {
    Lent(Elements<T, Object>),
    /// It shares memory with the output.
    Copied(Vec<T>),
}

impl<T: Element> Input<T> {
    fn beside(input: Elements<T, Object>, output: &Elements<T, Object>) -> PyResult<Self> {
        if !input.overlaps(output) {
            return Ok(Self::Lent(input));
        }
        let mut copy = Vec::new();
        copy.try_reserve_exact(input.as_ref().len())
            .map_err(|error| PyMemoryError::new_err(error.to_string()))?;
        copy.extend_from_slice(input.as_ref());
        Ok(Self::Copied(copy))
    }
}

impl<T: Element> AsRef<[T]> for Input<T> {
    fn as_ref(&self) -> &[T] {
        match self {
            Self::Lent(elements) => elements.as_ref(),
            Self::Copied(copy) => copy,
        }
    }
}

type Begun = BoxFuture<'static, Result<()>>;

fn boxed<T>(operation: impl Future<Output = Result<T>> + Send + 'static) -> Begun {
    Box::pin(operation.map(|outcome| outcome.map(drop)))
}

impl Operation<'_> {
    fn begin(&self, among: &collectives::Communicator) -> PyResult<Begun> {
        let begin = match &*self.element {
            "float32" => Self::begin_as::<f32>,
            "float64" => Self::begin_as::<f64>,
            "bfloat16" => Self::begin_as::<bf16>,
            "float16" => Self::begin_as::<f16>,
            "int8" => Self::begin_as::<i8>,
            "int16" => Self::begin_as::<i16>,
            "int32" => Self::begin_as::<i32>,
            "int64" => Self::begin_as::<i64>,
            "uint8" => Self::begin_as::<u8>,
            "uint16" => Self::begin_as::<u16>,
            "uint32" => Self::begin_as::<u32>,
            "uint64" => Self::begin_as::<u64>,
            other => return Err(PyTypeError::new_err(format!("no collective takes {other}"))),
        };
        begin(self, among)
    }

    fn begin_as<T: Element>(&self, among: &collectives::Communicator) -> PyResult<Begun> {
        let output = Elements::<T, _>::of(&self.output, Object::new)?;
        let input =
            self.input.as_ref().map(|it| Input::beside(Elements::of(it, Object::new)?, &output));
        Ok(match (&*self.name, input.transpose()?) {
            ("all_reduce", None) => boxed(among.all_reduce(output, self.reduction()?)),
            ("all_reduce", Some(input)) => {
                boxed(among.all_reduce_into(input, output, self.reduction()?))
            }
            ("broadcast", None) => boxed(among.broadcast(output, self.root)),
            ("reduce_scatter", Some(input)) => {
                boxed(among.reduce_scatter(input, output, self.reduction()?))
            }
            ("all_gather", Some(input)) => boxed(among.all_gather(input, output)),
            ("all_to_all", Some(input)) => boxed(among.all_to_all(input, output)),
            (other, _) => return Err(PyValueError::new_err(format!("there is no such {other}"))),
        })
    }

    fn reduction(&self) -> PyResult<Reduction> {
        match &*self.reduction {
            "SUM" => Ok(Reduction::Sum),
            "AVG" => Ok(Reduction::Mean),
            "MIN" => Ok(Reduction::Min),
            "MAX" => Ok(Reduction::Max),
            other => {
                Err(PyValueError::new_err(format!("`op` is SUM, AVG, MIN or MAX, not {other}")))
            }
        }
    }
}

#[pyclass(frozen, module = "gradwire._native")]
pub(crate) struct Communicator(Unforked<collectives::Communicator>);

impl Communicator {
    fn begin(&self, operation: &Operation<'_>) -> PyResult<Begun> {
        operation.begin(self.0.get()?).inspect_err(|_| drop(self.give_up()))
    }
}

#[pymethods]
impl Communicator {
    /// All members of the worker's view.
    #[new]
    fn new(py: Python<'_>, worker: &Worker) -> PyResult<Self> {
        let all = wait_unless_ready(py, collectives::Communicator::new(worker.get()?))?;
        Ok(Self(Unforked::new(all.or_raise(py)?)))
    }

    /// Those of its members that have the `ranks`.
    fn among(&self, py: Python<'_>, ranks: Vec<u32>, name: &str, timeout: f64) -> PyResult<Self> {
        let all = self.0.get()?;
        let members = all.members().iter().filter(|it| ranks.binary_search(&it.rank()).is_ok());
        let some = all.among(&Vec::from_iter(members.cloned())).or_raise(py)?;
        // The unnamed sequence is that of Rust's members too.
        let some = if name.is_empty() { some } else { some.named(name) };
        Ok(Self(Unforked::new(some.with_timeout(limit(timeout)))))
    }

    fn ranks(&self) -> PyResult<Vec<u32>> {
        Ok(self.0.get()?.members().iter().map(|it| it.rank()).collect())
    }

    fn is_current(&self) -> PyResult<bool> {
        Ok(self.0.get()?.view().check().is_ok())
    }

    /// An interrupt fails the operation on the other members too.
    fn run(&self, py: Python<'_>, operation: Operation<'_>) -> PyResult<()> {
        wait(py, self.begin(&operation)?)?.or_raise(py)
    }

    /// Runs it on the worker's runtime, whether or not anybody waits for it.
    fn start(&self, operation: Operation<'_>) -> PyResult<Work> {
        let (begun, (sender, outcome)) = (self.begin(&operation)?, oneshot::channel());
        self.0.get()?.worker().spawn(begun.map(|it| drop(sender.send(it))).map(Ok)).detach();
        Ok(Work(Unforked::new(outcome.shared())))
    }

    /// Fails the next operation on all members, so that they do not wait for one that cannot begin here.
    fn give_up(&self) -> PyResult<()> {
        drop(self.0.get()?.all_reduce([0u8; 0], Reduction::Sum));
        Ok(())
    }
}

#[pyclass(frozen, module = "gradwire._native")]
pub(crate) struct Work(Unforked<Shared<oneshot::Receiver<Result<()>>>>);

#[pymethods]
impl Work {
    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        let stopped = |_| Err(Error::new(ErrorKind::NotRunning, "the worker has stopped"));
        wait_unless_ready(py, self.0.get()?.clone())?.unwrap_or_else(stopped).or_raise(py)
    }

    fn has_ended(&self) -> PyResult<bool> {
        Ok(self.0.get()?.clone().now_or_never().is_some())
    }
}
