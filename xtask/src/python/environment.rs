//! Virtual environments: the repository's own in `target/venv`, and fresh ones.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};

use super::project::Project;
use crate::{Result, shell};

/// The benchmarks' figures and the list of torch's tests that do not pass are for this release.
const TORCH: &str = "torch==2.16.*";
const MATURIN: &str = "maturin==1.17.1";
const OLDEST_PYTHON: (u32, u32) = (3, 11);

const DESCRIBE: &str = "
import json, sys, sysconfig
print(json.dumps({
    'executable': sys.executable,
    'version': sys.version_info[:2],
    'packages': [path for path in sys.path if path.endswith('-packages')],
    'own_packages': sysconfig.get_path('purelib'),
    'scripts': sysconfig.get_path('scripts'),
}))";

#[derive(Args)]
pub(crate) struct Interpreter {
    /// A Python whose packages, such as torch, are to be used. Nothing is installed into it.
    /// [default: the variable XTASK_PYTHON, or else torch is installed into target/venv]
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
}

/// How the package's extension is built.
#[derive(Clone, Copy, Default, ValueEnum)]
pub(crate) enum Profile {
    #[default]
    Release,
    Dev,
}

/// What a Python says of itself.
#[derive(Deserialize, Serialize)]
struct Installation {
    executable: PathBuf,
    version: (u32, u32),
    packages: Vec<String>,
    own_packages: PathBuf,
    scripts: PathBuf,
}

impl Installation {
    fn of(python: &Path) -> Result<Self> {
        let shown = python.display();
        let said = Command::new(python).env_remove("PYTHONPATH").args(["-c", DESCRIBE]).output();
        let said = said.map_err(|error| format!("cannot run {shown}: {error}"))?;
        let this: Self = serde_json::from_slice(&said.stdout).map_err(|_| {
            format!("{shown} is not a working Python. {}", String::from_utf8_lossy(&said.stderr))
        })?;
        if this.version < OLDEST_PYTHON {
            let ((major, minor), (_, oldest)) = (this.version, OLDEST_PYTHON);
            let advice = format!("give 3.{oldest} or later with --python");
            return Err(format!("{shown} is Python {major}.{minor}: {advice}").into());
        }
        Ok(this)
    }
}

pub(crate) struct Environment {
    folder: PathBuf,
    /// Its packages can be imported here, after this environment's own.
    lender: Option<Installation>,
}

impl Environment {
    /// The repository's own, with torch. It is kept from one command to the next.
    pub(crate) fn shared(interpreter: &Interpreter) -> Result<Self> {
        let variable = env::var_os("XTASK_PYTHON").filter(|path| !path.is_empty());
        let given = interpreter.python.clone().or(variable.map(PathBuf::from));
        let base = Installation::of(given.as_deref().unwrap_or("python3".as_ref()))?;

        let folder = shell::target_dir().join("venv");
        let (python, requirement) =
            (base.executable.clone(), given.as_ref().map_or(TORCH, |_| "torch"));
        // The user may have activated it, or named its own Python.
        let is_itself = python.starts_with(&folder);
        let this = Self { folder, lender: given.filter(|_| !is_itself).and(Some(base)) };

        let (file, lender) =
            (this.folder.join("borrows-from"), serde_json::to_string(&this.lender)?);
        let is_current = fs::read_to_string(&file).is_ok_and(|old| old == lender);
        if !(is_itself || is_current && this.executable().exists()) {
            this.create(&python)?;
            fs::write(file, lender)?;
        }
        this.install(&[requirement, "numpy"])?;
        Ok(this)
    }

    /// A new one in `folder`, with nothing but pip.
    pub(crate) fn empty_at(&self, folder: PathBuf) -> Result<Self> {
        let new = Self { folder, lender: None };
        new.create(&self.executable())?;
        Ok(new)
    }

    /// A new one in `folder` that sees this one's packages, so that torch is not installed again.
    pub(crate) fn lend_to(&self, folder: PathBuf) -> Result<Self> {
        let new = Self { folder, lender: Some(Installation::of(&self.executable())?) };
        new.create(&self.executable())?;
        Ok(new)
    }

    fn create(&self, python: &Path) -> Result {
        shell::run(shell::command(python).args(["-m", "venv", "--clear"]).arg(&self.folder))?;
        if let Some(lender) = &self.lender {
            let file = Installation::of(&self.executable())?.own_packages.join("borrowed.pth");
            fs::write(file, lender.packages.join("\n") + "\n")?;
        }
        Ok(())
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    fn executable(&self) -> PathBuf {
        self.folder.join("bin/python")
    }

    /// A program that is run as if the environment had been activated.
    pub(crate) fn tool(&self, program: impl AsRef<OsStr>) -> Command {
        let mut path = self.folder.join("bin").into_os_string();
        let borrowed = self.lender.iter().map(|lender| lender.scripts.clone().into_os_string());
        for more in borrowed.chain(env::var_os("PATH")) {
            path.extend([":".as_ref(), more.as_os_str()]);
        }
        let mut command = shell::command(program);
        command.env("PATH", path).env("VIRTUAL_ENV", &self.folder).env_remove("PYTHONPATH");
        command.env("CARGO_TARGET_DIR", shell::target_dir());
        command
    }

    /// The same for a program that starts workers. They stay on loopback, and away from the user's key.
    pub(crate) fn workers(&self, program: impl AsRef<OsStr>) -> Command {
        let loopback = if cfg!(target_os = "linux") { "lo" } else { "lo0" };
        let mut command = self.tool(self.folder.join("bin").join(program.as_ref()));
        command.env("XDG_CONFIG_HOME", self.folder.join("config")).env_remove("GRADWIRE_KEY");
        command.envs(["TP_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"].map(|name| (name, loopback)));
        command
    }

    pub(crate) fn pip(&self, subcommand: &str) -> Command {
        let mut pip = self.tool(self.executable());
        // Standard output is for results.
        pip.args(["-m", "pip", subcommand, "--quiet"]).stdout(io::stderr());
        pip.env("PIP_DISABLE_PIP_VERSION_CHECK", "1");
        pip
    }

    /// Installs those of `requirements` that are missing. If none is, it needs no network.
    pub(crate) fn install(&self, requirements: &[impl AsRef<OsStr>]) -> Result {
        shell::run(self.pip("install").args(requirements))
    }

    /// Installs what the package needs to be built and to run.
    pub(crate) fn install_dependencies(&self) -> Result {
        self.install(&[Project::read()?.dependencies, vec![MATURIN.to_owned()]].concat())
    }

    /// Builds the package as it stands in the checkout, and installs it.
    pub(crate) fn install_package(&self, profile: Profile) -> Result {
        self.install_dependencies()?;
        let mut pip = self.pip("install");
        pip.args(["--no-build-isolation", "--no-deps", "--force-reinstall"]).arg(Project::folder());
        let profile = match profile {
            Profile::Release => "--profile=release",
            Profile::Dev => "--profile=dev",
        };
        shell::run(pip.env("MATURIN_PEP517_ARGS", profile))
    }
}
