//! Trials across three network namespaces, joined by a bridge in the trial's own.

use std::fs;
use std::io::Write;
use std::process::Command;

use super::job::{ENDLESS, EPOCHS, Job, Programs};
use crate::{Result, shell};

/// Waits to be plugged in, takes an address of the range that is kept for examples, and sets itself up.
const HOST: &str = r#"echo unplugged && read _ && ip link set lo up && ip link set eth0 up &&
    ip address add 192.0.2.1$NODE/24 dev eth0 && eval "$SET_UP" && exec "$@""#;

/// How a rank is started. By default it has a key and a Kubernetes Job's variables.
struct Host<'a> {
    programs: &'a Programs,
    /// Its cable is called that and its rank.
    group: &'a str,
    epochs: u32,
}

impl Host<'_> {
    /// `set_up` is a command for the new machine's shell, which may change the variables.
    fn start(&self, rank: u32, set_up: &str) -> Result<Job> {
        let mut host = Command::new("unshare");
        host.args(["--net", "--mount", "sh", "-c", HOST, "sh"]).env("SET_UP", set_up);
        host.envs(["NODE", "JOB_COMPLETION_INDEX"].map(|name| (name, rank.to_string())));
        host.env("GRADWIRE_SIZE", "3").env("GRADWIRE_ADDRESS", "192.0.2.10:29500");
        // One of them has it as a mounted secret does.
        host.env("GRADWIRE_KEY", ["known to all three", "known to all three\n"][rank as usize % 2]);
        let mut job = Job::start(self.programs.train_under(&mut host, self.epochs))?;
        job.wait_for("unplugged")?;
        let (group, process) = (self.group, job.child.id());
        ip(&format!(
            "link add name {group}{rank} up master switch type veth peer name eth0 netns {process}"
        ))?;
        job.child.stdin.as_mut().expect("it is piped").write_all(b"\n")?;
        Ok(job)
    }

    fn start_all(&self, set_ups: [&str; 3]) -> Result<[Job; 3]> {
        Ok([self.start(0, set_ups[0])?, self.start(1, set_ups[1])?, self.start(2, set_ups[2])?])
    }

    /// Gives a command that makes the machine's `/etc/hosts` a file in which `node0` is `address`.
    fn name_node0(&self, address: &str) -> Result<String> {
        let file = self.programs.scratch.path().join(format!("{}-{address}", self.group));
        fs::write(&file, format!("127.0.0.1 localhost\n{address} node0\n"))?;
        Ok(format!("mount --bind {file:?} /etc/hosts && GRADWIRE_ADDRESS=node0:29500"))
    }
}

fn reach([driver, hidden, output]: [Job; 3], loss: &str) -> Result {
    driver.reach(loss)?;
    hidden.end(true).and(output.end(true)).map(drop)
}

pub(super) fn train_and_cut(programs: &Programs, loss: &str) -> Result {
    ip("link add name switch up type bridge")?;
    let host = |group, epochs| Host { programs, group, epochs };

    let refusal = host("keyless", EPOCHS).start(0, "unset GRADWIRE_KEY")?.end(false)?;
    says(&refusal, "needs a key")?;

    reach(host("whole", EPOCHS).start_all([""; 3])?, loss)?;

    let [mut driver, hidden, output] = host("cut", ENDLESS).start_all([""; 3])?;
    driver.wait_for("epoch 1/")?;
    ip("link set cut2 nomaster")?;
    says(&driver.end(false)?, "`output` (rank 2)")?;
    says(&hidden.end(false)?, "`output` (rank 2)")?;
    says(&output.end(false)?, "`driver` (rank 0)")
}

/// Each of the two stages in turn is behind a firewall, which drops every attempt to connect to it.
pub(super) fn dial_only(programs: &Programs, loss: &str) -> Result {
    const FIREWALL: &str = "nft 'add table inet wall; \
        add chain inet wall in { type filter hook input priority 0; }; \
        add rule inet wall in iifname eth0 tcp flags & (syn | ack) == syn drop' && \
        export GRADWIRE_DIAL_ONLY=1";
    ip("link add name switch up type bridge")?;
    let host = |group| Host { programs, group, epochs: EPOCHS };
    reach(host("first").start_all(["", FIREWALL, ""])?, loss)?;
    reach(host("second").start_all(["", "", FIREWALL])?, loss)
}

/// Every rank listens on its own loopback, and is reached through another port, as in a container.
pub(super) fn forwarded_ports(programs: &Programs, loss: &str) -> Result {
    const FORWARD: &str = "{ socat TCP-LISTEN:29500,fork,nodelay TCP:127.0.0.1:7000,nodelay \
        >/dev/null 2>&1 & } && export GRADWIRE_LISTEN=127.0.0.1:7000 GRADWIRE_ADVERTISE=192.0.2.1$NODE:29500";
    // Its peers would take a refusal for its death.
    let forward = format!("{FORWARD} && until ss -Hltn | grep -q :29500; do sleep 0.01; done");
    ip("link add name switch up type bridge")?;
    reach(Host { programs, group: "port", epochs: EPOCHS }.start_all([&forward; 3])?, loss)
}

/// Rank 0's name means 127.0.1.1 on its own machine, and then for a while the address of an earlier pod.
pub(super) fn host_names(programs: &Programs, loss: &str) -> Result {
    ip("link add name switch up type bridge")?;
    let host = Host { programs, group: "debian", epochs: EPOCHS };
    let (own, other) = (host.name_node0("127.0.1.1")?, host.name_node0("192.0.2.10")?);
    let mut keyless = host.start(0, &format!("{own} && unset GRADWIRE_KEY"))?;
    says(&keyless.wait_for("missing are rank 1, rank 2")?, "`node0` means loopback here")?;
    drop(keyless);

    // Rank 1 shares rank 0's machine, and rank 2 must reach it too.
    let host = Host { group: "shared", ..host };
    let second = r#"{ JOB_COMPLETION_INDEX=1 "$@" & }"#;
    let (first, output) = (host.start(0, &format!("{own} && {second}"))?, host.start(2, &other)?);
    first.reach(loss).and(output.end(true))?;

    let host = Host { group: "pod", ..host };
    let stale = host.name_node0("192.0.2.99")?;
    let as_train_job = "unset GRADWIRE_ADDRESS GRADWIRE_SIZE && export PET_NODE_RANK=$NODE \
        PET_NNODES=3 PET_MASTER_ADDR=node0 PET_MASTER_PORT=29500";
    let mut jobs = host.start_all([&format!("{stale} && {as_train_job}"); 3].map(|it| &**it))?;
    jobs[0].wait_for("resolves to 192.0.2.99")?;
    jobs[1].wait_for("missing is rank 0")?;
    fs::write(programs.scratch.path().join("pod-192.0.2.99"), "192.0.2.10 node0\n")?;
    reach(jobs, loss)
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
