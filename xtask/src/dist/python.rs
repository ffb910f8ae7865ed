//! The Python package: installed from its wheel, its sdist and a git URL, and on the oldest torch.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use super::workspace;
use crate::python::{Environment, Interpreter, Project};
use crate::{Result, shell};

/// It starts its own workers, and fails if it does not learn.
const EXAMPLE: &str = "parameter_server.py";
const TRAINING_LIMIT: Duration = Duration::from_secs(300);

const EXTENSION: &str = "gradwire/_native.abi3.so";
const IN_THE_WHEEL: [&str; 4] =
    [EXTENSION, "gradwire/_native.pyi", "gradwire/py.typed", "gradwire-drop-in.pth"];
const NOT_LINKED: [&str; 3] = ["libtorch", "libc10", "libpython"];

const IS_INSTALLED_HERE: &str = "import sys, gradwire, torch; print('torch', torch.__version__); \
    assert gradwire.__file__.startswith(sys.prefix), gradwire.__file__";

/// `url` is that of a git repository with the checkout's files.
pub(super) fn run(interpreter: &Interpreter, scratch: &Path, url: &str) -> Result {
    let shared = Environment::shared(interpreter)?;
    shared.install_dependencies()?;
    // Or pip would find it among the borrowed packages, and install nothing.
    shell::run(shared.pip("uninstall").args(["--yes", "gradwire"]))?;

    let out = shell::target_dir().join("dist");
    let wheel = build(&shared, &["build", "--release"], &out.join("wheel"))?;
    let sdist = build(&shared, &["sdist"], &out.join("sdist"))?;
    inspect(&shared, &wheel, &scratch.join("unpacked-wheel"))?;
    install_and_train(&shared.lend_to(scratch.join("from-wheel"))?, wheel.as_ref())?;

    let packages = workspace::packages()?;
    let url = format!("git+{url}#subdirectory=python");
    for (name, source) in [("from-sdist", sdist.as_os_str()), ("from-git-url", url.as_ref())] {
        // The builds of other people's crates serve again, but ours must come from these sources.
        let ours = packages.iter().filter_map(|package| package["name"].as_str());
        let ours = ours.filter(|name| name.starts_with("gradwire")).flat_map(|name| ["-p", name]);
        shell::run(shell::cargo().args(["clean", "--release"]).args(ours))?;
        install_and_train(&shared.lend_to(scratch.join(name))?, source)?;
    }

    // It borrows nothing, so it also shows that the package names all that it needs.
    let oldest = shared.empty_at(scratch.join("oldest-torch"))?;
    oldest.install(&[format!("torch=={}", Project::read()?.oldest_torch()?)])?;
    install_and_train(&oldest, wheel.as_ref())?;

    println!("the wheel and the sdist are in {}", out.display());
    Ok(())
}

/// Has maturin make one file in the folder `out`.
fn build(environment: &Environment, task: &[&str], out: &Path) -> Result<PathBuf> {
    if out.exists() {
        fs::remove_dir_all(out)?;
    }
    let mut maturin = environment.tool("maturin");
    shell::run(maturin.current_dir(Project::folder()).args(task).arg("--out").arg(out))?;
    Ok(fs::read_dir(out)?.next().ok_or("maturin made nothing")??.path())
}

fn inspect(environment: &Environment, wheel: &Path, unpacked: &Path) -> Result {
    let name = wheel.file_name().unwrap_or_default().to_string_lossy();
    if !name.contains("-cp311-abi3-") {
        return Err(format!("{name} is not for the stable ABI of Python 3.11 and later").into());
    }
    shell::run(environment.tool("python").args(["-m", "zipfile", "-e"]).args([wheel, unpacked]))?;
    if let Some(file) = IN_THE_WHEEL.iter().find(|file| !unpacked.join(file).is_file()) {
        return Err(format!("{name} has no {file}").into());
    }
    let list = if cfg!(target_os = "macos") { &["otool", "-L"][..] } else { &["ldd"] };
    let linked =
        shell::output(Command::new(list[0]).args(&list[1..]).arg(unpacked.join(EXTENSION)))?;
    match NOT_LINKED.iter().find(|library| linked.contains(*library)) {
        Some(library) => Err(format!("the extension is linked to {library}:\n{linked}").into()),
        None => Ok(()),
    }
}

fn install_and_train(environment: &Environment, source: &OsStr) -> Result {
    let home = environment.folder().join("home");
    fs::create_dir(&home)?;
    fs::copy(Project::folder().join("examples").join(EXAMPLE), home.join(EXAMPLE))?;
    // pip would keep the wheel that it builds, and use it for the next sdist of that name.
    shell::run(environment.pip("install").current_dir(&home).arg("--no-cache-dir").arg(source))?;

    let steps = [
        ("python", &["-c", IS_INSTALLED_HERE][..]),
        ("gradwire", &["run", "-n", "2", "--", "gradwire", "--version"]),
        ("python", &[EXAMPLE]),
    ];
    steps.into_iter().try_for_each(|(program, arguments)| {
        let mut command = environment.workers(program);
        shell::run_within(command.current_dir(&home).args(arguments), TRAINING_LIMIT)
    })
}
