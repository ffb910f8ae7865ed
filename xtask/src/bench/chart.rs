//! Draws each case that has peers as a panel of bars.

use super::results::{Results, Series};
use super::table::quantity;

const COLUMNS: usize = 2;
const PANEL_WIDTH: usize = 440;
const ROW_HEIGHT: usize = 18;
const MARGIN: usize = 16;
/// Where bars begin, after the systems' names.
const BAR_START: usize = 108;
const LONGEST_BAR: f64 = 240.0;

const STYLE: &str = "text{font:12px system-ui,sans-serif;fill:#1f2328}.title{font-weight:600}\
    .note{font-weight:400;fill:#59636e}.ours{fill:#0969da}.peer{fill:#8c959f}\
    .floor{fill:#fff;stroke:#8c959f}";

pub(super) fn svg(results: &Results) -> String {
    let cases: Vec<_> = results.by_case().filter(|case| case[0].case.is_compared()).collect();
    let (mut panels, mut top) = (String::new(), MARGIN);
    for row in cases.chunks(COLUMNS) {
        for (column, case) in row.iter().enumerate() {
            let left = MARGIN + column * PANEL_WIDTH;
            panels += &format!("<g transform=\"translate({left} {top})\">\n{}</g>\n", panel(case));
        }
        top += (row.iter().map(|case| case.len()).max().unwrap_or(0) + 2) * ROW_HEIGHT;
    }
    let width = COLUMNS * PANEL_WIDTH + MARGIN;
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{top}\" \
         viewBox=\"0 0 {width} {top}\" role=\"img\">\n\
         <title>gradwire beside its peers: the median of each case</title>\n<style>{STYLE}</style>\n\
         <rect width=\"{width}\" height=\"{top}\" fill=\"#fff\"/>\n{panels}</svg>\n"
    )
}

fn panel(all: &[Series]) -> String {
    let case = all[0].case;
    let better = if case.unit.more_is_better() { "longer" } else { "shorter" };
    let mut panel = format!(
        "<text class=\"title\" y=\"12\">{} <tspan class=\"note\">({better} is better)</tspan></text>\n",
        case.name
    );
    // A floor can be so far ahead that it would flatten every other bar. Then it is cut off.
    let libraries = all.iter().filter(|series| !series.system.is_floor());
    let most = all.iter().map(Series::median).fold(0.0, f64::max);
    let scale = most.min(2.0 * libraries.map(Series::median).fold(0.0, f64::max));
    for (row, series) in (1..).zip(all) {
        let (system, median) = (series.system, series.median());
        let (top, baseline) = (row * ROW_HEIGHT + 2, row * ROW_HEIGHT + 13);
        let length = (median / scale * LONGEST_BAR).clamp(1.0, LONGEST_BAR);
        let class = match system {
            _ if system.is_ours() => "ours",
            _ if system.is_floor() => "floor",
            _ => "peer",
        };
        let cut = if median > scale { "… " } else { "" };
        panel += &format!(
            "<text x=\"{}\" y=\"{baseline}\" text-anchor=\"end\">{system}</text>\
             <rect class=\"{class}\" x=\"{BAR_START}\" y=\"{top}\" width=\"{length:.1}\" height=\"13\"/>\
             <text x=\"{:.1}\" y=\"{baseline}\">{cut}{}</text>\n",
            BAR_START - 6,
            BAR_START as f64 + length + 5.0,
            quantity(median, case.unit),
        );
    }
    panel
}
