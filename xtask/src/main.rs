//! The repository's own commands: `cargo xtask --help`.

mod bench;
mod compat;
mod conformance;
mod dist;
mod finetune;
mod language;
mod launchers;
mod mutants;
mod python;
mod result;
mod shell;
mod sim;
mod tally;
mod test;
mod tools;

use std::process::ExitCode;

use clap::Parser;
use result::Result;

/// Tests, measures and packages gradwire.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Runs every test in Rust and Python, the feature checks, the frozen programs and the conformance matrix.
    Test(test::Options),
    /// Runs ruff on the repository's Python, and mypy on the package.
    LintPython(python::Interpreter),
    /// Runs torch's own tests on the drop-in, and checks the list of those that do not pass.
    TorchSuite(python::torch_suite::Options),
    /// Runs the conformance suite on each backend and runtime.
    Conformance(conformance::Options),
    /// Builds and runs the released programs in `compat/`, and tries every released flag.
    Frozen,
    /// Adds a release to `compat/`.
    Freeze(compat::freeze::Options),
    /// Compares the public API with the release's, using cargo-semver-checks.
    Compat,
    /// Plants known bugs one by one, and fails if the tests miss one.
    Mutants(mutants::Options),
    /// Simulates groups of workers under faults, one for each seed.
    Sim(sim::Seeds),
    /// Fuzzes the decoders of handshakes, frames and payloads.
    Fuzz(sim::Fuzzing),
    /// Trains under torchrun, MPI and SLURM, and across network namespaces. Linux only.
    Launchers(launchers::Options),
    /// Fine-tunes a real GPT-2 with the example, and compares that with transformers.
    Finetune(finetune::Options),
    /// Packages every crate, the wheel and the sdist, and trains with them outside the checkout.
    Dist(dist::Options),
    /// Measures gradwire beside torch RPC, tarpc, tonic and bare sockets.
    Bench(bench::Options),
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Test(options) => test::run(&options),
        Task::LintPython(interpreter) => python::lint::run(&interpreter),
        Task::TorchSuite(options) => python::torch_suite::run(&options),
        Task::Conformance(options) => conformance::run(&options),
        Task::Frozen => compat::run(),
        Task::Freeze(options) => compat::freeze::run(&options),
        Task::Compat => compat::semver::run(),
        Task::Mutants(options) => mutants::run(&options),
        Task::Sim(seeds) => sim::simulate(&seeds),
        Task::Fuzz(fuzzing) => sim::fuzz(&fuzzing),
        Task::Launchers(options) => launchers::run(&options),
        Task::Finetune(options) => finetune::run(&options),
        Task::Dist(options) => dist::run(&options),
        Task::Bench(options) => bench::run(&options),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
