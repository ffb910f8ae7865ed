//! `gradwire run --restarts`.

use std::collections::BTreeSet;
use std::fs;

use rustix::process::Signal;
use tempfile::TempDir;

use super::{Running, from_workers, gradwire, shells};

/// Shells that can `await NAME`, which ends when one of them has run `touch NAME`.
fn shells_with_files(options: &[&str], script: &str) -> (Running, TempDir) {
    let folder = TempDir::new().unwrap();
    let prelude = r#"await() { until [ -e "$1" ]; do sleep 0.01; done; }"#;
    let mut command = gradwire(&["run"]);
    command.args(options).args(["--", "sh", "-c", &format!("{prelude}; {script}")]);
    (Running::start(command.current_dir(&folder).env("GRADWIRE_RESTARTS", "9")), folder)
}

#[test]
fn only_the_rank_that_died_is_restarted() {
    let script = "echo life ${GRADWIRE_RESTARTS-unset}; case $GRADWIRE_RANK/$GRADWIRE_RESTARTS in \
                  1/) kill -9 $$;; 1/1) exit 7;; 1/2) touch back;; *) await back;; esac";
    let (running, _folder) = shells_with_files(&["-n3", "--restarts=2"], script);
    let (code, lines) = running.end();
    let lives = ["[0] life unset", "[1] life unset", "[1] life 1", "[1] life 2", "[2] life unset"];
    assert_eq!((code, from_workers(&lines)), (Some(0), lives.into()));
    assert!(lines.contains(&"gradwire: rank 1 failed (exit status: 7): restart 2".to_owned()));
}

#[test]
fn the_others_outlive_a_rank_that_has_no_restarts_left() {
    for (restarts, lives) in [("--restarts=0", 1), ("--restarts=2", 3)] {
        let script = "[ $GRADWIRE_RANK = 0 ] && echo >> lives && exit 7; await go; echo finished";
        let (running, folder) = shells_with_files(&["-n2", restarts], script);
        running.wait_for("rank 0 failed (exit status: 7), and is not restarted", 1);
        fs::write(folder.path().join("go"), "").unwrap();
        assert_eq!(running.end(), (Some(0), vec!["[1] finished".to_owned()]));
        assert_eq!(fs::read(folder.path().join("lives")).unwrap().len(), lives);
    }
}

#[test]
fn a_job_that_no_rank_finishes_fails() {
    let (code, lines) = shells(&["-n2", "--restarts=1"], "exit $((7 + GRADWIRE_RESTARTS))").end();
    assert_eq!(code, Some(8), "{lines:?}");
}

#[test]
fn nobody_is_restarted_once_the_user_has_asked_them_to_end() {
    let running = shells(&["-n2", "--restarts=9", "--grace=600"], "echo ready; exec sleep 120");
    running.wait_for("ready", 2);
    running.signal(Signal::TERM);
    let (code, lines) = running.end();
    assert_eq!((code, from_workers(&lines)), (Some(143), [].into()));
}

#[test]
fn a_program_that_is_gone_ends_only_its_own_rank() {
    let folder = TempDir::new().unwrap();
    // A link, since a file that this process had written could still be open in one of its children.
    std::os::unix::fs::symlink("/bin/sh", folder.path().join("sh")).unwrap();
    let script = "[ $GRADWIRE_RANK = 1 ] && rm sh && exit 7; until [ -e go ]; do sleep 0.01; done";
    let mut command = gradwire(&["run", "-n2", "--restarts=1", "./sh", "-c", script]);
    let running = Running::start(command.current_dir(&folder));
    running.wait_for("(os error 2)", 1);
    fs::write(folder.path().join("go"), "").unwrap();
    assert_eq!(running.end().0, Some(0));
}

fn addresses(options: &[&str]) -> Vec<String> {
    let (_, lines) = shells(options, "echo $GRADWIRE_ADDRESS").end();
    let lists = BTreeSet::from_iter(from_workers(&lines).into_iter().map(|line| &line[4..]));
    assert_eq!(lists.len(), 1, "{lines:?}");
    lists.first().unwrap().split(',').map(str::to_owned).collect()
}

#[test]
fn the_first_eight_ranks_get_an_address_each() {
    assert_eq!(addresses(&["-n3"]).len(), 1);
    for (workers, expected) in [("-n3", 3), ("-n9", 8)] {
        let free = BTreeSet::from_iter(addresses(&[workers, "--restarts=0"]));
        assert!(free.len() == expected && free.iter().all(|it| it.starts_with("127.0.0.1:")));
    }
    assert_eq!(addresses(&["-n3", "--address=shm://a,shm://b"]), ["shm://a", "shm://b"]);
    let named = addresses(&["-n3", "--restarts=0", "--address=shm://job"]);
    assert_eq!(named, ["shm://job", "shm://job-1", "shm://job-2"]);
    let added = addresses(&["-n2", "--restarts=0", "--address=zmq://localhost:1"]);
    assert!(added[0] == "zmq://localhost:1" && added[1] != added[0], "{added:?}");
    assert!(added[1].starts_with("zmq://localhost:"), "{added:?}");
}
