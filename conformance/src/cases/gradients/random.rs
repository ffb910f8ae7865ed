//! Seeded random graphs, each run across workers and with none.

use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;
use futures_util::future::{join_all, try_join_all};
use gradwire_core::{BoxFuture, Error};
use parking_lot::Mutex;

use super::engine_case;
use super::lab::{Form, Lab, NAMES, Site, Vals, WIDTH};
use super::math::{Math, Val};
use crate::harness::{Case, Counter, Outcome, Rig};

/// How many contexts are open at once.
const CONCURRENT: u64 = 5;
const MAX_NESTING: usize = 3;
const PLANNED_FAILURE: &str = "this call was meant to fail";

pub(super) fn cases<E: Math>() -> Vec<Case> {
    vec![engine_case!(
        random_graphs_match_local_runs,
        "GRAD-8",
        "GRAD-10",
        "GRAD-13",
        "GRAD-24",
        "GRAD-36"
    )]
}

/// What one handler does. Its inputs, and then its steps' results, are numbered from zero.
#[derive(Debug)]
struct Program {
    steps: Vec<Step>,
    /// Each is the sum of these values.
    outputs: Vec<Vec<usize>>,
    fails: bool,
}

#[derive(Debug)]
enum Step {
    Parameter(u8),
    Constant(f64),
    Add(usize, usize),
    Mix(usize, usize),
    /// Leaves a value on this worker for later calls, under a number. It gives no result.
    Leave(usize, usize),
    Recall(usize),
    /// All at once. A call that fails gives constants.
    Calls(Vec<Call>),
}

#[derive(Debug)]
struct Call {
    form: Form,
    to: &'static str,
    inputs: Vec<usize>,
    program: Arc<Program>,
}

struct Generator {
    rng: Rng,
    workers: &'static [&'static str],
    /// How likely a value is to go into an output. The others may be left unused.
    density: f64,
    calls_left: usize,
    values_left: usize,
}

/// Which values are sure to have been left by now, and where.
type Left = Vec<(&'static str, usize)>;

impl Generator {
    fn worker(&mut self) -> &'static str {
        self.workers[self.rng.usize(..self.workers.len())]
    }

    /// Mostly a recent value, which makes paths long.
    fn pick(&mut self, values: usize) -> usize {
        self.rng.usize(..values).max(self.rng.usize(..values))
    }

    fn program(
        &mut self,
        here: &'static str,
        inputs: usize,
        nesting: usize,
        left: &mut Left,
    ) -> Program {
        let (mut steps, mut values) = (vec![Step::Parameter(self.rng.u8(..3))], inputs + 1);
        for _ in 0..self.rng.usize(..if nesting == 0 { 16 } else { 6 }) {
            let mine: Vec<_> = left.iter().filter(|(worker, _)| *worker == here).collect();
            let step = match self.rng.u8(..16) {
                0 => Step::Parameter(self.rng.u8(..3)),
                1 => Step::Constant(self.rng.f64()),
                2..4 => Step::Add(self.pick(values), self.pick(values)),
                4..6 => {
                    self.values_left += 1;
                    left.push((here, self.values_left));
                    Step::Leave(self.pick(values), self.values_left)
                }
                6..8 if !mine.is_empty() => Step::Recall(mine[self.rng.usize(..mine.len())].1),
                8..13 if nesting < MAX_NESTING && self.calls_left > 0 => {
                    self.calls(values, nesting, left)
                }
                _ => Step::Mix(self.pick(values), self.pick(values)),
            };
            values += match &step {
                Step::Leave(..) => 0,
                Step::Calls(calls) => calls.iter().map(|call| call.program.outputs.len()).sum(),
                _ => 1,
            };
            steps.push(step);
        }
        let count = self.rng.usize(1..=3);
        let mut outputs: Vec<_> = (0..count).map(|_| vec![self.pick(values)]).collect();
        for value in 0..values {
            if self.rng.f64() < self.density {
                outputs[self.rng.usize(..count)].push(value);
            }
        }
        Program { steps, outputs, fails: nesting > 0 && self.rng.u8(..12) == 0 }
    }

    fn calls(&mut self, values: usize, nesting: usize, left: &mut Left) -> Step {
        let (before, mut calls) = (left.clone(), Vec::new());
        for _ in 0..self.rng.usize(1..=3).min(self.calls_left) {
            self.calls_left = self.calls_left.saturating_sub(1);
            let form = match self.rng.u8(..8) {
                0 => Form::Blocking,
                1 => Form::Reference,
                2 => Form::FetchedBy(self.worker()),
                _ => Form::Future,
            };
            let inputs: Vec<_> = (0..self.rng.usize(..=3)).map(|_| self.pick(values)).collect();
            let (to, mut after) = (self.worker(), before.clone());
            let program = Arc::new(self.program(to, inputs.len(), nesting + 1, &mut after));
            left.extend_from_slice(&after[before.len()..]);
            calls.push(Call { form, to, inputs, program });
        }
        Step::Calls(calls)
    }
}

/// The state of one run of a graph.
struct Run<E: Math> {
    left: Mutex<BTreeMap<usize, Val<E>>>,
    differentiated: Counter,
}

impl<E: Math> Run<E> {
    fn new() -> Arc<Self> {
        Arc::new(Self { left: Mutex::default(), differentiated: Counter::new() })
    }

    fn perform(
        self: Arc<Self>,
        program: Arc<Program>,
        site: Site<E>,
        mut values: Vals<E>,
    ) -> BoxFuture<'static, Outcome<Vals<E>>> {
        Box::pin(async move {
            for step in &program.steps {
                match *step {
                    Step::Parameter(number) => values.push(site.parameter(&number.to_string())),
                    Step::Constant(value) => values.push(Val::constant(&[value; WIDTH])),
                    Step::Add(left, right) => values.push(&values[left] + &values[right]),
                    Step::Mix(left, right) => {
                        let mixed = (&values[left] * &values[right] + &values[left]).tanh();
                        values.push(mixed.counted(&self.differentiated));
                    }
                    Step::Leave(value, number) => {
                        drop(self.left.lock().insert(number, values[value].clone()))
                    }
                    Step::Recall(number) => values.push(self.left.lock()[&number].clone()),
                    Step::Calls(ref calls) => {
                        let started: Vec<_> =
                            calls.iter().map(|call| self.start(call, &site, &values)).collect();
                        for (call, outcome) in calls.iter().zip(join_all(started).await) {
                            values.extend(match outcome.map_err(Error::from) {
                                Err(error)
                                    if call.program.fails
                                        && error.message().contains(PLANNED_FAILURE) =>
                                {
                                    vec![Val::constant(&[0.5; WIDTH]); call.program.outputs.len()]
                                }
                                outcome => outcome?,
                            });
                        }
                    }
                }
            }
            if program.fails {
                return Err(PLANNED_FAILURE.into());
            }
            let sum = |terms: &Vec<usize>| {
                terms[1..].iter().fold(values[terms[0]].clone(), |sum, &term| sum + &values[term])
            };
            Ok(program.outputs.iter().map(sum).collect())
        })
    }

    fn start(
        self: &Arc<Self>,
        call: &Call,
        site: &Site<E>,
        values: &[Val<E>],
    ) -> BoxFuture<'static, Outcome<Vals<E>>> {
        let (run, program) = (self.clone(), call.program.clone());
        let inputs = call.inputs.iter().map(|&input| values[input].clone()).collect();
        site.start(
            call.form,
            call.to,
            inputs,
            Box::new(|site, inputs| run.perform(program, site, inputs)),
        )
    }
}

/// Says how many edges the graph had, and how many of them carried a gradient.
async fn check_graph<E: Math>(lab: &Lab<E>, seed: u64) -> Outcome<(u64, u64)> {
    let workers = &NAMES[..lab.workers.len()];
    let mut rng = Rng::with_seed(seed);
    let density = rng.f64() * 0.8;
    let mut generator = Generator { rng, workers, density, calls_left: 16, values_left: 0 };
    let opener = generator.worker();
    let program = Arc::new(generator.program(opener, 0, 0, &mut Left::new()));
    let (local, distributed) = (Run::<E>::new(), Run::<E>::new());
    let reports = lab.check_from(opener, async |site| {
        let run = if site.worker.is_some() { &distributed } else { &local };
        let outputs = run.clone().perform(program.clone(), site.clone(), Vec::new()).await?;
        Ok(outputs.iter().fold(site.parameter("bias"), |sum, output| sum + output).sum())
    });
    let failed = |why: String| format!("the graph of seed {seed} failed: {why}\n{program:?}");
    let reports = reports.await.map_err(|failure| failed(failure.to_string()))?;
    let steps = [local, distributed].map(|run| run.differentiated.get());
    if steps[0] != steps[1] || reports.iter().any(|report| report.gradients_in > report.edges_out) {
        return Err(failed(format!(
            "it took {} steps for {}, with {reports:?}",
            steps[1], steps[0]
        ))
        .into());
    }
    Ok(reports
        .iter()
        .fold((0, 0), |sum, report| (sum.0 + report.edges_out, sum.1 + report.gradients_in)))
}

async fn random_graphs_match_local_runs<E: Math>(rig: &Rig) -> Outcome {
    let (each, mut edges, mut used) = (rig.size(10, 250), 0, 0);
    for size in 2..=5 {
        let lab = Lab::<E>::new(rig, size).await?;
        for first in (1000 * u64::from(size)..).take(each).step_by(CONCURRENT as usize) {
            for graph in
                try_join_all((first..first + CONCURRENT).map(|seed| check_graph(&lab, seed)))
                    .await?
            {
                (edges, used) = (edges + graph.0, used + graph.1);
            }
        }
    }
    rig.report(format!(
        "{} graphs with {edges} edges, of which {used} carried a gradient",
        4 * each
    ));
    assert!(used > edges / 4 && used < edges, "the graphs are too tame to prove anything");
    Ok(())
}
