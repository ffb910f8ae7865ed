//! A trial across three network namespaces, joined by a bridge in the trial's own.

use std::io::Write;
use std::process::Command;

use super::job::{ENDLESS, EPOCHS, Job, Programs};
use crate::{Result, shell};

/// Waits to be plugged in, and takes an address of the range that is kept for examples.
const HOST: &str = r#"echo unplugged && read _ && ip link set lo up && ip link set eth0 up &&
    ip address add 192.0.2.1$JOB_COMPLETION_INDEX/24 dev eth0 && exec "$@""#;

pub(super) fn train_and_cut(programs: &Programs, loss: &str) -> Result {
    ip("link add name switch up type bridge")?;
    let group = |name, epochs| -> Result<_> {
        let host = |rank| start_host(programs, name, rank, epochs, Some("known to all three"));
        Ok([host(0)?, host(1)?, host(2)?])
    };

    let refusal = start_host(programs, "keyless", 0, EPOCHS, None)?.end(false)?;
    says(&refusal, "needs a key")?;

    let [driver, hidden, output] = group("whole", EPOCHS)?;
    driver.reach(loss)?;
    hidden.end(true).and(output.end(true))?;

    let [mut driver, hidden, output] = group("cut", ENDLESS)?;
    driver.wait_for("epoch 1/")?;
    ip("link set cut2 nomaster")?;
    says(&driver.end(false)?, "`output` (rank 2)")?;
    says(&hidden.end(false)?, "`output` (rank 2)")?;
    says(&output.end(false)?, "`driver` (rank 0)")
}

/// Its cable is called `group` and `rank`.
fn start_host(
    programs: &Programs,
    group: &str,
    rank: u32,
    epochs: u32,
    key: Option<&str>,
) -> Result<Job> {
    let mut host = Command::new("unshare");
    host.args(["--net", "sh", "-c", HOST, "sh"]).env("JOB_COMPLETION_INDEX", rank.to_string());
    host.env("GRADWIRE_SIZE", "3").env("GRADWIRE_ADDRESS", "192.0.2.10:29500");
    host.env_remove("GRADWIRE_KEY").envs(key.map(|key| ("GRADWIRE_KEY", key)));
    let mut job = Job::start(programs.train_under(&mut host, epochs))?;
    job.wait_for("unplugged")?;
    let process = job.child.id();
    ip(&format!(
        "link add name {group}{rank} up master switch type veth peer name eth0 netns {process}"
    ))?;
    job.child.stdin.as_mut().expect("it is piped").write_all(b"\n")?;
    Ok(job)
}

fn ip(arguments: &str) -> Result {
    shell::run(Command::new("ip").args(arguments.split(' ')))
}

fn says(output: &str, words: &str) -> Result {
    if output.contains(words) {
        Ok(())
    } else {
        Err(format!("the error does not say {words:?}").into())
    }
}
