//! Starts a worker, and joins its group.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use gradwire::trace::Recorder;
use gradwire::{
    Address, Backend, Builder, Error, ErrorKind, Group, Key, Limits, MeetingPoint, Result, Runtime,
    async_trait,
};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::engine::Torch;
use crate::error::{OrRaise, failure};
use crate::process::{Object, Process};
use crate::runtime::Paced;
use crate::serving;
use crate::waiting::wait;
use crate::worker::{Worker, limit};

/// `gradwire._torch.meeting.Place`.
#[derive(FromPyObject)]
pub(crate) struct Place<'py> {
    /// An address, an object that keeps one in a store, or `None` to ask the launcher.
    meeting: Option<Meeting<'py>>,
    rank: u32,
    size: Option<u32>,
    is_founder: Option<bool>,
    listen: Option<String>,
    /// Where other members of an elastic group listen.
    through: Vec<String>,
    timeout: f64,
}

#[derive(FromPyObject)]
enum Meeting<'py> {
    At(String),
    Stored(Bound<'py, PyAny>),
}

/// `gradwire.rpc.TensorPipeRpcBackendOptions`.
#[derive(FromPyObject)]
pub(crate) struct Options {
    num_worker_threads: usize,
    rpc_timeout: f64,
    silence_limit: f64,
    elastic: bool,
    _uses_shared_memory: bool,
}

#[pyfunction]
pub(crate) fn join(
    name: String,
    place: Place<'_>,
    options: Options,
    server: &Bound<'_, PyAny>,
    served_names: Vec<String>,
) -> PyResult<Worker> {
    let py = server.py();
    let (group, recorder) = (group(&place).or_raise(py)?, recorder());
    let group = if options.elastic { group.into_elastic() } else { group };
    let builder = builder(name, &place, &options).or_raise(py)?;
    let builder = serving::install(recorder.attach(builder), server, &served_names)?;
    Ok(Worker::new(wait(py, builder.join(group))?.or_raise(py)?, recorder))
}

/// How many ranks the launcher has started.
#[pyfunction]
pub(crate) fn launched_size(py: Python<'_>) -> PyResult<Option<u32>> {
    Ok(Group::from_env().or_raise(py)?.size())
}

#[pyfunction]
pub(crate) fn key_file(py: Python<'_>) -> PyResult<PathBuf> {
    Key::user_file().or_raise(py)
}

#[pyfunction]
pub(crate) fn start_trace(py: Python<'_>) -> PyResult<()> {
    recorder().install().or_raise(py)
}

/// A process has one subscriber for all time, so its workers share a recorder.
fn recorder() -> Recorder {
    static OF_PROCESS: Mutex<Option<(u32, Recorder)>> = Mutex::new(None);
    let (mut kept, process) = (OF_PROCESS.lock(), std::process::id());
    let recorder = kept.take().filter(|(maker, _)| *maker == process);
    kept.insert(recorder.unwrap_or_else(|| (process, Recorder::new()))).1.clone()
}

fn builder(name: String, place: &Place<'_>, options: &Options) -> Result<Builder> {
    let backend = if options._uses_shared_memory { Backend::Auto } else { Backend::Tcp };
    // Under torch no request waits for another to end, and handlers that fill a batch rely on that.
    let mut limits = Limits::default();
    (limits.handler_bytes, limits.nested_bytes) = (2 << 30, 2 << 30);
    // Nor does torch limit a message, and one may be a whole model.
    limits.message_bytes = usize::MAX / 2;
    let builder = gradwire::collectives::install(Builder::new(name))
        .runtime(Arc::new(Paced::start()?))
        .transports(backend.transports()?)
        .key(Key::for_user()?)
        .limits(limits)
        .blocking_threads(options.num_worker_threads)
        .timeout(limit(options.rpc_timeout))
        .silence_limit(limit(options.silence_limit).unwrap_or_default());
    let listen = place.listen.as_deref().map(str::parse).transpose()?;
    Ok(gradwire_autograd_core::install::<Torch>(listen.into_iter().fold(builder, Builder::listen)))
}

fn group(place: &Place<'_>) -> Result<Group> {
    fn at(meeting: impl MeetingPoint, place: &Place<'_>) -> Group {
        match place.size {
            Some(size) => Group::fixed(meeting, place.rank, size),
            None => Group::open(meeting, place.rank),
        }
    }
    let group = match &place.meeting {
        None => Group::from_env()?,
        Some(Meeting::At(address)) => at(address.parse::<Address>()?, place),
        Some(Meeting::Stored(store)) => at(Stored(Object::new(store)), place),
    };
    let group = match place.is_founder {
        Some(true) => group.as_founder(),
        Some(false) => group.admitting_newcomers(),
        None => group,
    };
    let through = place.through.iter().map(|it| it.parse()).collect::<Result<Vec<Address>>>()?;
    Ok(group.seeds(through).join_timeout(limit(place.timeout).unwrap_or(Duration::MAX)))
}

/// Its methods are called on the thread that joins, which is Python's.
struct Stored(Object);

impl Stored {
    fn ask(&self, method: &str, argument: Option<String>) -> Result<Option<String>> {
        Process::attach(|py| {
            let arguments = pyo3::types::PyTuple::new(py, argument);
            let answer = arguments.and_then(|arguments| self.0.call_method1(py, method, arguments));
            answer.and_then(|answer| answer.extract(py)).map_err(|error| failure(py, error))
        })?
    }

    fn address(&self, method: &str) -> Result<Address> {
        let unknown = || Error::new(ErrorKind::Connection, "it has not said where it listens");
        self.ask(method, None)?.ok_or_else(unknown)?.parse()
    }
}

#[async_trait]
impl MeetingPoint for Stored {
    async fn host_at(&self, _: &Arc<dyn Runtime>) -> Result<Address> {
        self.address("host_at")
    }

    async fn announce(&self, _: &Arc<dyn Runtime>, address: &Address) -> Result<()> {
        self.ask("announce", Some(address.to_string())).map(drop)
    }

    async fn locate(&self, _: &Arc<dyn Runtime>) -> Result<Address> {
        self.address("locate")
    }
}
