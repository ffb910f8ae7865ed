//! The results as Markdown tables, lined up so that they read well in a terminal too.

use super::plan::{System, Target, Unit};
use super::results::{Results, Series};

/// Every figure, and then the targets that could be judged.
pub(super) fn all(results: &Results) -> String {
    let tables = [figures(results), targets(results)];
    tables.into_iter().flatten().collect::<Vec<_>>().join("\n")
}

pub(super) fn figures(results: &Results) -> Option<String> {
    let row = |series: &Series| {
        let (least, most) = series.spread();
        let optional = |value: Option<f64>| value.map(number).unwrap_or_default();
        let against_torch = results.advantage(series, System::TorchTcp);
        [
            format!("`{}`", series.case.name),
            series.system.to_string(),
            quantity(series.median(), series.case.unit),
            match series.samples.len() {
                1 => String::new(),
                _ => format!("{} to {}", number(least), number(most)),
            },
            optional(series.median_of(|sample| sample.p99_us)),
            optional(series.median_of(|sample| sample.cpu_us)),
            against_torch.map(|times| quantity(times, Unit::Times)).unwrap_or_default(),
            series.setup.label.to_owned(),
        ]
    };
    let heads =
        ["case", "system", "median", "spread", "p99, µs", "CPU, µs", "over torch-tcp", "set-up"];
    markdown(heads, 2..7, results.0.iter().map(row).collect())
}

pub(super) fn targets(results: &Results) -> Option<String> {
    let mut rows = Vec::new();
    for series in &results.0 {
        for verdict in results.verdicts(series) {
            let unit = series.case.unit;
            let (against, reached, target) = match verdict.target {
                Target::Beats(other, times) => (
                    other.to_string(),
                    quantity(verdict.reached, Unit::Times),
                    format!("≥ {times}×"),
                ),
                Target::Within(other, times) => (
                    other.to_string(),
                    format!("{} the time", quantity(verdict.reached, Unit::Times)),
                    format!("≤ {times}×"),
                ),
                Target::WithinCase(case, times) => (
                    format!("its `{case}`"),
                    format!("{} the time", quantity(verdict.reached, Unit::Times)),
                    format!("≤ {times}×"),
                ),
                Target::AtMost(most) => {
                    let most = format!("≤ {}", with_unit(most.to_string(), unit));
                    (String::new(), quantity(verdict.reached, unit), most)
                }
            };
            let (case, system) = (format!("`{}`", series.case.name), series.system.to_string());
            let met = if verdict.met { "yes" } else { "**no**" };
            rows.push([case, system, against, reached, target, met.to_owned()]);
        }
    }
    markdown(["case", "system", "against", "measured", "target", "met"], 3..5, rows)
}

pub(super) fn markdown<const N: usize>(
    heads: [&str; N],
    numeric: std::ops::Range<usize>,
    mut rows: Vec<[String; N]>,
) -> Option<String> {
    if rows.is_empty() {
        return None;
    }
    rows.insert(0, heads.map(str::to_owned));
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).fold(3, usize::max)
    });
    let rule = std::array::from_fn(|column| {
        "-".repeat(widths[column] - 1) + if numeric.contains(&column) { ":" } else { "-" }
    });
    rows.insert(1, rule);
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).enumerate().map(|(column, (cell, width))| {
            if numeric.contains(&column) {
                format!("{cell:>width$}")
            } else {
                format!("{cell:width$}")
            }
        });
        format!("| {} |\n", cells.collect::<Vec<_>>().join(" | "))
    };
    Some(rows.iter().map(line).collect())
}

pub(super) fn quantity(value: f64, unit: Unit) -> String {
    with_unit(number(value), unit)
}

fn with_unit(number: String, unit: Unit) -> String {
    let gap = if matches!(unit, Unit::Times | Unit::Percent | Unit::PerSecond) { "" } else { " " };
    format!("{number}{gap}{}", unit.names().1)
}

/// About three significant digits.
fn number(value: f64) -> String {
    match value {
        1e6.. => format!("{}M", number(value / 1e6)),
        1e4.. => format!("{}k", number(value / 1e3)),
        100.0.. => format!("{value:.0}"),
        10.0.. => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}
