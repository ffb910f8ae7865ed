//! `cargo xtask conformance`: the suite on each backend and runtime, built with only their features.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;
use std::time::{Duration, Instant};

use crate::tally::Tally;
use crate::tools::{self, Tool};
use crate::{Result, shell};

/// The package that has the matrix as a test.
const RUNNER: &str = "gradwire-matrix";

const BACKENDS: [&str; 7] = ["tcp", "shm", "zmq", "nng", "tls", "zmq-ipc", "nng-ipc"];
const RUNTIMES: [&str; 3] = ["tokio", "async-std", "smol"];

/// These differ from another backend only below the runtime, so one runtime is enough.
const VARIANTS: [&str; 3] = ["tls", "zmq-ipc", "nng-ipc"];

/// Begins the names of the cases that touch neither transport nor runtime.
const ONCE: &str = "any::any";

#[derive(clap::Args, Default)]
pub(crate) struct Options {
    /// Only this backend. It may be given more than once.
    #[arg(long, value_parser = BACKENDS)]
    backend: Vec<String>,
    /// Only this runtime. It may be given more than once.
    #[arg(long, value_parser = RUNTIMES)]
    runtime: Vec<String>,
    /// Print each case with its row ids, and run nothing.
    #[arg(long)]
    list: bool,
    /// Use the sizes in the rows, and add the cases that need minutes or gigabytes.
    #[arg(long)]
    full: bool,
    /// Only the cases whose name or row ids contain this.
    filter: Option<String>,
}

/// The outcomes of one pair, by family.
struct Row {
    pair: String,
    families: BTreeMap<String, Tally>,
    time: Duration,
}

pub(crate) fn run(options: &Options) -> Result {
    options.provide_tools()?;
    if options.list {
        for (index, pair) in options.pairs().into_iter().enumerate() {
            shell::run(options.command(pair, index == 0).arg("--list"))?;
        }
        return Ok(());
    }
    let mut tally = Tally::default();
    options.compile_fail_tests(&mut tally)?;
    options.matrix(&mut tally)?;
    tally.close()
}

/// Arguments for a test binary that leave out every case of the matrix.
pub(crate) fn skip_matrix() -> Vec<String> {
    let pairs = BACKENDS.iter().flat_map(|backend| RUNTIMES.map(|to| format!("{backend}::{to}")));
    pairs.chain([ONCE.to_owned()]).map(|prefix| format!("--skip={prefix}::")).collect()
}

impl Options {
    pub(crate) fn provide_tools(&self) -> Result {
        let pairs = self.pairs();
        let needs = [("zmq", Tool::CxxCompiler), ("nng", Tool::Cmake)].into_iter();
        let needs = needs.filter(|(name, _)| pairs.iter().any(|pair| feature(pair.0) == *name));
        tools::provide(&Vec::from_iter(needs.map(|(_, tool)| tool)))
    }

    /// Runs each pair, and prints the table.
    pub(crate) fn matrix(&self, tally: &mut Tally) -> Result {
        let mut rows = Vec::new();
        for (index, pair) in self.pairs().into_iter().enumerate() {
            let (mut families, mut first_result) = (BTreeMap::<_, Tally>::new(), None);
            tally.test(&mut self.command(pair, index == 0), |name, outcome| {
                first_result.get_or_insert_with(Instant::now);
                let family = name.split("::").nth(2).unwrap_or(name);
                families.entry(family.to_owned()).or_default().add(outcome);
            })?;
            let time = first_result.map(|start| start.elapsed()).unwrap_or_default();
            rows.push(Row { pair: format!("{} {}", pair.0, pair.1), families, time });
        }
        print_table(&rows);
        Ok(())
    }

    fn compile_fail_tests(&self, tally: &mut Tally) -> Result {
        // The tests' names have their rows, written as identifiers.
        let filter = self.filter.as_deref().unwrap_or("compile_fail");
        let filter = filter.trim_start_matches("any::any::").to_lowercase().replace('-', "_");
        let names_a_row =
            ["call_", "group_", "ref_", "grad_"].iter().any(|row| filter.starts_with(row));
        if !names_a_row && !filter.starts_with("compile_fail") {
            return Ok(());
        }
        let filter = if names_a_row { format!("compile_fail::{filter}") } else { filter };
        // With the runner selected too, the dependencies are those that the pairs are built on.
        let mut cargo = shell::cargo();
        cargo.args(["test", "-p", RUNNER, "-p", "gradwire-conformance", "--doc", "--", &filter]);
        tally.test(&mut cargo, |_, _| ())
    }

    fn pairs(&self) -> Vec<(&'static str, &'static str)> {
        let chosen = |list: &[String], name| list.is_empty() || list.iter().any(|one| one == name);
        let runtimes = RUNTIMES.into_iter().filter(|runtime| chosen(&self.runtime, *runtime));
        let backends = BACKENDS.into_iter().filter(|backend| chosen(&self.backend, *backend));
        let pairs = backends.flat_map(|backend| {
            let count = if VARIANTS.contains(&backend) { 1 } else { RUNTIMES.len() };
            runtimes.clone().take(count).map(move |runtime| (backend, runtime))
        });
        pairs.collect()
    }

    fn command(&self, (backend, runtime): (&str, &str), with_once: bool) -> Command {
        let features = format!("{},{runtime},candle", feature(backend));
        let mut cargo = shell::cargo();
        cargo.args(["test", "-p", RUNNER, "--test", "conformance", "--no-default-features"]);
        cargo.args(["--features", &features, "--"]).args(&self.filter);
        cargo.args(self.full.then_some("--full"));
        let built = |other: &&str| {
            feature(other) == feature(backend) || (backend, *other) == ("tls", "tcp")
        };
        let others = BACKENDS.into_iter().filter(built).filter(|other| *other != backend);
        let skipped = others.chain((!with_once).then_some(ONCE));
        cargo.args(skipped.map(|prefix| format!("--skip={prefix}::")));
        cargo
    }
}

fn feature(backend: &str) -> &str {
    backend.trim_end_matches("-ipc")
}

fn print_table(rows: &[Row]) {
    let families = BTreeSet::from_iter(rows.iter().flat_map(|row| row.families.keys()));
    let width = |family: &str| family.len().max(5);
    print!("\n{:14}", "passed/run");
    families.iter().for_each(|family| print!(" {family:>0$}", width(family)));
    println!(" seconds");
    for row in rows {
        print!("{:14}", row.pair);
        for &family in &families {
            let cell = match row.families.get(family).map(|one| (one.passed, one.failed)) {
                None | Some((0, 0)) => "-".to_owned(),
                Some((passed, failed)) => format!("{passed}/{}", passed + failed),
            };
            print!(" {cell:>0$}", width(family));
        }
        println!(" {:7.1}", row.time.as_secs_f64());
    }
}
