//! The example `data_parallel`, whose replicas are killed, frozen and started again.
#![cfg(all(feature = "candle", feature = "tcp", feature = "tokio", target_os = "linux"))]

#[path = "common/example.rs"]
mod example;

use std::net::{Ipv4Addr, SocketAddr};
use std::process::Command;
use std::sync::LazyLock;
use std::thread;

use example::{Ended, Running};
use rustix::process::{Pid, Signal, kill_process};
use socket2::{Domain, Socket, Type};

const EPOCHS: &str = "--epochs=5";

/// A precision, and how near to the loss of `--local` it must come.
#[derive(Clone, Copy)]
enum Precision {
    Single,
    Double,
}

impl Precision {
    fn flags(self) -> &'static [&'static str] {
        match self {
            Self::Single => &[EPOCHS, "--json"],
            Self::Double => &[EPOCHS, "--json", "--f64"],
        }
    }

    fn command(self) -> Command {
        let mut command = example::command("data_parallel");
        command.args(self.flags());
        command
    }

    /// Asserts that there are so many `summaries`, and that all are of the weights of one process.
    fn check(self, summaries: &[serde_json::Value], count: usize) {
        static ALONE: LazyLock<[f64; 2]> = LazyLock::new(|| {
            [Precision::Single, Precision::Double].map(|precision| {
                let ended = Running::start(precision.command().arg("--local")).finish();
                summaries_of(&ended)[0]["final_loss"].as_f64().unwrap()
            })
        });
        assert_eq!(summaries.len(), count);
        for summary in summaries {
            let gap = summary["final_loss"].as_f64().unwrap() - ALONE[self as usize];
            assert!(gap.abs() <= [5e-3, 1e-9][self as usize], "{gap} off: {summary}");
            assert_eq!(summary["digest"].as_str().unwrap(), summaries[0]["digest"]);
            assert!(summary["accuracy"].as_f64().unwrap() > 0.8, "{summary}");
            assert!(summary["steps_per_s"].is_number());
        }
    }
}

fn summaries_of(ended: &Ended) -> Vec<serde_json::Value> {
    assert!(ended.status.success(), "{}: {:?}", ended.status, ended.stderr);
    ended.stdout.iter().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

/// Replicas that are started as torchrun does it. They pause after the second and the fourth epoch, so that what
/// is done to them once the first or the third has ended comes in the middle of the run.
struct Job {
    precision: Precision,
    silence_limit: u32,
    /// It keeps the port for rank 0.
    meeting: Socket,
    ranks: Vec<Option<Running>>,
}

impl Job {
    fn start(size: usize, precision: Precision, silence_limit: u32) -> Self {
        let meeting = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        meeting.set_reuse_address(true).unwrap();
        meeting.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
        let ranks = (0..size).map(|_| None).collect();
        let mut job = Self { precision, silence_limit, meeting, ranks };
        (0..size).for_each(|rank| job.launch(rank));
        job.rank(0).wait_for("epoch 1/");
        job
    }

    fn launch(&mut self, rank: usize) {
        let port = self.meeting.local_addr().unwrap().as_socket().unwrap().port();
        let mut command = self.precision.command();
        command.arg("--pause-after=2,4").arg(format!("--silence-limit={}", self.silence_limit));
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", self.ranks.len().to_string());
        command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", port.to_string());
        self.ranks[rank] = Some(Running::start_with_input(&mut command));
    }

    fn rank(&mut self, rank: usize) -> &mut Running {
        self.ranks[rank].as_mut().unwrap()
    }

    /// It takes no more part, and is killed when the result is dropped.
    fn harm(&mut self, rank: usize, signal: Signal) -> Running {
        let victim = self.ranks[rank].take().unwrap();
        kill_process(victim.pid(), signal).unwrap();
        victim
    }

    /// Ends the first pause, and waits until the third epoch has ended.
    fn go_on(&mut self) {
        self.ranks.iter_mut().flatten().for_each(|replica| replica.tell("\n"));
        self.ranks.iter_mut().flatten().next().unwrap().wait_for("epoch 3/");
    }

    fn finish(mut self) -> Vec<Ended> {
        self.ranks.iter_mut().flatten().for_each(Running::end_input);
        self.ranks.into_iter().flatten().map(Running::finish).collect()
    }

    /// Asserts that those of these `ranks` end together, as one process does.
    fn succeeds_with(self, ranks: &[usize]) {
        let (precision, ended) = (self.precision, self.finish());
        precision.check(&Vec::from_iter(ended.iter().flat_map(summaries_of)), ranks.len());
        let together = format!("with ranks {ranks:?}");
        for Ended { stdout, .. } in ended {
            assert!(stdout.iter().any(|line| line.ends_with(&together)), "{stdout:?}");
        }
    }
}

/// No test waits this long.
const PATIENT: u32 = 3600;

#[test]
fn it_starts_three_replicas_that_outlive_one_another() {
    let mut run = Running::start_with_input(Precision::Single.command().arg("--pause-after=2"));
    let pid = run.wait_for("rank 0 has joined").rsplit(' ').next().unwrap().parse().unwrap();
    run.wait_for("epoch 1/");
    kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
    run.end_input();
    let ended = run.finish();
    Precision::Single.check(&summaries_of(&ended), 2);
    assert!(ended.stderr.concat().contains("rank 0 ended with signal"), "{:?}", ended.stderr);
}

#[test]
fn each_of_three_is_killed() {
    thread::scope(|scope| {
        for (victim, survivors) in [[1, 2], [0, 2], [0, 1]].into_iter().enumerate() {
            for precision in [Precision::Single, Precision::Double] {
                scope.spawn(move || {
                    let mut job = Job::start(3, precision, PATIENT);
                    job.harm(victim, Signal::KILL);
                    job.succeeds_with(&survivors);
                });
            }
        }
    });
}

#[test]
fn one_is_frozen_and_fails_when_it_wakes() {
    let mut job = Job::start(3, Precision::Double, 3);
    let mut frozen = job.harm(0, Signal::STOP);
    job.succeeds_with(&[1, 2]);
    kill_process(frozen.pid(), Signal::CONT).unwrap();
    frozen.end_input();
    let ended = frozen.finish();
    assert!(!ended.status.success() && !ended.stdout.concat().contains("digest"));
}

#[test]
fn one_is_killed_and_comes_back() {
    thread::scope(|scope| {
        for victim in [0, 2] {
            scope.spawn(move || {
                let mut job = Job::start(3, Precision::Double, PATIENT);
                job.harm(victim, Signal::KILL);
                job.go_on();
                job.launch(victim);
                job.rank(victim).wait_for(&format!("rank {victim} has joined"));
                job.succeeds_with(&[0, 1, 2]);
            });
        }
    });
}

#[test]
fn two_of_five_are_killed_in_a_row() {
    let mut job = Job::start(5, Precision::Double, PATIENT);
    job.harm(0, Signal::KILL);
    job.go_on();
    job.harm(1, Signal::KILL);
    job.succeeds_with(&[2, 3, 4]);
}

#[test]
fn a_side_without_a_quorum_stops() {
    let mut job = Job::start(3, Precision::Single, 3);
    let _frozen = [0, 1].map(|rank| job.harm(rank, Signal::STOP));
    let Ended { status, stderr, .. } = job.finish().remove(0);
    assert!(!status.success() && stderr.concat().contains("quorum"), "{stderr:?}");
}

#[test]
fn all_resume_from_a_checkpoint() {
    let directory = tempfile::tempdir().unwrap();
    let mut command = Precision::Double.command();
    command.arg("--checkpoint").arg(directory.path()).arg("--replicas=2").arg("--pause-after=2");
    let mut first = Running::start_with_input(&mut command);
    first.wait_for("epoch 2/");
    rustix::process::kill_process_group(first.pid(), Signal::KILL).unwrap();
    first.finish();

    let resumed = Running::start(&mut command).finish();
    assert!(resumed.stdout.contains(&"resuming after epoch 2".into()), "{:?}", resumed.stdout);
    Precision::Double.check(&summaries_of(&resumed), 2);
    let refused = Running::start(command.arg("--seed=9")).finish();
    assert!(!refused.status.success() && refused.stderr.concat().contains("--seed 0"));
}
