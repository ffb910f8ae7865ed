//! Finds, and installs where it can, the tools that the C and C++ backends and the benchmarks need.

use std::env;
use std::process::{Command, Stdio};

use crate::{Result, shell};

/// A program that a backend's build or a benchmark needs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tool {
    Cmake,
    CxxCompiler,
    OpenMpi,
}

/// Each with the command that installs a package, and its names for a C++ compiler and for Open MPI.
const PACKAGE_MANAGERS: [(&str, &[&str], &str, &str); 5] = [
    ("apt-get", &["install", "-y"], "g++", "libopenmpi-dev"),
    ("dnf", &["install", "-y"], "gcc-c++", "openmpi-devel"),
    ("pacman", &["-S", "--noconfirm"], "gcc", "openmpi"),
    ("apk", &["add"], "g++", "openmpi-dev"),
    ("brew", &["install"], "gcc", "open-mpi"),
];

impl Tool {
    fn is_present(self) -> bool {
        let (variable, usual) = match self {
            Self::Cmake => ("CMAKE", "cmake"),
            Self::CxxCompiler => ("CXX", "c++"),
            Self::OpenMpi => return works("mpicc", "--showme") && works("mpirun", "--version"),
        };
        let command = env::var(variable).unwrap_or_else(|_| usual.to_owned());
        command.split_whitespace().next().is_some_and(|program| works(program, "--version"))
    }

    fn purpose(self) -> &'static str {
        match self {
            Self::Cmake => "cmake, which builds NNG",
            Self::CxxCompiler => "a C++ compiler, which builds ZeroMQ",
            Self::OpenMpi => "Open MPI, which all-reduce is compared with",
        }
    }
}

/// Makes sure of `tools`, or fails with the command that would install them.
pub(crate) fn provide(tools: &[Tool]) -> Result {
    let missing = Vec::from_iter(tools.iter().copied().filter(|tool| !tool.is_present()));
    if missing.is_empty() {
        return Ok(());
    }
    missing.iter().for_each(|tool| eprintln!("missing: {}", tool.purpose()));
    let manager = PACKAGE_MANAGERS.into_iter().find(|(program, ..)| works(program, "--version"));
    let (manager, install, compiler, mpi) =
        manager.ok_or("install what is missing, and run this again")?;
    let packages = missing.iter().map(|tool| match tool {
        Tool::Cmake => "cmake",
        Tool::CxxCompiler => compiler,
        Tool::OpenMpi => mpi,
    });
    let mut steps = vec![[manager].iter().chain(install).copied().chain(packages).collect()];
    if manager == "apt-get" {
        steps.insert(0, vec![manager, "update"]);
    }
    let is_root = Command::new("id").arg("-u").output().is_ok_and(|id| id.stdout == b"0\n");
    let sudo = !is_root && manager != "brew";
    let installed = steps.iter().try_for_each(|step| match sudo {
        // Never asks for a password.
        true => shell::run(Command::new("sudo").arg("-n").args(step)),
        false => shell::run(Command::new(step[0]).args(&step[1..])),
    });
    if installed.is_ok() && missing.iter().all(|tool| tool.is_present()) {
        return Ok(());
    }
    let typed =
        steps.iter().map(|step| if sudo { "sudo " } else { "" }.to_owned() + &step.join(" "));
    Err(format!("run `{}`, and then this again", Vec::from_iter(typed).join(" && ")).into())
}

fn works(program: &str, argument: &str) -> bool {
    let mut command = Command::new(program);
    command.arg(argument).stdout(Stdio::null()).stderr(Stdio::null());
    command.status().is_ok_and(|status| status.success())
}
