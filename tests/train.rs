//! The main job and `hello`, run as a user runs them.
#![cfg(all(feature = "candle", feature = "tcp", feature = "tokio", target_os = "linux"))]

#[path = "common/example.rs"]
mod example;

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::Command;

use example::{Ended, Running};
use flate2::write::GzEncoder;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

const NAMES: [&str; 3] = ["driver", "hidden", "output"];

fn start(flags: &[&str]) -> Running {
    Running::start(example::command("train").arg("--json").args(flags))
}

/// The accuracy and the final loss.
fn figures(flags: &[&str]) -> (f64, f64) {
    let Ended { status, stdout, stderr } = start(flags).finish();
    assert!(status.success(), "{flags:?}: {stderr:?}");
    let summary: serde_json::Value = serde_json::from_str(stdout.last().unwrap()).unwrap();
    assert!(summary["steps_per_s"].is_number());
    (summary["accuracy"].as_f64().unwrap(), summary["final_loss"].as_f64().unwrap())
}

fn failure(flags: &[&str]) -> String {
    let ended = start(flags).finish();
    assert!(!ended.status.success(), "{flags:?}");
    ended.stderr.join("\n")
}

#[test]
fn hello_says_hello() {
    let ended = Running::start(&mut example::command("hello")).finish();
    assert!(ended.status.success());
    assert_eq!(ended.stdout, ["Hello, alice!", "Goodbye, alice!"]);
}

#[test]
fn with_no_flags_it_learns_the_digits() {
    let (accuracy, _) = figures(&[]);
    assert!(accuracy >= 0.95, "{accuracy}");
}

#[test]
fn every_pair_gives_the_loss_of_one_process_or_names_its_feature() {
    let local = figures(&["--epochs=2", "--local"]);
    assert_ne!(local, figures(&["--epochs=2", "--local", "--seed=1"]));
    let backends = [
        ("tcp", true),
        ("shm", cfg!(feature = "shm")),
        ("zmq", cfg!(feature = "zmq")),
        ("nng", cfg!(feature = "nng")),
    ];
    let runtimes = [
        ("tokio", true),
        ("async-std", cfg!(feature = "async-std")),
        ("smol", cfg!(feature = "smol")),
    ];
    for (backend, runtime) in
        backends.into_iter().flat_map(|backend| runtimes.map(|runtime| (backend, runtime)))
    {
        let flags = ["--epochs=2", "--backend", backend.0, "--runtime", runtime.0];
        match [runtime, backend].into_iter().find(|(_, is_on)| !is_on) {
            None => assert_eq!(figures(&flags), local, "{flags:?}"),
            Some((feature, _)) => {
                assert!(failure(&flags).contains(&format!("feature `{feature}`")))
            }
        }
    }
}

#[test]
fn killed_and_started_again_it_ends_as_an_unbroken_run_does() {
    let directory = tempfile::tempdir().unwrap();
    let flags = ["--epochs=8", "--checkpoint", directory.path().to_str().unwrap()];
    for _ in 0..3 {
        let mut run = start(&["--epochs=7", flags[1], flags[2]]);
        run.wait_for("");
        kill_process_group(run.pid(), Signal::KILL).unwrap();
        run.finish();
    }
    let mut resumed = start(&flags);
    resumed.wait_for("resuming after epoch");
    assert!(resumed.finish().status.success());
    assert_eq!(figures(&flags), figures(&["--epochs=8"]));
    assert!(failure(&[flags[1], flags[2], "--seed=9"]).contains("--seed 0"));
}

/// The process of `rank` in a run that has started its own.
fn process_of(run: &Running, rank: usize) -> Pid {
    let read = |pid: Pid, file: &str| {
        fs::read_to_string(format!("/proc/{}/{file}", pid.as_raw_pid())).unwrap_or_default()
    };
    let (parent, variable) =
        (format!("\nPPid:\t{}\n", run.pid().as_raw_pid()), format!("GRADWIRE_RANK={rank}\0"));
    let is_it = |pid: &Pid| {
        read(*pid, "status").contains(&parent) && read(*pid, "environ").contains(&variable)
    };
    let mut processes = fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| Pid::from_raw(entry.ok()?.file_name().to_str()?.parse().ok()?));
    if rank == 0 { run.pid() } else { processes.find(is_it).unwrap() }
}

fn the_others_name_a_rank_that_gets(signal: Signal) {
    std::thread::scope(|scope| {
        for (rank, name) in NAMES.into_iter().enumerate() {
            scope.spawn(move || {
                let mut run = start(&["--epochs=10000"]);
                run.wait_for("epoch 1/");
                kill_process(process_of(&run, rank), signal).unwrap();
                for line in [run.next_error().unwrap(), run.next_error().unwrap()] {
                    assert!(line.contains(&format!("`{name}` (rank {rank})")), "{line}");
                }
                if rank == 0 {
                    kill_process(run.pid(), Signal::KILL).unwrap();
                }
                assert!(!run.finish().status.success());
            });
        }
    });
}

#[test]
fn the_others_name_a_rank_that_is_killed() {
    the_others_name_a_rank_that_gets(Signal::KILL);
}

#[test]
fn the_others_name_a_rank_that_is_frozen() {
    the_others_name_a_rank_that_gets(Signal::STOP);
}

#[test]
fn an_interrupt_leaves_no_process_behind() {
    for interrupt in [kill_process_group, kill_process] {
        // A shell's background jobs ignore the signal, and so would whatever they start.
        let mut command = Command::new("env");
        command.arg("--default-signal=INT").arg(example::command("train").get_program());
        let mut run = Running::start(command.arg("--epochs=10000"));
        run.wait_for("epoch 1/");
        interrupt(run.pid(), Signal::INT).unwrap();
        assert!(!run.finish().status.success());
    }
}

fn idx(shape: &[u32], values: impl IntoIterator<Item = u8>) -> Vec<u8> {
    let sizes = shape.iter().flat_map(|size| size.to_be_bytes());
    [0, 0, 8, shape.len() as u8].into_iter().chain(sizes).chain(values).collect()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Ten images of 2 by 5 pixels, in each of which the label's pixel is lit.
fn write_data(directory: &Path) {
    let images = idx(&[10, 2, 5], (0..100).map(|place| if place % 11 == 0 { 255 } else { 0 }));
    let labels = idx(&[10], 0..10);
    fs::write(directory.join("train-images-idx3-ubyte.gz"), gzip(&images)).unwrap();
    fs::write(directory.join("train-labels-idx1-ubyte"), &labels).unwrap();
    fs::write(directory.join("t10k-images.idx3-ubyte"), &images).unwrap();
    fs::write(directory.join("t10k-labels-idx1-ubyte.gz"), &labels).unwrap();
}

#[test]
fn idx_files_are_read_gzipped_or_not_and_a_bad_one_is_named() {
    let directory = tempfile::tempdir().unwrap();
    let flags = ["--epochs=100", "--data", directory.path().to_str().unwrap()];
    write_data(directory.path());
    assert_eq!(figures(&flags).0, 1.0);

    let (images, labels) = ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte");
    let faults = [
        (labels, None, "is missing"),
        (labels, Some(idx(&[10], 0..9)), "truncated"),
        (labels, Some(idx(&[9], 0..9)), "has 9 labels"),
        (labels, Some(idx(&[10], 1..11)), "the label 10"),
        (labels, Some(Vec::new()), "truncated"),
        (images, Some(gzip(&idx(&[10, 2, 5], 0..100))[..40].to_vec()), "truncated"),
        (images, Some(idx(&[100], 0..100)), "not an IDX file"),
        (images, Some(idx(&[0, 2, 5], [])), "empty"),
        ("t10k-images.idx3-ubyte", Some(idx(&[10, 1, 5], 0..50)), "5 pixels"),
    ];
    for (file, content, cause) in faults {
        write_data(directory.path());
        let path = directory.path().join(file);
        content
            .map_or_else(|| fs::remove_file(&path), |content| fs::write(&path, content))
            .unwrap();
        let message = failure(&flags);
        assert!(message.contains(file) && message.contains(cause), "{message}");
    }
}

#[test]
fn the_trace_shows_each_phase_on_all_three_workers() {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("trace.json");
    let traced = figures(&["--epochs=1", "--trace", file.to_str().unwrap()]);
    assert_eq!(traced, figures(&["--epochs=1"]));

    let trace: serde_json::Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let named = |name: &'static str| events.iter().filter(move |event| event["name"] == name);
    let step = &named("step").next().unwrap()["args"]["trace"];
    let own = ["forward", "backward", "optimizer step"];
    let served = ["gradwire.model.forward", "gradwire.grad.backward", "gradwire.optim.step"];
    for (worker, phases) in NAMES.into_iter().zip([own, served, served]) {
        let process = named("process_name").find(|event| event["args"]["name"] == worker).unwrap();
        let starts = phases.map(|phase| {
            let mut there = named(phase).filter(|event| event["pid"] == process["pid"]);
            there.find(|event| event["args"]["trace"] == *step).expect(phase)["ts"].as_f64()
        });
        assert!(starts.is_sorted(), "{worker}: {starts:?}");
    }
}
