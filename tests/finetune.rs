//! The example `finetune` on a tiny model, run as a user runs it. `cargo xtask finetune` tries a real one.
#![cfg(all(feature = "candle", feature = "hub", feature = "tcp", feature = "tokio", unix))]

#[path = "common/example.rs"]
mod example;
#[path = "common/tiny_gpt2.rs"]
mod tiny_gpt2;

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;
use std::{fs, thread};

use example::{Ended, Running};
use rustix::process::{Signal, kill_process_group};
use serde::Deserialize;
use tempfile::TempDir;

const TEXT: &str =
    "A café by the sea.\nThe tide comes in, the tide goes out.\nA café by the sea.\n";

/// A folder to work in, with the model `tiny` and the text `sea.txt`.
struct Desk(TempDir);

#[derive(Debug, PartialEq, Deserialize)]
struct Losses {
    first_loss: f64,
    final_loss: f64,
    losses: Vec<f64>,
}

impl Desk {
    fn new() -> Self {
        let desk = Self(tempfile::tempdir().unwrap());
        tiny_gpt2::write(&desk.path("tiny"));
        fs::write(desk.path("sea.txt"), TEXT).unwrap();
        desk
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, flags: &[&str]) -> Command {
        let mut command = example::command("finetune");
        for usual in ["--model=tiny", "--text=sea.txt", "--lr=0.01"] {
            let name = usual.split_inclusive('=').next().unwrap();
            command.args(flags.iter().all(|flag| !flag.starts_with(name)).then_some(usual));
        }
        command.current_dir(self.0.path()).arg("--json").args(flags);
        command
    }

    fn losses(&self, flags: &[&str]) -> Losses {
        losses(&mut self.command(flags))
    }

    fn failure(&self, flags: &[&str]) -> String {
        failure(&mut self.command(flags))
    }
}

fn losses(command: &mut Command) -> Losses {
    let Ended { status, stdout, stderr } = Running::start(command).finish();
    assert!(status.success() && stderr.is_empty(), "{command:?}: {stderr:?}");
    let summary: serde_json::Value = serde_json::from_str(stdout.last().unwrap()).unwrap();
    assert!(summary["tokens_per_s"].is_number());
    serde_json::from_value(summary).unwrap()
}

fn failure(command: &mut Command) -> String {
    let Ended { status, stderr, .. } = Running::start(command).finish();
    let message = stderr.join("\n");
    assert!(!status.success() && !message.contains("panicked"), "{command:?}: {message}");
    message
}

#[test]
fn every_split_gives_the_losses_of_one_process() {
    let desk = Desk::new();
    let local = desk.losses(&["--local"]);
    assert!(local.losses.len() == 12 && local.final_loss < local.first_loss - 1.0, "{local:?}");
    for flags in [&[][..], &["--stages=1"], &["--stages=4", "--backend=tcp"]] {
        let staged = desk.losses(flags);
        let all = |it: &Losses| [&it.losses[..], &[it.first_loss, it.final_loss]].concat();
        let differences = all(&staged).into_iter().zip(all(&local)).map(|(a, b)| (a - b).abs());
        assert!(
            differences.filter(|it| *it < 1e-4).count() == 14,
            "{flags:?}: {staged:?} {local:?}"
        );
    }
    // So dropout was on, with the same masks.
    assert!((desk.losses(&["--local", "--seed=1"]).losses[0] - local.losses[0]).abs() > 1e-3);
}

#[test]
fn killed_and_started_again_it_ends_as_an_unbroken_run_does() {
    let desk = Desk::new();
    // The sum of two gradients does not depend on which comes first.
    let flags = ["--micro-batches=2", "--save-every=1", "--checkpoint=saved"];
    for _ in 0..2 {
        let mut run = Running::start(desk.command(&flags).arg("--steps=100000"));
        run.wait_for("step");
        kill_process_group(run.pid(), Signal::KILL).unwrap();
        run.finish();
    }
    // This takes no step, and tells how far those two came.
    let saved = desk.losses(&[flags[2], "--steps=1"]).losses.len();
    assert!(saved >= 2, "{saved} steps were saved");
    let steps = format!("--steps={}", saved + 5);
    assert_eq!(desk.losses(&[flags[0], flags[2], &steps]), desk.losses(&[flags[0], &steps]));
    tiny_gpt2::write(&desk.path("twin"));
    for other in ["--seed=9", "--model=twin", "--dropout=0"] {
        assert!(desk.failure(&[flags[2], other]).contains("a run with --seed 0 --model tiny"));
    }
}

#[test]
fn an_export_is_a_model_that_has_learnt() {
    let desk = Desk::new();
    for how in ["--stages=3", "--local"] {
        let trained = desk.losses(&[how, "--export=out/tuned"]);
        let again = desk.losses(&[how, "--model=out/tuned", "--steps=1"]);
        assert_eq!(again.first_loss, trained.final_loss);
        assert_eq!(
            tiny_gpt2::shapes(&desk.path("out/tuned")),
            tiny_gpt2::shapes(&desk.path("tiny"))
        );
        fs::remove_dir_all(desk.path("out")).unwrap();
    }
}

#[test]
fn an_export_says_its_own_type_and_keeps_no_other_tokenizer() {
    let desk = Desk::new();
    let config = fs::read_to_string(desk.path("tiny/config.json")).unwrap();
    fs::write(desk.path("tiny/config.json"), config.replace('{', r#"{"dtype":"bfloat16","#))
        .unwrap();
    fs::create_dir(desk.path("out")).unwrap();
    fs::write(desk.path("out/tokenizer.json"), "{}").unwrap();
    for export in ["out", "tiny"] {
        desk.losses(&["--local", "--steps=1", &format!("--export={export}")]);
        let config = fs::read_to_string(desk.path(export).join("config.json")).unwrap();
        assert!(config.contains(r#""dtype": "float32""#), "{config}");
        assert!(!desk.path(export).join("tokenizer.json").exists());
    }
}

#[test]
fn an_added_token_is_one_token() {
    let desk = Desk::new();
    fs::write(desk.path("tiny/added_tokens.json"), r#"{"<sea>": 256}"#).unwrap();
    fs::write(desk.path("sea.txt"), "A <sea>.").unwrap();
    assert!(desk.failure(&[]).contains("it has 4 tokens"));
}

#[test]
fn a_text_reads_the_same_however_it_was_saved() {
    let desk = Desk::new();
    let flags = ["--local", "--steps=3"];
    let (clean, marked) = (desk.losses(&flags), format!("\u{feff}{}", TEXT.replace('\n', "\r\n")));
    let utf16 = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [marked.into_bytes(), utf16, TEXT.replace('\n', "\r").into_bytes()] {
        fs::write(desk.path("sea.txt"), bytes).unwrap();
        assert_eq!(desk.losses(&flags), clean);
    }
}

#[test]
fn bad_input_is_named() {
    let desk = Desk::new();
    fs::write(desk.path("short.txt"), "Sea.").unwrap();
    fs::write(desk.path("latin.txt"), b"caf\xe9").unwrap();
    let faults = [
        (
            "--text=short.txt",
            "short.txt: it is too short: it has 4 tokens, and --length 16 needs 17",
        ),
        ("--text=latin.txt", "save it as UTF-8"),
        ("--text=absent.txt", "absent.txt"),
        ("--model=./absent", "./absent: there is no such folder"),
        ("--length=17", "the model's most is 16"),
        ("--stages=5", "at most 4 stages"),
        ("--dropout=1", "--dropout must be"),
        ("--lr=-1", "the learning rate is -1"),
    ];
    for (flag, cause) in faults {
        let message = desk.failure(&[flag]);
        assert!(message.contains(cause), "{flag}: {message}");
    }
    let sizes = r#""vocab_size": 256, "n_embd": 8, "n_head": 2"#;
    let configs = [
        (format!(r#"{{{sizes}, "n_layer": 2}}"#), "`transformer.wpe.weight` is F32 [16, 8]"),
        (
            format!(r#"{{{sizes}, "n_layer": 3, "n_positions": 16}}"#),
            "missing are [\"transformer.h.2.",
        ),
        (r#"{"model_type": "bert"}"#.to_owned(), r#"a "bert" model"#),
    ];
    for (config, cause) in configs {
        fs::write(desk.path("tiny/config.json"), config).unwrap();
        let message = desk.failure(&["--length=8"]);
        assert!(message.contains(cause), "{message}");
    }
}

/// Serves `folder` as the model `ours/tiny`, and gives the address. A mirror describes a file only to HEAD.
fn hub(folder: PathBuf, is_mirror: bool) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten().take(100) {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let request = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
            let name =
                request[0].split(' ').nth(1).unwrap().strip_prefix("/ours/tiny/resolve/main/");
            let file = name.and_then(|name| Some((name, fs::read(folder.join(name)).ok()?)));
            let status = if file.is_some() { "200 OK" } else { "404 Not Found" };
            let (name, body) = file.unwrap_or_default();
            let description = match is_mirror && !request[0].starts_with("HEAD") {
                true => String::new(),
                false => format!("ETag: {name}\r\nX-Repo-Commit: 0\r\n"),
            };
            let head = format!(
                "HTTP/1.1 {status}\r\nConnection: close\r\n{description}\
                 Content-Range: bytes */{0}\r\nContent-Length: {0}\r\n\r\n",
                body.len()
            );
            // The client hangs up when it wants only the head.
            let _ = stream.write_all(&[head.into_bytes(), body].concat());
        }
    });
    address
}

#[test]
fn a_model_comes_from_the_hub_by_its_name() {
    fetch_by_name(false);
}

#[test]
fn a_model_comes_from_a_mirror_by_its_name() {
    fetch_by_name(true);
}

fn fetch_by_name(is_mirror: bool) {
    let desk = Desk::new();
    let endpoint = hub(desk.path("tiny"), is_mirror);
    let named = |model| {
        let mut command = desk.command(&[model, "--steps=1", "--micro-batches=1"]);
        command.env_clear().env("HF_ENDPOINT", &endpoint).env("HF_HOME", desk.path("cache"));
        command
    };
    assert_eq!(losses(&mut named("--model=ours/tiny")), losses(&mut named("--model=tiny")));
    fs::remove_dir_all(desk.path("cache")).unwrap();
    fs::remove_file(desk.path("tiny/model.safetensors")).unwrap();
    assert!(failure(&mut named("--model=ours/tiny")).contains("no weights in safetensors"));
    let message = failure(&mut named("--model=ours/absent"));
    assert!(
        message.contains("ours/absent: it is no folder") && message.contains("404"),
        "{message}"
    );
}
