//! The `gradwire` command, as a user runs it.

#[path = "cli/restarts.rs"]
mod restarts;

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;
use std::{env, fs, io, thread};

use gradwire::{Builder, Group, Key, LocalMeeting, RemoteFn, Worker, block_on, join_all};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

const LIMIT: Duration = Duration::from_secs(60);

/// The command, with its output and errors as one stream of lines.
struct Running {
    child: Child,
    lines: Receiver<String>,
}

impl Running {
    fn start(command: &mut Command) -> Self {
        let (reader, writer) = io::pipe().unwrap();
        let child = command.stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
        command.stdout(Stdio::null()).stderr(Stdio::null());
        Self { child, lines: lines_of(reader) }
    }

    fn wait_for(&self, ending: &str, times: usize) {
        let lines = std::iter::repeat_with(|| self.lines.recv_timeout(LIMIT).unwrap());
        lines.filter(|line| line.ends_with(ending)).take(times).for_each(drop);
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// The exit code, and the lines that have not been read.
    fn end(mut self) -> (Option<i32>, Vec<String>) {
        let lines = until_closed(&self.lines);
        (self.child.wait().unwrap().code(), lines)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn lines_of(reader: impl io::Read + Send + 'static) -> Receiver<String> {
    let (sender, lines) = mpsc::channel();
    thread::spawn(move || {
        BufReader::new(reader).lines().try_for_each(|line| sender.send(line.unwrap()))
    });
    lines
}

fn until_closed(lines: &Receiver<String>) -> Vec<String> {
    let next = || match lines.recv_timeout(LIMIT) {
        Err(RecvTimeoutError::Timeout) => panic!("a process that should have ended is still there"),
        line => line.ok(),
    };
    std::iter::from_fn(next).collect()
}

fn gradwire(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gradwire"));
    command.args(arguments).env_remove("GRADWIRE_KEY");
    command
}

fn shells(options: &[&str], script: &str) -> Running {
    Running::start(gradwire(&["run"]).args(options).args(["--", "sh", "-c", script]))
}

/// Shells that first start a child of their own. The receiver closes once all of those have ended too.
fn shells_with_children(options: &[&str], script: &str) -> (Running, Receiver<String>) {
    let (reader, writer) = io::pipe().unwrap();
    let mut command = Command::new("sh");
    // Every descendant inherits descriptor 3.
    command.args([
        "-c",
        r#"exec "$@" 3>&0 </dev/null"#,
        "sh",
        env!("CARGO_BIN_EXE_gradwire"),
        "run",
    ]);
    command.args(options).args([
        "--",
        "sh",
        "-c",
        &format!("(trap '' TERM; exec sleep 120) & {script}"),
    ]);
    (Running::start(command.stdin(writer)), lines_of(reader))
}

fn from_workers(lines: &[String]) -> BTreeSet<&str> {
    lines.iter().map(String::as_str).filter(|line| !line.starts_with("gradwire: ")).collect()
}

#[test]
fn the_workers_form_a_group() {
    if let Some(group) = Group::try_from_env().unwrap() {
        return block_on(async {
            let rank = group.rank();
            let worker = gradwire::worker(format!("w{rank}")).join(group).await.unwrap();
            println!("\ngathered {:?}", worker.all_gather(rank * 10, LIMIT).await.unwrap());
            worker.shutdown().await.unwrap();
        });
    }
    let mut command = gradwire(&["run", "-n", "3", "--"]);
    command.arg(env::current_exe().unwrap()).args([
        "--exact",
        "the_workers_form_a_group",
        "--nocapture",
    ]);
    let (code, lines) = Running::start(&mut command).end();
    assert_eq!(code, Some(0), "{lines:#?}");
    for rank in 0..3 {
        let expected = format!(r#"[{rank}] gathered {{"w0": 0, "w1": 10, "w2": 20}}"#);
        assert!(lines.contains(&expected), "{lines:#?}");
    }
}

#[test]
fn each_line_is_whole_and_has_its_rank() {
    let script =
        r#"printf 'of '; echo "error $GRADWIRE_RANK" >&2; printf '%s\nunended' $GRADWIRE_SIZE"#;
    let (code, lines) = shells(&["-n", "2"], script).end();
    let expected =
        ["[0] of 2", "[1] of 2", "[0] error 0", "[1] error 1", "[0] unended", "[1] unended"];
    assert_eq!((code, from_workers(&lines)), (Some(0), expected.into()));
}

#[test]
fn each_run_has_a_fresh_key_unless_one_is_given() {
    let key = |command: &mut Command| {
        let (_, lines) =
            Running::start(command.args(["run", "-n2", "sh", "-c", "echo $GRADWIRE_KEY"])).end();
        let keys =
            Vec::from_iter(from_workers(&lines).into_iter().map(|line| line[4..].to_owned()));
        assert!(keys.len() == 2 && keys[0] == keys[1], "{lines:?}");
        keys[0].clone()
    };
    let (first, second) = (key(&mut gradwire(&[])), key(&mut gradwire(&[])));
    assert!(first.len() == 64 && first != second);
    assert_eq!(key(gradwire(&[]).env("GRADWIRE_KEY", "mine")), "mine");
}

#[test]
fn one_failure_ends_the_others_and_all_that_they_started() {
    let (running, descendants) =
        shells_with_children(&["-n3"], "[ $GRADWIRE_RANK = 1 ] && exit 7; wait");
    let (code, lines) = running.end();
    assert_eq!(code, Some(7));
    assert!(lines.iter().any(|line| line.contains("rank 1 failed")), "{lines:?}");
    until_closed(&descendants);
}

#[test]
fn signals_are_passed_on() {
    let script = "trap 'echo poked' USR1; trap 'echo leaving; exit 0' TERM; echo ready; \
                  while [ $((turns += 1)) -lt 1200 ]; do sleep 0.1; done 2>/dev/null";
    let running = shells(&["-n2", "--grace=600"], script);
    running.wait_for("ready", 2);
    running.signal(Signal::USR1);
    running.wait_for("poked", 2);
    running.signal(Signal::TERM);
    let (code, lines) = running.end();
    assert_eq!((code, from_workers(&lines)), (Some(0), ["[0] leaving", "[1] leaving"].into()));
}

#[test]
fn workers_that_will_not_end_are_killed() {
    let (running, descendants) =
        shells_with_children(&["-n2", "--grace=0.05"], "trap '' TERM; echo ready; wait");
    running.wait_for("ready", 2);
    running.signal(Signal::TERM);
    assert_eq!(running.end().0, Some(137));
    until_closed(&descendants);
}

#[test]
fn nothing_outlives_a_launcher_that_is_killed() {
    let (running, descendants) = shells_with_children(&["-n2"], "echo ready; wait");
    running.wait_for("ready", 2);
    assert_eq!(descendants.try_recv(), Err(mpsc::TryRecvError::Empty));
    running.signal(Signal::KILL);
    assert_eq!(running.end().0, None);
    until_closed(&descendants);
}

#[test]
fn mistakes_are_named() {
    let mistakes: [(&[&str], &str); 6] = [
        (&["run", "-n1", "./no-such-program"], "cannot start \"./no-such-program\""),
        (&["run", "-n0", "true"], "--workers"),
        (&["run", "-n1", "--grace=nan", "true"], "--grace"),
        (&["run", "-n1", "--restarts=-1", "true"], "--restarts"),
        (&["run", "-n2", "--address=127.0.0.1:1,,", "true"], "is not an address"),
        (&["status", "nowhere"], "is not an address"),
    ];
    for (arguments, expected) in mistakes {
        let (code, lines) = Running::start(&mut gradwire(arguments)).end();
        assert!(code != Some(0) && lines.concat().contains(expected), "{lines:?}");
    }
}

#[test]
fn inside_another_program_the_command_returns_and_starts_itself_as_told() {
    let words = |words: &[&str]| Vec::from_iter(words.iter().map(Into::into));
    if let Some(group) = Group::try_from_env().unwrap() {
        let program = words(&["env", "--", env!("CARGO_BIN_EXE_gradwire")]);
        let run = ["run", "-n1", "sh", "-c", "exit 7"];
        let codes = [
            gradwire::cli::main(program.clone(), words(&["--version"])),
            gradwire::cli::main(program.clone(), words(&["--no-such-flag"])),
            gradwire::cli::main(program, words(&run)),
            gradwire::cli::main(Vec::new(), words(&run)),
        ];
        return println!("\nrank {} got {codes:?}", group.rank());
    }
    let mut command = gradwire(&["run", "-n1", "--"]);
    let test = "inside_another_program_the_command_returns_and_starts_itself_as_told";
    command.arg(env::current_exe().unwrap()).args(["--exact", test, "--nocapture"]);
    let (_, lines) = Running::start(&mut command).end();
    assert!(from_workers(&lines).contains("[0] rank 0 got [0, 2, 7, 1]"), "{lines:#?}");
}

const STUCK: RemoteFn<(), ()> = RemoteFn::new("stuck\x1b[2J");

fn group(key: Option<&str>) -> (Vec<Worker>, String) {
    let meeting = LocalMeeting::new();
    let joins = [("a", 0), ("b", 1)].map(|(name, rank)| {
        let builder =
            key.iter().map(Key::new).fold(gradwire::worker(name).timeout(None), Builder::key);
        let group = Group::fixed(meeting.clone(), rank, 2).named("job").join_timeout(LIMIT);
        builder.serve(STUCK, |_, ()| std::future::pending()).join(group)
    });
    (block_on(join_all(joins)).unwrap(), meeting.address().unwrap().to_string())
}

fn status(address: &str, key: &str, options: &[&str]) -> (Option<i32>, String) {
    let mut command = gradwire(&["status", address, "--group=job", "--timeout=50"]);
    let (code, lines) = Running::start(command.args(options).env("GRADWIRE_KEY", key)).end();
    (code, lines.join("\n"))
}

#[test]
fn status_shows_a_stuck_call_and_leaves_the_group_as_it_was() {
    let (workers, address) = group(Some("secret"));
    let stuck = workers[1].call("a", STUCK, ());

    let (code, text) = status(&address, "secret", &[]);
    assert_eq!(code, Some(0), "{text}");
    for expected in ["rank 0 a", "rank 1 b", "calls.open", r"for `stuck\u{1b}[2J` on `a` (rank 0)"]
    {
        assert!(text.contains(expected), "{text}");
    }
    let shown: Value = serde_json::from_str(&status(&address, "secret", &["--json"]).1).unwrap();
    let b = &shown["members"][1];
    let seen = json!([
        b["name"],
        b["counts"]["calls.open"],
        b["calls"][0]["peer"],
        b["calls"][0]["function"]
    ]);
    assert_eq!(seen, json!(["b", 1, "a", STUCK.name()]));

    drop(stuck);
    assert_eq!(workers[0].roster().len(), 2);
    block_on(join_all(workers.iter().map(|worker| worker.shutdown_within(LIMIT)))).unwrap();
}

#[test]
fn status_needs_the_key_and_reports_a_dead_member() {
    let (workers, address) = group(Some("secret"));
    let (code, text) = status(&address, "wrong", &[]);
    assert!(code == Some(1) && text.contains("key") && !text.contains("calls.open"), "{text}");

    workers[1].stop();
    let (code, text) = status(&address, "secret", &[]);
    assert!(code == Some(1) && text.contains("calls.open"), "{text}");
    assert!(text.contains("rank 1 b\n  no answer: "), "{text}");
}

#[cfg(feature = "tls")]
#[test]
fn status_visits_a_group_that_uses_tls() {
    let folder = |name| format!("{}/backend-tcp/tests/certs/{name}", env!("CARGO_MANIFEST_DIR"));
    let (tls, meeting) =
        (gradwire::tcp::Tls::from_dir(folder("group")).unwrap(), LocalMeeting::new());
    let builder = gradwire::worker("a").key(Key::new("secret")).transport(tls);
    let _worker = block_on(builder.join(Group::fixed(meeting.clone(), 0, 1).named("job"))).unwrap();
    let (own, stranger) = (folder("group"), folder("stranger"));
    let trials: [(&[&str], _, _); 5] = [
        (&["--tls", &own], 0, "rank 0 a"),
        (&["--tls", &own, "--tls-name=gradwire.test"], 0, "rank 0 a"),
        (&["--tls", &own, "--tls-name=another.test"], 1, "certificate"),
        (&["--tls", &stranger], 1, "certificate"),
        (&[], 1, "`--tls`"),
    ];
    for (options, expected_code, expected) in trials {
        let (code, text) = status(&meeting.address().unwrap().to_string(), "secret\n", options);
        assert!(code == Some(expected_code) && text.contains(expected), "{options:?}: {text}");
    }
}

fn at_home<'a>(command: &'a mut Command, home: &Path) -> &'a mut Command {
    command.env("HOME", home).env_remove("XDG_CONFIG_HOME")
}

fn status_at_home(address: &str, home: &Path) -> (Option<i32>, String) {
    let mut command = gradwire(&["status", address, "--group=job", "--timeout=50"]);
    let (code, lines) = Running::start(at_home(&mut command, home)).end();
    (code, lines.join("\n"))
}

#[test]
fn status_tries_the_users_key_and_never_makes_one() {
    let [(_keyed, keyed), (_keyless, keyless)] = [Some("secret"), None].map(group);
    let home = TempDir::new().unwrap();
    let (code, text) = status_at_home(&keyed, home.path());
    assert!(code == Some(1) && text.contains("set `GRADWIRE_KEY`"), "{text}");
    assert_eq!(fs::read_dir(&home).unwrap().count(), 0);

    let file = home.path().join(".config/gradwire/key");
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    let files = [
        ("secret\n", 0o600, Some(0), "rank 1 b"),
        ("another\n", 0o600, Some(1), ".config/gradwire/key: "),
        ("secret\n", 0o644, Some(1), "chmod 600"),
    ];
    for (key, mode, expected_code, expected) in files {
        fs::write(&file, key).unwrap();
        fs::set_permissions(&file, fs::Permissions::from_mode(mode)).unwrap();
        let (code, text) = status_at_home(&keyed, home.path());
        assert!(code == expected_code && text.contains(expected), "{text}");
        let (code, text) = status_at_home(&keyless, home.path());
        assert!(code == Some(0) && text.contains("rank 1 b"), "{text}");
    }
}

#[test]
fn processes_that_start_together_share_the_users_key_unless_one_is_given() {
    if Group::try_from_env().unwrap().is_some() {
        let key = Key::for_user().map(|key| String::from_utf8(key.expose().into()).unwrap());
        return println!("\nhas {}", key.unwrap_or_else(|error| error.to_string()));
    }
    let home = TempDir::new().unwrap();
    let keys = |variable: &str| {
        let mut command = gradwire(&["run", "-n8", "--", "env", "-u", "GRADWIRE_KEY", variable]);
        let test = "processes_that_start_together_share_the_users_key_unless_one_is_given";
        command.arg(env::current_exe().unwrap()).args(["--exact", test, "--nocapture"]);
        let (_, lines) = Running::start(at_home(&mut command, home.path())).end();
        Vec::from_iter(
            lines.iter().filter_map(|line| Some(line.split_once("] has ")?.1.to_owned())),
        )
    };
    assert_eq!(keys("GRADWIRE_KEY=mine"), ["mine"; 8]);
    assert!(keys("GRADWIRE_KEY=")[0].contains("`GRADWIRE_KEY` is empty"));
    assert_eq!(fs::read_dir(&home).unwrap().count(), 0);

    let elsewhere = format!("XDG_CONFIG_HOME={}/elsewhere", home.path().display());
    for (variable, folder) in [("XDG_CONFIG_HOME=", ".config"), (&elsewhere, "elsewhere")] {
        let keys = keys(variable);
        let text = fs::read_to_string(home.path().join(folder).join("gradwire/key")).unwrap();
        assert_eq!(keys, [text.trim_end_matches('\n'); 8]);
    }
}
