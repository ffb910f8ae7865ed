//! What a user holds.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{cast_slice, cast_slice_mut};
use gradwire_core::{Error, ErrorKind, Result, View, Worker, WorkerInfo};

use crate::algorithms::{Buffers, run};
use crate::element::Element;
use crate::exchange::{Service, Session, Team};
use crate::reduction::Reduction;
use crate::signature::{Kind, Signature};

/// A sequence of collective operations among some members of one [`View`].
///
/// Every member must call the same operations in the same order. One takes its place in that order when
/// its method is called, and makes progress while its future is polled. So several may be in flight: poll
/// them together, or spawn them. Communicators with the same view, members and [name](Self::named) share
/// one sequence, as clones do.
///
/// A buffer is anything that gives a slice. Lend it, or hand it over, which makes the future `'static`.
/// The future gives the output back.
///
/// ```
/// # use gradwire_collectives::{Communicator, Reduction};
/// # use gradwire_core::{Result, Worker};
/// async fn overlap(worker: &Worker, first: Vec<f32>, second: &mut [f32]) -> Result<Vec<f32>> {
///     let everyone = Communicator::new(worker).await?;
///     let sum = everyone.all_reduce(first, Reduction::Sum);
///     let sum = worker.spawn(async { Ok(sum.await?) });
///     everyone.broadcast(second, 0).await?;
///     sum.await
/// }
/// ```
///
/// # Failures
///
/// If the members disagree on the operation, the type or the size, all get an error of kind
/// [`Invalid`](ErrorKind::Invalid) that says how, and no output changes. An operation fails when its view
/// [breaks](View::broken), or [ends](View::ended) before every member has begun it. A member that times out,
/// or drops the future, fails it on the others too.
///
/// A failure towards the end may find some members done already, and leaves the others' outputs partly written.
#[derive(Clone)]
pub struct Communicator {
    team: Arc<Team>,
    name: Arc<str>,
    timeout: Option<Duration>,
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

/// FNV-1a, since every build must compute the same.
fn channel(name: &str, members: &[WorkerInfo]) -> u64 {
    let members = members.iter().flat_map(|member| member.incarnation().0.to_le_bytes());
    // No text has the byte 0xff.
    let bytes = name.bytes().chain([0xff]).chain(members);
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}

impl Communicator {
    /// All members of the worker's [current view](Worker::view). Dropping the future ends only the wait.
    pub async fn new(worker: &Worker) -> Result<Self> {
        Self::for_view(worker, &worker.view().await?)
    }

    /// All members of `view`, which `worker` has given. It does not keep the worker running.
    pub fn for_view(worker: &Worker, view: &View) -> Result<Self> {
        let (members, timeout) = (view.members().into(), worker.default_timeout());
        Self::assemble(worker, view, members, "".into(), timeout)
    }

    /// Some of its members, in any order, this worker among them. The others need do nothing.
    pub fn among(&self, members: &[WorkerInfo]) -> Result<Self> {
        let mut members = members.to_vec();
        members.sort();
        if let Some([twice, _]) = members.array_windows().find(|[a, b]| a == b) {
            return Err(invalid(format!("{twice} is in the subgroup twice")));
        }
        if let Some(stranger) = members.iter().find(|it| self.members().binary_search(it).is_err())
        {
            return Err(invalid(format!("{stranger} is not a member of the communicator")));
        }
        Self::assemble(
            &self.team.worker,
            self.view(),
            members.into(),
            self.name.clone(),
            self.timeout,
        )
    }

    fn assemble(
        worker: &Worker,
        view: &View,
        members: Arc<[WorkerInfo]>,
        name: Arc<str>,
        timeout: Option<Duration>,
    ) -> Result<Self> {
        let service = worker.extension::<Service>().ok_or_else(|| {
            invalid("the worker has no collectives: build it with `collectives::install`")
        })?;
        let position = members.binary_search(worker.info()).map_err(|_| {
            invalid(format!("{} must be a member of its own communicator", worker.info()))
        })?;
        let (worker, view, channel) = (worker.non_owning(), view.clone(), channel(&name, &members));
        let team = Arc::new(Team { worker, service, view, members, position, channel });
        Ok(Self { team, name, timeout })
    }

    /// The same members, with a sequence of operations that is independent of those under other names.
    ///
    /// Names nest. The worker keeps a counter for each one that has been used, as long as it keeps the view.
    #[must_use]
    pub fn named(&self, name: &str) -> Self {
        let name: Arc<str> = format!("{}/{}:{name}", self.name, name.len()).into();
        let team = Team { channel: channel(&name, self.members()), ..(*self.team).clone() };
        Self { team: Arc::new(team), name, timeout: self.timeout }
    }

    /// The same, with a limit on how long each operation may take from its call, or with none.
    /// The default is the worker's [default timeout](Worker::default_timeout).
    #[must_use]
    pub fn with_timeout(&self, timeout: impl Into<Option<Duration>>) -> Self {
        Self { timeout: timeout.into(), ..self.clone() }
    }

    /// The worker that it belongs to. This handle does not keep it running.
    pub fn worker(&self) -> &Worker {
        &self.team.worker
    }

    /// The view that it belongs to.
    pub fn view(&self) -> &View {
        &self.team.view
    }

    /// Its members, by rank.
    pub fn members(&self) -> &[WorkerInfo] {
        &self.team.members
    }

    /// This worker's index in [`members`](Self::members).
    pub fn position(&self) -> usize {
        self.team.position
    }

    /// How many members it has.
    pub fn size(&self) -> usize {
        self.team.members.len()
    }

    /// Replaces each element of `buffer` with the reduction of that element over all members.
    /// All get the same bits.
    pub fn all_reduce<T: Element, B: AsMut<[T]> + Send>(
        &self,
        mut buffer: B,
        reduction: Reduction,
    ) -> impl Future<Output = Result<B>> + Send + use<T, B> {
        let count = buffer.as_mut().len();
        in_place(self.begin::<T>(Kind::AllReduce(reduction), count, count), buffer)
    }

    /// As [`all_reduce`](Self::all_reduce), with the same bits, but `input` stays as it is whatever happens.
    pub fn all_reduce_into<T: Element, I: AsRef<[T]> + Send, O: AsMut<[T]> + Send>(
        &self,
        input: I,
        output: O,
        reduction: Reduction,
    ) -> impl Future<Output = Result<O>> + Send + use<T, I, O> {
        self.out_of_place(Kind::AllReduce(reduction), input, output)
    }

    /// Copies the `buffer` of the member at the [position](Self::position) `root` into everyone's.
    pub fn broadcast<T: Element, B: AsMut<[T]> + Send>(
        &self,
        mut buffer: B,
        root: usize,
    ) -> impl Future<Output = Result<B>> + Send + use<T, B> {
        let count = buffer.as_mut().len();
        in_place(self.begin::<T>(Kind::Broadcast(root), count, count), buffer)
    }

    /// Reduces `input`, which has an equal part for each member, and leaves this member's part in `output`.
    pub fn reduce_scatter<T: Element, I: AsRef<[T]> + Send, O: AsMut<[T]> + Send>(
        &self,
        input: I,
        output: O,
        reduction: Reduction,
    ) -> impl Future<Output = Result<O>> + Send + use<T, I, O> {
        self.out_of_place(Kind::ReduceScatter(reduction), input, output)
    }

    /// Fills `output` with every member's `input`, in the order of their positions.
    pub fn all_gather<T: Element, I: AsRef<[T]> + Send, O: AsMut<[T]> + Send>(
        &self,
        input: I,
        output: O,
    ) -> impl Future<Output = Result<O>> + Send + use<T, I, O> {
        self.out_of_place(Kind::AllGather, input, output)
    }

    /// Gives each member its equal part of `input`, and fills `output` with the parts that they give this one.
    pub fn all_to_all<T: Element, I: AsRef<[T]> + Send, O: AsMut<[T]> + Send>(
        &self,
        input: I,
        output: O,
    ) -> impl Future<Output = Result<O>> + Send + use<T, I, O> {
        self.out_of_place(Kind::AllToAll, input, output)
    }

    fn out_of_place<T: Element, I: AsRef<[T]> + Send, O: AsMut<[T]> + Send>(
        &self,
        kind: Kind,
        input: I,
        mut output: O,
    ) -> impl Future<Output = Result<O>> + Send + use<T, I, O> {
        let session = self.begin::<T>(kind, input.as_ref().len(), output.as_mut().len());
        async move {
            let (from, into) = (cast_slice(input.as_ref()), cast_slice_mut(output.as_mut()));
            run(session?, Buffers { input: Some(from), output: into }).await?;
            Ok(output)
        }
    }

    /// Takes the next place in the sequence even if the arguments are wrong, so that the others hear of that.
    fn begin<T: Element>(&self, kind: Kind, input: usize, output: usize) -> Result<Session> {
        let signature = Signature(kind, T::TYPE, input);
        let mut session = Session::begin(&self.team, signature, self.timeout)?;
        match signature.check(output, self.size()) {
            Ok(()) => Ok(session),
            Err(mistake) => {
                let name = self.team.worker.info();
                session.end(Err(invalid(format!("{name} began {signature}, but {mistake}"))))
            }
        }
    }
}

async fn in_place<T: Element, B: AsMut<[T]>>(session: Result<Session>, mut buffer: B) -> Result<B> {
    run(session?, Buffers { input: None, output: cast_slice_mut(buffer.as_mut()) }).await?;
    Ok(buffer)
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Communicator").field("view", &self.view().number()))
            .field("members", &self.members())
            .finish_non_exhaustive()
    }
}
