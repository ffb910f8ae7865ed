//! Open MPI's side: building its program, and the command that starts its ranks.

use std::path::Path;
use std::process::Command;
use std::{fs, thread};

use super::plan::AllReduce;
use crate::tools::{self, Tool};
use crate::{Result, shell};

const PROGRAM: &str = "allreduce_mpi";

/// The plain byte transports, on loopback alone. `osc` would otherwise look for a network card.
const OPTIONS: &str = "--allow-run-as-root --oversubscribe --mca pml ob1 --mca osc ^ucx \
    --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo";

pub(super) fn build(binaries: &Path) -> Result {
    tools::provide(&[Tool::OpenMpi])?;
    fs::create_dir_all(binaries)?;
    let source = format!("xtask/bench/{PROGRAM}.c");
    let mut compiler = shell::command("mpicc");
    shell::run(compiler.args(["-O2", "-Wall", &source, "-lm", "-o"]).arg(binaries.join(PROGRAM)))
}

/// `setup` has more options for `mpirun`.
pub(super) fn command(
    binaries: &Path,
    AllReduce { bytes, ranks }: AllReduce,
    (transport, setup): (&str, &str),
    millis: u32,
) -> Result<Command> {
    // Ranks that spin for a core which another needs would take milliseconds for every message.
    let yields = u8::from(ranks > thread::available_parallelism()?.get());
    let words = format!(
        "-np {ranks} {OPTIONS} --mca btl self,{transport} --mca mpi_yield_when_idle {yields} {setup}"
    );
    let mut command = Command::new("mpirun");
    command.args(words.split_whitespace()).arg(binaries.join(PROGRAM));
    command.args([bytes.to_string(), millis.to_string()]);
    Ok(command)
}
