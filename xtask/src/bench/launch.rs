//! Builds the benchmark programs, and runs one launch of one of them.

use std::ffi::OsString;
use std::path::{self, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, io, thread};

use super::plan::{AllReduce, Case, GPT2, LAYER, MLP, Program, System};
use super::results::{Sample, Series};
use super::torch::Torch;
use super::{Options, mpi};
use crate::python::{Environment, Profile};
use crate::{Result, shell};

const LAUNCH_LIMIT: Duration = Duration::from_secs(120);

/// One epoch reaches about 0.83. Less than this means that the steps did not train the model.
const LEAST_ACCURACY: f64 = 0.8;

/// Has glibc keep freed pages, as mimalloc does. Without it, page faults dominate large messages.
pub(super) const KEEP_PAGES: [(&str, &str); 2] =
    [("MALLOC_MMAP_MAX_", "0"), ("MALLOC_TRIM_THRESHOLD_", "4000000000")];

/// Python's arguments for each program that it runs.
const SCRIPTS: [(Program, &[&str]); 3] = [
    (Program::DropIn, &["-m", "gradwire", "xtask/bench/torch_peer.py"]),
    (Program::Torch, &["xtask/bench/torch_peer.py"]),
    (Program::TorchModels, &["-B", "xtask/bench/torch_models"]),
];

pub(super) struct Launcher<'a> {
    options: &'a Options,
    binaries: PathBuf,
    pythons: Vec<(Program, Torch)>,
}

impl<'a> Launcher<'a> {
    /// Builds and installs what the chosen cases and systems need, and no more.
    pub(super) fn prepare(options: &'a Options, chosen: &[(&Case, Vec<System>)]) -> Result<Self> {
        let images = options.data.join("train-images-idx3-ubyte.gz");
        if chosen.iter().any(|(case, _)| case.name == MLP) && !images.exists() {
            let hint = "install Debian's dataset-fashion-mnist, or give --data";
            return Err(format!("`{MLP}` needs {}: {hint}", images.display()).into());
        }
        let setups = chosen.iter().flat_map(|(case, all)| all.iter().flat_map(|s| s.setups(case)));
        let programs = Vec::from_iter(setups.map(|setup| setup.program));
        let mut needed = Vec::from_iter(programs.iter().copied().filter_map(binary));
        needed.extend(programs.contains(&Program::Gpt2).then_some("finetune"));
        needed.sort_unstable();
        needed.dedup();

        let target = match env::var_os("CARGO_TARGET_DIR") {
            Some(directory) => path::absolute(directory)?,
            None => shell::root().join("target/bench"),
        };
        if !needed.is_empty() {
            let mut build = shell::cargo();
            // With the whole workspace chosen, features do not depend on which programs are built.
            build.args(["build", "--release", "--manifest-path", "xtask/bench/Cargo.toml"]);
            build.arg("--workspace").env("CARGO_TARGET_DIR", &target);
            shell::run(build.args(needed.iter().flat_map(|name| ["--bin", name])))?;
        }
        let binaries = target.join("release");
        if programs.iter().any(|program| matches!(program, Program::Mpi(_))) {
            mpi::build(&binaries)?;
        }
        let mut pythons = Vec::new();
        if SCRIPTS.iter().any(|(program, _)| programs.contains(program)) {
            let environment = Environment::shared(&options.interpreter)?;
            if chosen.iter().flat_map(|(_, all)| all).any(|system| system.is_our_python()) {
                environment.install_package(Profile::Release)?;
            }
            for (program, arguments) in SCRIPTS.into_iter().filter(|it| programs.contains(&it.0)) {
                pythons.push((program, Torch::start(&environment, arguments)?));
            }
        }
        Ok(Self { options, binaries, pythons })
    }

    pub(super) fn torch_version(&self) -> Option<&str> {
        self.pythons.first().map(|(_, torch)| torch.version.as_str())
    }

    pub(super) fn launch(&mut self, series: &Series) -> Result<Sample> {
        let arguments = self.arguments(series);
        let line = match (series.setup.program, binary(series.setup.program)) {
            (Program::Mpi(transport), _) => {
                let load = series.case.all_reduce().ok_or("Open MPI runs only all-reduce")?;
                let setup = (transport, series.setup.arguments);
                let mut command = mpi::command(&self.binaries, load, setup, self.options.millis)?;
                last_line_of(command.envs(KEEP_PAGES))?
            }
            (_, None) => {
                let python = self.pythons.iter_mut().find(|it| it.0 == series.setup.program);
                python.ok_or("torch was not started")?.1.launch(&arguments)?
            }
            (_, Some(name)) => {
                let mut command = Command::new(self.binaries.join(name));
                if series.case.has_one_compute_thread() {
                    command.env("RAYON_NUM_THREADS", "1");
                }
                last_line_of(command.envs(KEEP_PAGES).args(arguments))?
            }
        };
        let sample: Sample = serde_json::from_str(&line).map_err(|_| format!("it said {line}"))?;
        if series.case.name == MLP && sample.accuracy.is_none_or(|reached| reached < LEAST_ACCURACY)
        {
            return Err(format!("the model did not learn: {line}").into());
        }
        Ok(sample)
    }

    fn arguments(&self, series: &Series) -> Vec<OsString> {
        let (case, system, millis) = (series.case.name, series.system, self.options.millis);
        let backend = system.backend().unwrap_or_default();
        let (words, needs_data) = match series.setup.program {
            Program::Ours => (format!("{case} --backend {backend} --millis {millis}"), false),
            Program::Train if backend.is_empty() => ("--epochs 1 --json".to_owned(), true),
            Program::Train => (format!("--backend {backend} --epochs 1 --json"), true),
            Program::Layers => (format!("{} --millis {millis}", &case[LAYER.len()..]), false),
            Program::Gpt2 => (case[GPT2.len()..].to_owned(), false),
            Program::TorchModels
                if let Some(AllReduce { bytes, ranks }) = series.case.all_reduce() =>
            {
                (format!("{case} --millis {millis} --size {bytes} --ranks {ranks}"), false)
            }
            Program::TorchModels => (format!("{case} --millis {millis}"), false),
            Program::Mpi(_) => return Vec::new(),
            Program::Peers | Program::PeersOnMimalloc => {
                (format!("{case} {system} --millis {millis}"), false)
            }
            Program::Torch | Program::DropIn => (format!("{case} --millis {millis}"), true),
        };
        let words = words.split_whitespace().chain(series.setup.arguments.split_whitespace());
        let data = ["--data".into(), self.options.data.clone().into()];
        words.map(OsString::from).chain(data.into_iter().filter(|_| needs_data)).collect()
    }
}

/// The program's name in the benchmarks' workspace. Python and Open MPI are not there.
fn binary(program: Program) -> Option<&'static str> {
    match program {
        Program::Ours => Some("ours"),
        Program::Train => Some("train"),
        Program::Layers => Some("layers"),
        Program::Gpt2 => Some("gpt2"),
        Program::Peers => Some("peers"),
        Program::PeersOnMimalloc => Some("peers-mimalloc"),
        Program::Torch | Program::TorchModels | Program::DropIn | Program::Mpi(_) => None,
    }
}

/// Runs `command` within the limit. What it prints to standard error is shown only if it fails.
fn last_line_of(command: &mut Command) -> Result<String> {
    let piped = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = piped.spawn()?;
    let output = read_in_background(child.stdout.take().ok_or("no output")?);
    let complaints = read_in_background(child.stderr.take().ok_or("no output")?);
    let Ok(output) = output.recv_timeout(LAUNCH_LIMIT) else {
        child.kill()?;
        child.wait()?;
        return Err(format!("{command:?} was still running after {LAUNCH_LIMIT:?}").into());
    };
    let status = child.wait()?;
    if !status.success() {
        let complaints = complaints.recv_timeout(LAUNCH_LIMIT)??;
        return Err(format!("{command:?} ended with {status}: {}", complaints.trim()).into());
    }
    Ok(output?.lines().last().unwrap_or_default().to_owned())
}

fn read_in_background(pipe: impl io::Read + Send + 'static) -> mpsc::Receiver<io::Result<String>> {
    let (sender, receiver) = mpsc::sync_channel(1);
    thread::spawn(move || sender.send(io::read_to_string(pipe)));
    receiver
}
