//! `cargo xtask sim` and `cargo xtask fuzz`.

use clap::Args;

use crate::{Result, shell};

#[derive(Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Seeds {
    /// The simulation's own options, which `--help` lists.
    #[arg(allow_hyphen_values = true)]
    options: Vec<String>,
}

#[derive(Args)]
pub(crate) struct Fuzzing {
    /// How long to spend on each of the handshake, the frames and the payloads.
    #[arg(long, default_value_t = 60)]
    seconds: u32,
}

pub(crate) fn simulate(Seeds { options }: &Seeds) -> Result {
    let mut cargo = shell::cargo();
    // Optimised, but with the assertions, the overflow checks and the dependencies of a test build.
    for package in ["core", "autograd-core", "collectives", "simulation"] {
        cargo.arg(format!("--config=profile.dev.package.gradwire-{package}.opt-level=2"));
    }
    cargo.args(["run", "-p", "gradwire-simulation", "--"]);
    shell::run(cargo.args(options))
}

/// Runs libFuzzer, which needs a C++ compiler, with the instrumentation that stable Rust has.
pub(crate) fn fuzz(Fuzzing { seconds }: &Fuzzing) -> Result {
    const INSTRUMENT: [&str; 5] = [
        "-Cpasses=sancov-module",
        "-Cllvm-args=-sanitizer-coverage-level=3",
        "-Cllvm-args=-sanitizer-coverage-inline-8bit-counters",
        "-Cllvm-args=-sanitizer-coverage-pc-table",
        "-Cllvm-args=-sanitizer-coverage-trace-compares",
    ];
    let work = shell::root().join("target/fuzz");
    for target in ["handshake", "frames", "payload"] {
        let corpus = work.join(target);
        std::fs::create_dir_all(&corpus)?;
        let mut cargo = shell::cargo();
        cargo.env("CARGO_ENCODED_RUSTFLAGS", INSTRUMENT.join("\x1f")).env("CORPUS", &corpus);
        // Naming the target keeps the instrumentation out of build scripts.
        cargo.args([
            "run",
            "--target=host-tuple",
            "--manifest-path=conformance/simulation/fuzz/Cargo.toml",
        ]);
        cargo.arg("--target-dir").arg(&work).arg("--").arg(&corpus);
        cargo.arg(format!("-artifact_prefix={}-", corpus.display()));
        shell::run(cargo.args([
            &format!("-max_total_time={seconds}"),
            "-max_len=4096",
            "-verbosity=0",
            "-print_final_stats=1",
        ]))?;
    }
    Ok(())
}
