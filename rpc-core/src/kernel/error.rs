//! The one error type, and what a handler may fail with.

use std::any::{Any, type_name};
use std::fmt::{self, Write as _};
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use smol_str::SmolStr;

use super::identity::WorkerInfo;

/// The result of everything in gradwire that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

type Source = Box<dyn std::error::Error + Send + Sync>;

/// What a handler fails with is cut to this, so that a failure always fits in one frame.
const MAX_TEXT_BYTES: usize = 16 << 10;
/// How much travels of what is put before that. It is the latest, and the root cause always follows.
const MAX_CONTEXT_BYTES: usize = 4 << 10;
/// Stands for what has been cut from a text.
const GAP: &str = " … ";
/// How many of a foreign error's sources are quoted, besides the last.
const SOURCES_QUOTED: usize = 16;
/// A longer chain of sources is taken for a circle.
const MAX_SOURCES: usize = 1 << 16;

/// What went wrong, coarsely enough to act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting, an argument or the moment of a request is wrong.
    Invalid,
    /// No member of the group has that name or rank.
    UnknownWorker,
    /// The callee serves no function of that name.
    UnknownFunction,
    /// A value cannot be sent.
    Encode,
    /// What arrived is not of the type that was expected.
    Decode,
    /// The time allowed has passed.
    Timeout,
    /// The work was dropped before it ended.
    Cancelled,
    /// The link to a peer broke, or the peer is dead or has left.
    Connection,
    /// A peer would not have this worker: the key, the group or the protocol version differs.
    Refused,
    /// A queue is full, or a worker lacks the file descriptors or the memory for a connection. The call
    /// may be made again later. Its function did not run, unless the error is that of a nested call:
    /// [`Error::may_have_run`] tells.
    Overloaded,
    /// A message passes one of the [`Limits`](crate::Limits).
    LimitExceeded,
    /// The worker has stopped.
    NotRunning,
    /// A reference or a context names something that no longer exists, or never came to.
    Stale,
    /// A worker shut down while others still held references to its values.
    Leak,
    /// The operating system refused something other than a link to a peer.
    Io,
    /// A handler or a task panicked.
    Panic,
    /// This worker's side of an elastic group may not go on, since another side may be doing so.
    NoQuorum = 17,
    /// A handler or a task failed with an error of its own.
    // serde wants it last, and programs may have cast it to its number.
    #[serde(other)]
    Failed = 16,
}

/// A failure: its kind, the call that it ended, and whether that call may have run.
///
/// Printing it escapes control characters and indents every line after the first, so a peer's
/// text cannot pass for a log line or steer a terminal.
///
/// ```
/// # use gradwire_core::{Error, ErrorKind};
/// fn is_worth_retrying(error: &Error) -> bool {
///     matches!(error.kind(), ErrorKind::Overloaded | ErrorKind::Connection) && !error.may_have_run()
/// }
///
/// let lost = Error::new(ErrorKind::Connection, "the link broke");
/// assert!(is_worth_retrying(&lost));
/// assert!(!is_worth_retrying(&lost.with_may_have_run(true)));
/// ```
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    report: Report,
    peer: Option<WorkerInfo>,
    function: Option<SmolStr>,
    may_have_run: bool,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

/// The part of an error that travels.
#[derive(Clone, Serialize, Deserialize)]
struct Report {
    kind: ErrorKind,
    message: String,
    origin: Option<WorkerInfo>,
    type_name: Option<String>,
}

impl Error {
    /// Makes an error of `kind` that says `message`.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self::from_report(Report { kind, message: message.into(), origin: None, type_name: None })
    }

    fn from_report(report: Report) -> Self {
        let may_have_run = false;
        Self(Arc::new(Details { report, peer: None, function: None, may_have_run, source: None }))
    }

    /// What went wrong. A handler's failure keeps its kind on the way to the caller.
    pub fn kind(&self) -> ErrorKind {
        self.0.report.kind
    }

    /// The cause in words, as written by whoever failed. It is not escaped.
    pub fn message(&self) -> &str {
        &self.0.report.message
    }

    /// The worker that was called, if a call failed.
    pub fn peer(&self) -> Option<&WorkerInfo> {
        self.0.peer.as_ref()
    }

    /// The function that was called, if a call failed.
    pub fn function(&self) -> Option<&str> {
        self.0.function.as_deref()
    }

    /// The worker whose handler failed first, which may be several calls away.
    pub fn origin(&self) -> Option<&WorkerInfo> {
        self.0.report.origin.as_ref()
    }

    /// The name of the handler's own error type, if it was not this one.
    pub fn type_name(&self) -> Option<&str> {
        self.0.report.type_name.as_deref()
    }

    /// Whether the function may have run, wholly or in part. If not, calling again is safe.
    pub fn may_have_run(&self) -> bool {
        self.0.may_have_run
    }

    /// Says whether the function may have run. A new error says that it has not.
    #[must_use]
    pub fn with_may_have_run(self, may_have_run: bool) -> Self {
        self.edit(|details| details.may_have_run = may_have_run)
    }

    /// Keeps `source` for [`std::error::Error::source`]. It does not travel.
    #[must_use]
    pub fn with_source(self, source: impl Into<Source>) -> Self {
        self.edit(|details| details.source = Some(source.into().into()))
    }

    /// Puts `context` before the message.
    #[must_use]
    pub fn context(self, context: impl fmt::Display) -> Self {
        self.edit(|details| {
            details.report.message = format!("{context}: {}", details.report.message);
            // A chain of calls on one worker would else grow without passing the cut on the wire.
            if details.report.origin.is_some() {
                shorten(&mut details.report.message, MAX_CONTEXT_BYTES, MAX_TEXT_BYTES);
            }
        })
    }

    /// Names the call that this error ends.
    pub(crate) fn in_call(self, peer: &WorkerInfo, function: &SmolStr) -> Self {
        self.edit(|details| {
            details.peer = Some(peer.clone());
            details.function = Some(function.clone());
        })
    }

    /// Marks this as the failure of work on `worker`, unless it came from further away.
    pub(crate) fn raised_on(self, worker: &WorkerInfo) -> Self {
        self.edit(|details| {
            if details.report.origin.is_some() {
                return;
            }
            details.report.origin = Some(worker.clone());
            shorten(&mut details.report.message, MAX_TEXT_BYTES / 2, MAX_TEXT_BYTES / 2);
            if let (Some(peer), Some(function)) = (details.peer.take(), details.function.take()) {
                let cause = &details.report.message;
                details.report.message = format!("its call to `{function}` on {peer}: {cause}");
            }
        })
    }

    pub(crate) fn from_panic(payload: &(dyn Any + Send)) -> Self {
        let text = (payload.downcast_ref::<&str>().copied())
            .or_else(|| payload.downcast_ref::<String>().map(String::as_str));
        Self::new(ErrorKind::Panic, format!("panicked: {}", text.unwrap_or("no message")))
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn would_stall_executor() -> Self {
        Self::invalid(
            "blocking on a call would stall the executor: await it, or use `serve_blocking`",
        )
    }

    pub(crate) fn not_running(worker: &WorkerInfo) -> Self {
        Self::new(ErrorKind::NotRunning, format!("worker {worker} is not running"))
    }

    pub(crate) fn long_gone(peer: &WorkerInfo) -> Self {
        Self::new(ErrorKind::Connection, format!("{peer} left or died long ago"))
    }

    fn edit(mut self, change: impl FnOnce(&mut Details)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { report, peer, function, .. } = &*self.0;
        if let (Some(peer), Some(function)) = (peer, function) {
            write!(f, "call to `{}` on {peer}: ", function.escape_debug())?;
        }
        if let Some(origin) = report.origin.as_ref().filter(|origin| peer.as_ref() != Some(origin))
        {
            write!(f, "on {origin}: ")?;
        }
        write!(f, "{}", Escaped(&report.message))?;
        report.type_name.as_deref().map_or(Ok(()), |name| write!(f, " [{}]", Escaped(name)))
    }
}

impl fmt::Debug for Error {
    // `main` prints its error with `Debug`, so this too is for people.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

/// The kind, message, origin, type name and whether the function may have run are kept.
impl Serialize for Error {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut report = self.0.report.clone();
        for text in [Some(&mut report.message), report.type_name.as_mut()].into_iter().flatten() {
            shorten(text, MAX_CONTEXT_BYTES, MAX_TEXT_BYTES);
        }
        (report, self.0.may_have_run).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Error {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (report, may_have_run) = Deserialize::deserialize(deserializer)?;
        Ok(Self::from_report(report).with_may_have_run(may_have_run))
    }
}

/// Cuts the middle out of a text of more than `head + tail` bytes, since a cause comes last.
fn shorten(text: &mut String, head: usize, tail: usize) {
    if text.len() > head + tail {
        let start = text.floor_char_boundary(head - GAP.len());
        text.replace_range(start..text.ceil_char_boundary(text.len() - tail), GAP);
    }
}

/// Prints text from elsewhere so that it stays text.
struct Escaped<'a>(&'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|character| match character {
            '\n' => f.write_str("\n    "),
            '"' | '\'' | '\\' => f.write_char(character),
            _ => write!(f, "{}", character.escape_debug()),
        })
    }
}

/// What a handler or a task fails with. `?` makes one from any error, or from text.
///
/// An [`Error`] passes through as it is. Any other becomes one of kind [`ErrorKind::Failed`],
/// with its type's name and the text of its chain of sources.
pub struct Failure(Error);

impl Failure {
    /// The error that the caller will get.
    pub fn into_error(self) -> Error {
        self.0
    }
}

impl<E: Into<Source>> From<E> for Failure {
    fn from(error: E) -> Self {
        let error = match error.into().downcast::<Error>() {
            Ok(ours) => return Self(*ours),
            Err(other) => other,
        };
        let mut message = error.to_string();
        let causes = || std::iter::successors(error.source(), |cause| cause.source());
        for cause in causes().take(SOURCES_QUOTED).chain(causes().take(MAX_SOURCES).last()) {
            let cause = cause.to_string();
            if !message.contains(&cause) {
                message = format!("{message}: {cause}");
            }
        }
        let is_text = [type_name::<&str>(), type_name::<String>()].contains(&type_name::<E>());
        let type_name = (!is_text).then(|| type_name::<E>().to_owned());
        let report = Report { kind: ErrorKind::Failed, message, origin: None, type_name };
        Self(Error::from_report(report).with_source(error))
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.0
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peers_text_cannot_forge_a_line_or_steer_a_terminal() {
        let error = Error::new(ErrorKind::Failed, "one\nERROR \"two\"\r\x1b[2J\u{202e}");
        assert_eq!(error.to_string(), "one\n    ERROR \"two\"\\r\\u{1b}[2J\\u{202e}");
    }

    #[test]
    fn the_last_of_many_sources_is_quoted() {
        let wrap = |cause, layer| Error::invalid(format!("layer {layer}.")).with_source(cause);
        let chain = (0..100).fold(Error::invalid("the root"), wrap);
        let failure = Failure::from(std::io::Error::other(chain)).into_error();
        assert!(failure.message().ends_with("layer 83.: the root"), "{failure}");
    }

    #[test]
    fn a_foreign_error_keeps_its_name_and_ours_keeps_its_kind() {
        let foreign = Failure::from("x".parse::<u8>().unwrap_err()).into_error();
        assert_eq!(foreign.kind(), ErrorKind::Failed);
        assert!(foreign.type_name().unwrap().ends_with("ParseIntError"));
        let ours = Failure::from(Error::new(ErrorKind::Stale, "gone")).into_error();
        assert_eq!((ours.kind(), ours.type_name()), (ErrorKind::Stale, None));
    }
}
