//! `cargo xtask launchers`: the `train` example reaches the same loss under each real launcher.
//!
//! Each trial runs in namespaces of its own. Nothing that a launcher opens can be reached from outside
//! or reach out, and whatever it has started ends with the trial.

mod job;
mod network;
mod restarts;
mod slurm;
mod torchrun;

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use clap::ValueEnum;

use self::job::{EPOCHS, Job, Programs};
use crate::{Result, shell};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Which to try [default: all]. One whose programs are missing fails.
    trials: Vec<Trial>,
    /// Takes `gradwire` and the examples from DIR, and builds nothing.
    #[arg(long, value_name = "DIR")]
    programs: Option<PathBuf>,
    /// The namespaces have been made, and this is the loss to reach.
    #[arg(long, hide = true, requires = "programs")]
    inside: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Trial {
    /// `gradwire run`.
    Gradwire,
    /// Rank 0 of `data_parallel` is killed, and `gradwire run` starts it again.
    Restarts,
    /// `torchrun --no-python`, with one agent and with two.
    Torchrun,
    /// A rank is killed, and torchrun's second attempt resumes from a checkpoint.
    TorchrunRestart,
    /// Open MPI's `mpirun`.
    OpenMpi,
    /// MPICH's `mpiexec.hydra`.
    Mpich,
    /// The shipped batch script, on a SLURM cluster of one node.
    Slurm,
    /// Rank 0 of `data_parallel` is killed, and the shipped batch script starts it again.
    SlurmRestarts,
    /// Three network namespaces with a key and a Kubernetes Job's variables, and then a cut link.
    Network,
    /// The same, with one rank behind a firewall.
    DialOnly,
    /// The same, with each rank behind a forwarded port.
    ForwardedPorts,
    /// The same, where rank 0's name means 127.0.1.1 to itself, or at first a pod that is gone.
    HostNames,
}

impl Trial {
    fn name(self) -> String {
        self.to_possible_value().expect("none is skipped").get_name().to_owned()
    }

    fn check_programs(self) -> Result {
        let own: &[_] = match self {
            Self::Gradwire | Self::Restarts | Self::Network | Self::HostNames => &[],
            Self::DialOnly => &[("nft", "apt-get install nftables")],
            Self::ForwardedPorts => &[("socat", "apt-get install socat")],
            Self::Torchrun | Self::TorchrunRestart => &[("torchrun", "pip install torch")],
            Self::OpenMpi => &[("mpirun", "apt-get install openmpi-bin")],
            Self::Mpich => &[("mpiexec.hydra", "apt-get install mpich")],
            Self::Slurm | Self::SlurmRestarts => &["slurmctld", "slurmd", "sbatch", "munged"]
                .map(|program| (program, "apt-get install slurm-wlm")),
        };
        let common =
            [("unshare", "apt-get install util-linux"), ("ip", "apt-get install iproute2")];
        let path = env::var_os("PATH").unwrap_or_default();
        let is_there = |program| env::split_paths(&path).any(|dir| dir.join(program).is_file());
        match own.iter().chain(&common).find(|(program, _)| !is_there(program)) {
            Some((program, install)) => {
                Err(format!("`{program}` is not on PATH: `{install}`").into())
            }
            None => Ok(()),
        }
    }

    fn isolate(self, programs: &Path, loss: &str) -> Result {
        self.check_programs()?;
        let mut unshare = Command::new("unshare");
        if Command::new("id").arg("-u").output()?.stdout != b"0\n" {
            unshare.arg("--map-root-user");
        }
        unshare
            .args(["--net", "--uts", "--pid", "--mount-proc", "--kill-child"])
            .arg(env::current_exe()?);
        shell::run(
            unshare.args(["launchers", &self.name(), "--inside", loss, "--programs"]).arg(programs),
        )
    }

    fn perform(self, programs: &Programs, loss: &str) -> Result {
        let launch = |launcher: &mut Command| {
            Job::start(programs.train_under(launcher, EPOCHS))?.reach(loss)
        };
        match self {
            Self::Gradwire => {
                launch(Command::new(&programs.gradwire).args(["run", "-n", "3", "--"]))
            }
            Self::Restarts => restarts::rejoin(
                programs,
                Command::new(&programs.gradwire).args(["run", "-n3", "--restarts=1", "--"]),
            ),
            Self::Torchrun => torchrun::one_agent_and_two(programs, loss),
            Self::TorchrunRestart => torchrun::restart(programs),
            Self::OpenMpi => launch(
                (Command::new("mpirun").args([
                    "-n",
                    "3",
                    "--allow-run-as-root",
                    "--oversubscribe",
                ]))
                .args(["--mca", "oob_tcp_if_include", "lo", "--mca", "btl_tcp_if_include", "lo"])
                .env("TMPDIR", programs.scratch.path()),
            ),
            Self::Mpich => {
                launch((Command::new("mpiexec.hydra").args(["-n", "3", "-iface", "lo"])).args([
                    "-genv",
                    "GRADWIRE_ADDRESS",
                    "127.0.0.1:29500",
                ]))
            }
            Self::Slurm => slurm::batch(programs, loss),
            Self::SlurmRestarts => slurm::restarts(programs),
            Self::Network => network::train_and_cut(programs, loss),
            Self::DialOnly => network::dial_only(programs, loss),
            Self::ForwardedPorts => network::forwarded_ports(programs, loss),
            Self::HostNames => network::host_names(programs, loss),
        }
    }
}

pub(crate) fn run(options: &Options) -> Result {
    let dir = options.programs.as_ref().map_or_else(build, |dir| Ok(dir.canonicalize()?))?;
    let programs = Programs::in_dir(&dir)?;
    if let Some(loss) = &options.inside {
        settle_in()?;
        return options.trials.iter().try_for_each(|trial| trial.perform(&programs, loss));
    }
    let loss = programs.loss_alone(EPOCHS)?;
    let trials = if options.trials.is_empty() { Trial::value_variants() } else { &options.trials };
    let outcomes =
        Vec::from_iter(trials.iter().map(|trial| (trial.name(), trial.isolate(&dir, &loss))));
    println!("\nalone, {EPOCHS} epochs end at a loss of {loss}");
    for (name, outcome) in &outcomes {
        match outcome {
            Ok(()) => println!("{name:<18} passed"),
            Err(error) => println!("{name:<18} FAILED: {error}"),
        }
    }
    match outcomes.iter().filter(|(_, outcome)| outcome.is_err()).count() {
        0 => Ok(()),
        failed => Err(format!("{failed} of {} trials failed", outcomes.len()).into()),
    }
}

fn build() -> Result<PathBuf> {
    let targets =
        ["--features=cli", "--bin=gradwire", "--example=train", "--example=data_parallel"];
    shell::run(shell::cargo().args(["build", "-p", "gradwire"]).args(targets))?;
    Ok(shell::target_dir().join("debug"))
}

/// Gives the new namespaces loopback and a name that resolves to it.
fn settle_in() -> Result {
    if std::process::id() != 1 {
        return Err("`--inside` would change this machine's network and name".into());
    }
    // The resolver takes a host with nothing but 127.0.0.1 for one without IPv4.
    let script = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && hostname localhost";
    shell::run(Command::new("sh").args(["-c", script]))
}
