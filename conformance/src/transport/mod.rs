//! The contract of [`Transport`](gradwire_core::link::Transport), rule by rule, with no worker above it.
//!
//! The cases block, and give each end that must run at the same time a thread.

mod delivery;
mod ending;
mod ends;
mod listening;
mod waking;
mod workbench;

use std::any::Any;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use gradwire_core::Failure;
pub use workbench::Workbench;

use crate::harness::{Case, Outcome, Rig, family};

/// A numbered rule in the documentation of the trait.
#[derive(Clone, Copy)]
struct Rule(&'static [&'static str; 1], &'static str);

const T1: Rule = Rule(&["T1"], "a listener gives one independent connection for each `connect`");
const T2: Rule = Rule(&["T2"], "every byte that is sent and flushed arrives");
const T3: Rule = Rule(&["T3"], "bytes arrive in the order in which they were sent");
const T4: Rule = Rule(&["T4"], "no byte arrives twice, and none is changed");
const T5: Rule = Rule(&["T5"], "a sender waits for a stalled receiver, and nothing is dropped");
const T6: Rule = Rule(&["T6"], "what was sent before `poll_close` ended arrives");
const T7: Rule = Rule(&["T7"], "when one end goes, the other ends too, and for good");
const T8: Rule = Rule(&["T8"], "an endpoint is its listener's alone, and then refuses and is free");
const T9: Rule = Rule(&["T9"], "each method tries before it waits, and wakes its waker afterwards");

impl Rule {
    /// A case whose failure states this rule.
    fn case(self, name: &str, body: impl Fn(&Rig) -> Outcome + Clone + 'static) -> Case {
        let judged = async move |rig: &Rig| match catch_unwind(AssertUnwindSafe(|| body(rig))) {
            Ok(outcome) => outcome.map_err(|how| self.broken(how)),
            Err(panic) if is_for_want_of_tokio(&*panic) => Err(T9.broken(format_args!(
                "the transport needs tokio's context, but is called from any thread. {OWN_REACTOR}"
            ))),
            Err(_) => Err(self.broken("something panicked, as shown above")),
        };
        Case::new(name, self.0, judged).needs_transport()
    }

    fn broken(self, how: impl Display) -> Failure {
        let Self([id], text) = self;
        format!("rule {id} is broken ({text}): {how}").into()
    }
}

const OWN_REACTOR: &str = "Wait through the `Runtime` that `listen` and `connect` are given, or have a \
                           reactor on a thread of its own, as `gradwire_io::TokioTransport` does.";

fn is_for_want_of_tokio(panic: &(dyn Any + Send)) -> bool {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or(panic.downcast_ref::<&str>().copied()).is_some_and(|text| text.contains("Tokio"))
}

/// What to add to a failure that may only mean that the subject has left something undeclared.
fn advice(rig: &Rig) -> &'static str {
    match rig.death_timeout() {
        Some(_) => "",
        None => ". If only a timeout can tell, say so with `Subject::noticing_deaths_within`",
    }
}

/// The cases whose names and bodies are those of functions.
macro_rules! cases {
    ($($rule:ident: $body:ident),* $(,)?) => {
        vec![$(super::$rule.case(stringify!($body), $body)),*]
    };
}
use cases;

pub(crate) fn all() -> Vec<Case> {
    let parts = [listening::cases(), delivery::cases(), ending::cases(), waking::cases()];
    family("transport", parts.into_iter().flatten())
}

fn ensure(holds: bool, otherwise: impl FnOnce() -> String) -> Outcome {
    if holds { Ok(()) } else { Err(otherwise().into()) }
}
