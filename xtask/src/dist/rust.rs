//! The crates: outside the checkout, the command is installed and a small training program is built,
//! once from their packages and once from a git URL, and the one is run with the other.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::workspace;
use crate::tools::{self, Tool};
use crate::{Result, shell};

const PROGRAM: &str = include_str!("program.rs");
const IN_EVERY_PACKAGE: [&str; 3] = ["LICENSE-APACHE", "LICENSE-MIT", "README.md"];

/// The features that the workspace's tests give candle's dependencies. With them, its build serves here too.
const SAME_CANDLE: &str = r#"
getrandom = { version = "0.4", features = ["std", "sys_rng"] }
log = { version = "0.4", features = ["kv_unstable", "std"] }
once_cell = "1"
rustix = { version = "1", features = ["event", "fs", "mm", "net", "pipe", "process", "time"] }
"#;

/// Each published crate's version, by name.
type Crates = BTreeMap<String, String>;

/// `url` is that of a git repository with the checkout's files.
pub(super) fn run(scratch: &Path, url: &str) -> Result {
    tools::provide(&[Tool::Cmake, Tool::CxxCompiler])?;
    let (crates, unpacked) = (published()?, scratch.join("unpacked"));

    let folders = package(&crates, &unpacked)?;
    // These stand in for the registry, where the crates are yet to be.
    let patch =
        |(name, folder): (&String, &PathBuf)| format!("patch.crates-io.{name}.path = {folder:?}\n");
    let patches = String::from_iter(folders.iter().map(patch));
    let user = User::new(scratch.join("from-packages"), &crates, &patches)?;
    // The optional crates are compiled too, which shows that their packages lack no file.
    let dependencies = format!(
        "gradwire = {{ version = {:?}, features = [\"zmq\", \"nng\", \"tls\"] }}\ngradwire-conformance = {:?}",
        crates["gradwire"], crates["gradwire-conformance"]
    );
    user.install_and_train(&[&format!("--path={}", folders["gradwire"].display())], &dependencies)?;

    let user = User::new(scratch.join("from-git"), &crates, "")?;
    let source = ["--git", url, "--locked", "gradwire"];
    user.install_and_train(&source, &format!("gradwire = {{ git = {url:?} }}"))?;

    println!("{} packages are in {}", crates.len(), shell::target_dir().join("package").display());
    Ok(())
}

fn published() -> Result<Crates> {
    let text = |value: &serde_json::Value| value.as_str().unwrap_or_default().to_owned();
    let packages = workspace::packages()?;
    let published = packages.iter().filter(|package| package["publish"].is_null());
    Ok(published.map(|package| (text(&package["name"]), text(&package["version"]))).collect())
}

/// Packages the crates, unpacks them `into` a new folder, and says where each is.
fn package(crates: &Crates, into: &Path) -> Result<BTreeMap<String, PathBuf>> {
    let chosen = crates.keys().map(|name| format!("--package={name}"));
    shell::run(shell::cargo().args(["package", "--no-verify", "--allow-dirty"]).args(chosen))?;
    fs::create_dir(into)?;
    let unpack = |(name, version): (&String, &String)| {
        let archive = shell::target_dir().join(format!("package/{name}-{version}.crate"));
        // The archives' times are fixed, and cargo must not take new files for old ones.
        shell::run(Command::new("tar").arg("-xzmf").arg(archive).current_dir(into))?;
        let folder = into.join(format!("{name}-{version}"));
        match IN_EVERY_PACKAGE.iter().find(|file| !folder.join(file).is_file()) {
            Some(file) => Err(format!("the package of `{name}` has no {file}").into()),
            None => Ok((name.clone(), folder)),
        }
    };
    crates.iter().map(unpack).collect()
}

/// Someone with an empty folder.
struct User {
    home: PathBuf,
}

impl User {
    fn new(home: PathBuf, crates: &Crates, patches: &str) -> Result<Self> {
        // The workspace's own profile, so that the dependencies that it has built serve here too.
        let profile = "profile.dev.debug = false\nprofile.dev.package.\"*\".opt-level = 1\n";
        let own = crates.keys().map(|name| format!("profile.dev.package.{name}.opt-level = 0\n"));
        fs::create_dir_all(home.join(".cargo"))?;
        fs::write(
            home.join(".cargo/config.toml"),
            [profile, &String::from_iter(own), patches].concat(),
        )?;
        Ok(Self { home })
    }

    fn cargo(&self, subcommand: &str) -> Command {
        let mut cargo = shell::cargo();
        cargo
            .current_dir(&self.home)
            .env("CARGO_TARGET_DIR", shell::target_dir())
            .env("CARGO_INCREMENTAL", "0");
        // `install` reads no configuration from the folder that it runs in.
        cargo.args([subcommand, "--config=.cargo/config.toml"]);
        cargo
    }

    fn install_and_train(&self, source: &[&str], dependencies: &str) -> Result {
        let features = ["--no-default-features", "--features=cli,tcp,shm,tokio"];
        shell::run(
            self.cargo("install").args(["--debug", "--root=."]).args(features).args(source),
        )?;

        let package = "[package]\nname = \"fit-a-line\"\nedition = \"2024\"\n[workspace]";
        fs::write(
            self.home.join("Cargo.toml"),
            format!("{package}\n[dependencies]\n{dependencies}{SAME_CANDLE}"),
        )?;
        fs::copy(shell::root().join("Cargo.lock"), self.home.join("Cargo.lock"))?;
        fs::create_dir(self.home.join("src"))?;
        fs::write(self.home.join("src/main.rs"), PROGRAM)?;
        shell::run(&mut self.cargo("build"))?;

        let mut launcher = Command::new(self.home.join("bin/gradwire"));
        launcher.current_dir(&self.home).args(["run", "-n", "2", "--"]);
        shell::run(launcher.arg(shell::target_dir().join("debug/fit-a-line")))
    }
}
