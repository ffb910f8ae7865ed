//! Puts the results into docs/performance.md and the README.

use std::fs;
use std::process::Command;

use super::results::Results;
use super::{Options, chart, headline, table};
use crate::{Result, shell};

const BEGIN: &str = "<!-- `cargo xtask bench --write` replaces what follows. -->\n";
const END: &str = "<!-- End of the results. -->\n";

pub(super) fn write(
    results: &Results,
    options: &Options,
    torch: Option<&str>,
    failures: &[String],
) -> Result {
    let incomplete = match failures.len() {
        0 => String::new(),
        failed => format!(" **This run is incomplete: {failed} of its set-ups failed.**"),
    };
    let section = format!(
        "\nMeasured on {}, with {} and torch {}: {} launches of {} ms each.{incomplete}\n\n\
         ![The median of each case, for each system](performance.svg)\n\n\
         ### Against the targets\n\n{}\n### Every figure\n\n{}\n",
        machine()?,
        rustc_version()?,
        torch.unwrap_or_default(),
        options.launches,
        options.millis,
        table::targets(results).unwrap_or_default(),
        table::figures(results).unwrap_or_default(),
    );
    fs::write(shell::root().join("docs/performance.svg"), chart::svg(results))?;
    replace("docs/performance.md", &section)?;
    replace("README.md", &format!("\n{}\n", headline::table(results)))
}

fn replace(file: &str, section: &str) -> Result {
    let path = shell::root().join(file);
    let page = fs::read_to_string(&path)?;
    let lost = || format!("{file} has lost the comments around its results");
    let (before, rest) = page.split_once(BEGIN).ok_or_else(lost)?;
    let (_, after) = rest.split_once(END).ok_or_else(lost)?;
    fs::write(&path, [before, BEGIN, section, END, after].concat())?;
    eprintln!("wrote {file}");
    Ok(())
}

fn machine() -> Result<String> {
    let (cpu, memory) =
        (fs::read_to_string("/proc/cpuinfo")?, fs::read_to_string("/proc/meminfo")?);
    let model = field(&cpu, "model name").unwrap_or(std::env::consts::ARCH);
    let is_virtual = field(&cpu, "flags").is_some_and(|flags| flags.contains("hypervisor"));
    let kind = if is_virtual { "a virtual machine" } else { "a machine" };
    let kib = field(&memory, "MemTotal").and_then(|total| total.strip_suffix(" kB"));
    let gib = kib.ok_or("/proc/meminfo has no total")?.parse::<f64>()? / f64::from(1 << 20);
    let cores = std::thread::available_parallelism()?;
    let release = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let linux = release.trim().split('-').next().unwrap_or_default();
    Ok(format!("{kind} with {cores} cores ({model}), {gib:.0} GiB of memory and Linux {linux}"))
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| Some(line.strip_prefix(name)?.split_once(':')?.1.trim()))
}

fn rustc_version() -> Result<String> {
    let printed = String::from_utf8(Command::new("rustc").arg("--version").output()?.stdout)?;
    Ok(printed.split_whitespace().take(2).collect::<Vec<_>>().join(" "))
}
