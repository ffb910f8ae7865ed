//! `cargo xtask bench`: gradwire beside its peers. docs/performance.md gives the method.

mod chart;
mod headline;
mod launch;
mod mpi;
mod page;
mod plan;
mod results;
mod table;
mod torch;

use std::path::PathBuf;
use std::time::Instant;

use clap::builder::PossibleValuesParser;
use clap::{Args, value_parser};

use self::launch::Launcher;
use self::plan::{CASES, Case, System};
use self::results::{Results, Series};
use crate::Result;
use crate::python::Interpreter;

#[derive(Args)]
pub(crate) struct Options {
    /// Run only this case. May be repeated.
    #[arg(long = "case", value_name = "NAME")]
    #[arg(value_parser = PossibleValuesParser::new(CASES.iter().map(|case| case.name)))]
    cases: Vec<String>,
    /// Run only this system. May be repeated.
    #[arg(long = "system", value_name = "NAME")]
    systems: Vec<System>,
    /// Print a line of JSON for each case and system, in place of the tables.
    #[arg(long)]
    json: bool,
    /// Put the results of a full run into docs/performance.md and the README, and draw the chart.
    #[arg(long, conflicts_with_all = ["cases", "systems"])]
    write: bool,
    /// How many times each system is started afresh for each case.
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u16).range(1..))]
    launches: u16,
    /// How many milliseconds a launch measures for, after its warm-up.
    #[arg(long, default_value_t = 300, value_parser = value_parser!(u32).range(1..=30_000))]
    millis: u32,
    #[command(flatten)]
    interpreter: Interpreter,
    /// The folder with Fashion-MNIST's four gzipped files, for `mlp`.
    #[arg(long, value_name = "DIR", default_value = "/usr/share/datasets/fashion-mnist")]
    data: PathBuf,
}

pub(crate) fn run(options: &Options) -> Result {
    if !cfg!(target_os = "linux") {
        return Err("the benchmarks need Linux".into());
    }
    let chosen = choose(options);
    if chosen.is_empty() {
        return Err("none of these systems runs any of these cases".into());
    }
    let mut launcher = Launcher::prepare(options, &chosen)?;
    let (mut results, mut failures) = (Results::default(), Vec::new());
    for (case, systems) in chosen {
        let started = Instant::now();
        let launches = options.launches.min(case.most_launches()).into();
        results.0.extend(measure(&mut launcher, case, &systems, launches, &mut failures));
        eprintln!("{}: measured in {:.0?}", case.name, started.elapsed());
    }
    if options.json {
        results.0.iter().for_each(|series| println!("{}", results.json(series)));
    } else {
        println!("\n{}", table::all(&results));
    }
    if options.write {
        page::write(&results, options, launcher.torch_version(), &failures)?;
    }
    if failures.is_empty() { Ok(()) } else { Err(failures.join("\n").into()) }
}

fn choose(options: &Options) -> Vec<(&'static Case, Vec<System>)> {
    let asked = |case: &&Case| options.cases.iter().any(|name| name == case.name);
    let cases = CASES.iter().filter(|case| options.cases.is_empty() || asked(case));
    let wanted = |system: &System| options.systems.is_empty() || options.systems.contains(system);
    cases
        .map(|case| (case, case.systems.iter().copied().filter(wanted).collect::<Vec<_>>()))
        .filter(|(_, systems)| !systems.is_empty())
        .collect()
}

/// Launches the systems in turn, so that whatever else the machine does falls on all of them alike.
/// A set-up that fails is dropped, and the others go on.
fn measure(
    launcher: &mut Launcher,
    case: &'static Case,
    systems: &[System],
    launches: usize,
    failures: &mut Vec<String>,
) -> Vec<Series> {
    let mut field: Vec<Series> = systems
        .iter()
        .flat_map(|&system| {
            system.setups(case).into_iter().map(move |setup| Series::new(case, system, setup))
        })
        .collect();
    for launch in 1..=launches {
        field.retain_mut(|series| match launcher.launch(series) {
            Ok(sample) => {
                series.samples.push(sample);
                true
            }
            Err(error) => {
                failures.push(format!("`{}` on {} failed: {error}", case.name, series.system));
                false
            }
        });
        if launch == case.trial_launches().min(launches) {
            field = results::best_of_each_system(field);
        }
    }
    field
}
