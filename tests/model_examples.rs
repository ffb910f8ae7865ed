//! The examples `pipeline` and `parameter_server`, run as a user runs them.
#![cfg(all(feature = "candle", feature = "tcp", feature = "tokio"))]

#[path = "common/example.rs"]
mod example;

use example::{Ended, Running};

fn start(name: &str, flags: &str) -> Running {
    // These matrices are too small for several threads, and the workers share the cores.
    Running::start(example::command(name).args(flags.split(' ')).env("RAYON_NUM_THREADS", "1"))
}

fn output(running: Running) -> Vec<String> {
    let Ended { status, stdout, stderr } = running.finish();
    assert!(status.success(), "{stderr:?}");
    stdout
}

/// The number at the end of each line that has `word`.
fn figures(lines: &[String], word: &str) -> Vec<f64> {
    let lines = lines.iter().filter(|line| line.contains(word));
    lines.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect()
}

#[test]
fn the_pipeline_follows_one_process_and_trains_every_weight() {
    let (piped, local) = (start("pipeline", "--steps 50"), start("pipeline", "--steps 50 --local"));
    let (piped, expected) = (output(piped), figures(&output(local), "loss"));
    let losses = figures(&piped, "loss");
    assert_eq!((losses.len(), expected.len()), (50, 50));
    for (step, (loss, expected)) in losses.iter().zip(&expected).enumerate() {
        assert!(
            (loss - expected).abs() < 1e-4,
            "step {step}: {loss}, and {expected} in one process"
        );
    }
    assert!(losses[49] < losses[0] - 1.0, "{losses:?}");
    // Adam moves only what has had a gradient. There are three blocks, two tables, a norm and a layer.
    let changes = figures(&piped, "moved");
    assert_eq!(changes.len(), 3 * 13 + 2 + 2 + 2);
    assert!(changes.iter().all(|&change| change > 1e-3), "{piped:?}");
}

#[test]
fn the_pipeline_names_a_text_that_it_cannot_read() {
    let Ended { status, stderr, .. } = start("pipeline", "--text no-such-file").finish();
    assert!(!status.success() && stderr.concat().contains("no-such-file"), "{stderr:?}");
}

#[test]
fn the_server_starts_its_own_trainers() {
    let lines = output(start("parameter_server", "--steps 50"));
    assert_eq!((figures(&lines, "loss").len(), figures(&lines, "accuracy").len()), (3, 1));
}

#[test]
fn the_server_learns_the_digits_although_a_trainer_is_killed() {
    let mut server = start("parameter_server", "--wait");
    let address = server.wait_for("serving at").rsplit(' ').next().unwrap().to_owned();
    let trainer = |more: &str| start("parameter_server", &format!("--join {address} {more}"));
    let mut victim = trainer("--rank 3 --steps 1000000");
    victim.wait_for("trainer3 is process");
    let others = [trainer("--rank 1"), trainer("--rank 2")];
    victim.wait_for("trainer3 step 50 ");
    drop(victim);
    server.wait_for("trainer3 died");
    for trainer in others.into_iter().chain([trainer("--rank 3")]) {
        assert_eq!(figures(&output(trainer), "loss").len(), 5);
    }
    let accuracy = figures(&output(server), "accuracy")[0];
    assert!(accuracy >= 0.95, "{accuracy}");
}
