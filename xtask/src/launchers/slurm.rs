//! Trials under a SLURM cluster of one node, which lives in a scratch directory.

use std::fs;
use std::process::Command;

use super::job::{EPOCHS, Job, Programs, check_loss};
use super::restarts;
use crate::{Result, shell};

pub(super) fn batch(programs: &Programs, loss: &str) -> Result {
    let (scratch, _daemons) = (programs.scratch.path(), start_cluster(programs)?);
    let mut sbatch = command(programs, "sbatch");
    sbatch
        .args(["--wait", "--output=output"])
        .arg(shell::root().join("examples/launch/train.slurm"));
    let ended = Job::start(programs.train_under(&mut sbatch, EPOCHS))?.end(true);
    let output = fs::read_to_string(scratch.join("output")).unwrap_or_default();
    eprint!("{output}");
    ended.and_then(|_| check_loss(&output, loss))
}

pub(super) fn restarts(programs: &Programs) -> Result {
    let _daemons = start_cluster(programs)?;
    // The job writes to a file, which is followed for as long as `sbatch` waits.
    let follow = r#"touch output; sbatch --wait --output=output "$@" & job=$!
                    tail -n+1 -s0.05 -f --pid=$job output & wait $job && wait"#;
    let mut shell = command(programs, "bash");
    shell.args(["-c", follow, "bash"]);
    restarts::rejoin(programs, shell.arg(shell::root().join("examples/launch/data-parallel.slurm")))
}

fn command(programs: &Programs, program: &str) -> Command {
    let (scratch, mut command) = (programs.scratch.path(), Command::new(program));
    command.current_dir(scratch).env("SLURM_CONF", scratch.join("slurm.conf"));
    command
}

fn start_cluster(programs: &Programs) -> Result<[Job; 2]> {
    let scratch = programs.scratch.path();
    fs::create_dir(scratch.join("spool"))?;
    fs::write(scratch.join("slurm.conf"), configuration(&scratch.display().to_string()))?;
    let command = |program| command(programs, program);
    let file = |name: &str| format!("--{name}={}", scratch.join(name).display());
    shell::run(command("mungekey").arg(file("keyfile")))?;
    let mut munged = command("munged");
    munged
        .args(["--force", "--key-file=keyfile"])
        .args(["socket", "pid-file", "seed-file", "log-file"].map(file));
    shell::run(&mut munged)?;
    let mut controller = Job::start(command("slurmctld").arg("-D"))?;
    controller.wait_for("Running as primary controller")?;
    Ok([controller, Job::start(command("slurmd").arg("-D"))?])
}

fn configuration(dir: &str) -> String {
    format!(
        "ClusterName=trial
         SlurmctldHost=localhost(127.0.0.1)
         SlurmUser=root
         AuthInfo=socket={dir}/socket
         StateSaveLocation={dir}/state
         SlurmdSpoolDir={dir}/spool
         SlurmctldPidFile={dir}/slurmctld.pid
         SlurmdPidFile={dir}/slurmd.pid
         ProctrackType=proctrack/linuxproc
         TaskPlugin=task/none
         MailProg=/bin/true
         SlurmdParameters=config_overrides
         ReturnToService=2
         NodeName=localhost NodeAddr=127.0.0.1 CPUs=3
         PartitionName=all Nodes=localhost Default=YES
        "
    )
}
