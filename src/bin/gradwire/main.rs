//! The `gradwire` command.

use std::env;
use std::process::ExitCode;

fn main() -> ExitCode {
    let mut arguments = env::args_os();
    let name = arguments.next();
    let program = env::current_exe().ok().map(Into::into).or(name);
    gradwire::cli::main(Vec::from_iter(program), arguments.collect()).into()
}
