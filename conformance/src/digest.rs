//! Picks from a failed case's output what is likely to explain the failure.

/// How many lines of each kind are shown.
const SHOWN: usize = 20;
/// A panic with its backtrace needs more.
const SHOWN_OF_CAUSES: usize = 100;

/// The first warnings and the end of the log, and last what is not the log: panics, and why each process failed.
pub(crate) fn digest(output: &str) -> String {
    let (log, causes): (Vec<_>, Vec<_>) = output.lines().partition(|line| level(line).is_some());
    let (earlier, last) = log.split_at(log.len().saturating_sub(SHOWN));
    let warnings = earlier.iter().filter(|line| matches!(level(line), Some("WARN" | "ERROR")));
    let sections = [
        ("the first warnings", Vec::from_iter(warnings.take(SHOWN).copied())),
        ("the end of the log", last.to_vec()),
        ("what failed, first to last", causes.into_iter().take(SHOWN_OF_CAUSES).collect()),
    ];
    let sections = sections.iter().filter(|(_, lines)| !lines.is_empty());
    sections.map(|(title, lines)| format!("-- {title}:\n{}\n", lines.join("\n"))).collect()
}

/// A line of the log begins with the time and its level.
fn level(line: &str) -> Option<&str> {
    let level = line.split_whitespace().nth(1)?;
    let is_level = ["TRACE", "DEBUG", "INFO", "WARN", "ERROR"].contains(&level);
    (is_level && line.starts_with(|first: char| first.is_ascii_digit())).then_some(level)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_early_cause_is_not_drowned_by_what_follows() {
        let line = |level, text| format!("2000-01-01T00:00:00Z {level:>5} target: {text}\n");
        let noise = line("DEBUG", "tried again").repeat(10_000);
        let panic = "thread 'main' panicked at src/lib.rs:1:1:\nno reactor\n";
        let shown = digest(&[&line("WARN", "no card"), panic, &noise, "b failed: gone\n"].concat());
        assert!(shown.contains("no card") && shown.ends_with(&format!("{panic}b failed: gone\n")));
        assert_eq!(shown.matches("tried again").count(), SHOWN);
    }
}
