//! Turns subjects and cases into tests, and runs each in a process of its own.
//!
//! That way a hang can be ended, an abort fails one case only, and a case can count the threads,
//! descriptors and memory of its process.

use std::fs::{self, File};
use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;
use std::{env, thread};

use gradwire_core::block_on;
use libtest_mimic::{Arguments, Completion, Trial};
use parking_lot::Mutex;

use crate::digest::digest;
use crate::harness::{self, Orders, Outcome, Process, within};
use crate::{Subject, cases, compile_fail};

/// How long past its time limit a case has to say what it was waiting for.
const GRACE: Duration = Duration::from_secs(10);

/// Runs the suite on `subjects`. Call it first thing in the `main` of a test with `harness = false`.
///
/// It takes the arguments of an ordinary test binary, and a filter matches row ids too. `--full`
/// runs the cases at the sizes in their rows. A run with no subject fails.
pub fn run(subjects: impl IntoIterator<Item = Subject>) -> ExitCode {
    let (full, arguments): (Vec<_>, Vec<_>) = env::args().partition(|word| word == "--full");
    let jobs = jobs(subjects, !full.is_empty());
    let Some(reports) = jobs.first().map(|job| job.reports.clone()) else {
        eprintln!("error: the conformance suite was given no subject");
        return ExitCode::FAILURE;
    };
    let mut arguments = Arguments::from_iter(arguments);
    arguments.test_threads.get_or_insert(if full.is_empty() { threads() } else { 1 });
    let capture = !arguments.nocapture;
    let trials = jobs.into_iter().map(|job| {
        let (name, rows) = (job.name.clone(), job.rows.join(" "));
        let trial = move || match job.skipped {
            Some(reason) => Ok(Completion::ignored_with(reason)),
            None => match job.run(capture) {
                Ok(()) => Ok(Completion::Completed),
                Err(failed) => Err(failed.keep_output().into()),
            },
        };
        Trial::ignorable_test(name, trial).with_kind(rows)
    });
    let doctests = compile_fail::TESTS.iter().filter(|_| arguments.list).map(|(name, row)| {
        Trial::test(format!("any::any::compile_fail::{name}"), || Err("it is a doctest".into()))
            .with_kind(*row)
    });
    let conclusion = libtest_mimic::run(&arguments, trials.chain(doctests).collect());
    reports.lock().iter().for_each(|report| println!("{report}"));
    conclusion.exit_code()
}

/// How one case ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Verdict {
    /// `backend::runtime::family::case`.
    pub name: String,
    /// The rows of the specification, or the rules for transports and agents, that it proves.
    pub rows: &'static [&'static str],
    /// Why it failed and what it printed, or `None` if it passed.
    pub failure: Option<String>,
}

/// Runs the cases whose names `select` accepts, for a test that judges the outcomes itself.
///
/// Call it as [`run`] is called, and once. Skipped cases get no verdict.
pub fn verdicts(
    subjects: impl IntoIterator<Item = Subject>,
    select: impl Fn(&str) -> bool,
) -> Vec<Verdict> {
    let mut jobs = jobs(subjects, false);
    jobs.retain(|job| job.skipped.is_none() && select(&job.name));
    let (jobs, verdicts) = (Mutex::new(jobs), Mutex::new(Vec::new()));
    let next = || jobs.lock().pop();
    thread::scope(|scope| {
        for _ in 0..threads() {
            scope.spawn(|| {
                while let Some(job) = next() {
                    let failure = job.run(true).err().map(|failed| failed.summary);
                    verdicts.lock().push(Verdict { name: job.name, rows: job.rows, failure });
                }
            });
        }
    });
    let mut verdicts = verdicts.into_inner();
    verdicts.sort_by(|one, other| one.name.cmp(&other.name));
    verdicts
}

/// More than there are cores, since many cases mostly wait.
fn threads() -> usize {
    thread::available_parallelism().map_or(1, usize::from) + 2
}

/// One case on one subject.
struct Job {
    name: String,
    rows: &'static [&'static str],
    subject: String,
    case: String,
    full: bool,
    measures_memory: bool,
    death_timeout: Option<Duration>,
    skipped: Option<&'static str>,
    /// What the cases have measured, shared by all jobs.
    reports: Arc<Mutex<Vec<String>>>,
}

/// Lists what there is to run. In a copy of the binary, runs its one case instead and exits.
fn jobs(subjects: impl IntoIterator<Item = Subject>, full: bool) -> Vec<Job> {
    let (subjects, cases) = (Vec::from_iter(subjects), cases::all());
    if let Some(orders) = Orders::of_this_process() {
        let subject = subjects.into_iter().find(|subject| subject.name() == orders.subject);
        let case = cases.iter().find(|case| case.name == orders.case);
        let (subject, case) = subject.zip(case).expect("every process must list the same subjects");
        harness::perform(subject, case, orders);
    }
    let (mut jobs, reports) = (Vec::new(), Arc::<Mutex<_>>::default());
    for (index, subject) in subjects.iter().enumerate() {
        for case in cases.iter().filter(|case| index == 0 || !case.once) {
            let prefix = if case.once { "any::any".to_owned() } else { subject.name() };
            let skipped = if case.needs_transport && !subject.has_transport() {
                Some("needs a transport")
            } else if case.needs_ports && !subject.has_ports() {
                Some("needs hosts and ports")
            } else {
                (case.full_only && !full).then_some("needs --full")
            };
            jobs.push(Job {
                name: format!("{prefix}::{}", case.name),
                rows: case.rows,
                subject: subject.name(),
                case: case.name.clone(),
                full,
                measures_memory: case.measures_memory,
                death_timeout: subject.death_timeout,
                skipped,
                reports: reports.clone(),
            });
        }
    }
    jobs
}

struct Failed {
    summary: String,
    output: Vec<u8>,
}

impl Failed {
    /// Gives the summary, which says where the whole output has been saved.
    fn keep_output(self) -> String {
        let save = || -> Outcome<_> {
            let mut file =
                tempfile::Builder::new().prefix("gradwire-").suffix(".log").tempfile()?;
            file.write_all(&self.output)?;
            Ok(file.keep()?.1)
        };
        match save() {
            Ok(path) => format!("{}\nall of its output is in {}", self.summary, path.display()),
            Err(_) => self.summary,
        }
    }
}

impl Job {
    fn run(&self, capture: bool) -> Result<(), Failed> {
        let dir = tempfile::Builder::new().prefix("gradwire").tempdir();
        let dir = dir.map_err(|error| Failed {
            summary: format!("cannot make a scratch directory: {error}"),
            output: Vec::new(),
        })?;
        let orders = Orders {
            subject: self.subject.clone(),
            case: self.case.clone(),
            dir: dir.path().to_owned(),
            full: self.full,
            death_timeout: self.death_timeout,
            seat: None,
        };
        let outcome = self.supervise(&orders, capture);
        let read = |name| fs::read(dir.path().join(name)).unwrap_or_default();
        for report in String::from_utf8_lossy(&read(harness::REPORTS)).lines() {
            self.reports.lock().push(format!("measured by {}: {report}", self.name));
        }
        outcome.map_err(|error| {
            let output = read("output");
            let shown = digest(&String::from_utf8_lossy(&output));
            Failed { summary: format!("{shown}[{}] {error}", self.rows.join(" ")), output }
        })
    }

    fn supervise(&self, orders: &Orders, capture: bool) -> Outcome {
        let output = File::options().create(true).append(true).open(orders.dir.join("output"))?;
        let errors = output.try_clone()?;
        let process = Process::start(orders, |command| {
            command.envs(self.measures_memory.then_some(("MALLOC_ARENA_MAX", "1")));
            if capture {
                command.stdout(output).stderr(errors);
            }
        })?;
        let limit = orders.time_limit();
        block_on(within(limit + GRACE, process.finish()))
            .unwrap_or_else(|| Err(format!("killed, well past its limit of {limit:?}").into()))
    }
}
