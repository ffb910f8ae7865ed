//! What was measured, and how it stands against the targets.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::plan::{self, Case, Setup, System, Target};

/// What one launch printed.
#[derive(Clone, Copy, Default, Deserialize)]
pub(super) struct Sample {
    #[serde(alias = "steps_per_s")]
    pub(super) value: f64,
    pub(super) p99_us: Option<f64>,
    pub(super) cpu_us: Option<f64>,
    pub(super) accuracy: Option<f64>,
}

/// The launches of one case on one system in one set-up.
pub(super) struct Series {
    pub(super) case: &'static Case,
    pub(super) system: System,
    pub(super) setup: Setup,
    pub(super) samples: Vec<Sample>,
}

impl Series {
    pub(super) fn new(case: &'static Case, system: System, setup: Setup) -> Self {
        Self { case, system, setup, samples: Vec::new() }
    }

    pub(super) fn median(&self) -> f64 {
        self.median_of(|sample| Some(sample.value)).unwrap_or(f64::NAN)
    }

    pub(super) fn median_of(&self, field: impl Fn(&Sample) -> Option<f64>) -> Option<f64> {
        let mut values: Vec<f64> = self.samples.iter().filter_map(field).collect();
        values.sort_by(f64::total_cmp);
        let lower = values.len().checked_sub(1)? / 2;
        Some(values[lower].midpoint(values[values.len() / 2]))
    }

    /// The least and the greatest value.
    pub(super) fn spread(&self) -> (f64, f64) {
        let values = self.samples.iter().map(|sample| sample.value);
        (values.clone().fold(f64::NAN, f64::min), values.fold(f64::NAN, f64::max))
    }

    fn advantage_over(&self, other: &Self) -> f64 {
        self.case.unit.advantage(self.median(), other.median())
    }
}

/// Keeps, of the set-ups of each system, the one with the best median.
pub(super) fn best_of_each_system(field: Vec<Series>) -> Vec<Series> {
    let mut best: Vec<Series> = Vec::new();
    for series in field {
        match best.iter_mut().find(|held| held.system == series.system) {
            Some(held) if series.advantage_over(held) > 1.0 => *held = series,
            Some(_) => {}
            None => best.push(series),
        }
    }
    best
}

/// One series for each case and system, in the order of the cases.
#[derive(Default)]
pub(super) struct Results(pub(super) Vec<Series>);

/// How a series stands against one of its targets.
pub(super) struct Verdict {
    pub(super) target: Target,
    pub(super) reached: f64,
    pub(super) met: bool,
}

impl Results {
    pub(super) fn by_case(&self) -> impl Iterator<Item = &[Series]> {
        self.0.chunk_by(|a, b| a.case.name == b.case.name)
    }

    /// How many times better `series` is than `other` in the same case, if that was measured.
    pub(super) fn advantage(&self, series: &Series, other: System) -> Option<f64> {
        Some(series.advantage_over(self.find(series.case.name, other)?))
    }

    pub(super) fn find(&self, case: &str, system: System) -> Option<&Series> {
        self.0.iter().find(|series| series.case.name == case && series.system == system)
    }

    /// Leaves out the targets whose other system was not measured.
    pub(super) fn verdicts(&self, series: &Series) -> Vec<Verdict> {
        let judge = |&target| {
            let (reached, met) = match target {
                Target::AtMost(most) => (series.median(), series.median() <= most),
                Target::Within(other, times) => {
                    let reached = self.advantage(series, other)?.recip();
                    (reached, reached <= times)
                }
                Target::WithinCase(case, times) => {
                    let reached = self.find(case, series.system)?.advantage_over(series);
                    (reached, reached <= times)
                }
                Target::Beats(other, times) => {
                    self.advantage(series, other).map(|reached| (reached, reached >= times))?
                }
            };
            Some(Verdict { target, reached, met })
        };
        plan::targets(series.case, series.system).iter().filter_map(judge).collect()
    }

    pub(super) fn json(&self, series: &Series) -> String {
        let (min, max) = series.spread();
        let others = series.case.systems.iter().filter(|other| **other != series.system);
        let ratios: Map<String, Value> = others
            .filter_map(|&other| Some((other.to_string(), self.advantage(series, other)?.into())))
            .collect();
        let verdicts = self.verdicts(series);
        let fields = [
            ("case", json!(series.case.name)),
            ("system", json!(series.system.to_string())),
            ("median", json!(series.median())),
            ("unit", json!(series.case.unit.names().0)),
            ("min", json!(min)),
            ("max", json!(max)),
            ("launches", json!(series.samples.len())),
            ("p99_us", json!(series.median_of(|sample| sample.p99_us))),
            ("cpu_us", json!(series.median_of(|sample| sample.cpu_us))),
            ("accuracy", json!(series.median_of(|sample| sample.accuracy))),
            ("setup", json!(Some(series.setup.label).filter(|label| !label.is_empty()))),
            ("times_better_than", json!(Some(ratios).filter(|ratios| !ratios.is_empty()))),
            ("met", json!(verdicts.iter().map(|verdict| verdict.met).reduce(|a, b| a && b))),
        ];
        // A JSON map would sort them, and put the case in the middle of the line.
        let fields = fields.iter().filter(|(_, value)| !value.is_null());
        let fields: Vec<_> = fields.map(|(name, value)| format!("\"{name}\":{value}")).collect();
        format!("{{{}}}", fields.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::plan::CASES;

    fn series(case: &str, system: System, values: &[f64]) -> Series {
        let case = CASES.iter().find(|known| known.name == case).unwrap();
        let samples = values.iter().map(|&value| Sample { value, ..Sample::default() }).collect();
        Series { samples, ..Series::new(case, system, system.setups(case)[0]) }
    }

    #[test]
    fn the_best_setup_is_the_quickest_or_the_one_that_does_most() {
        for (case, best) in [("latency", 2.0), ("echo-1m", 8.0)] {
            let field =
                [[4.0, 6.0], [1.0, 3.0], [7.0, 9.0]].map(|v| series(case, System::Tarpc, &v));
            let kept = best_of_each_system(field.into());
            assert_eq!(kept.iter().map(Series::median).collect::<Vec<_>>(), [best]);
        }
    }

    #[test]
    fn targets_are_judged_by_medians() {
        let results = Results(vec![
            series("latency", System::GradwireTcp, &[10.0, 1.0, 900.0]),
            series("latency", System::TorchTcp, &[150.0]),
            series("latency", System::Tarpc, &[19.0]),
            series("echo-1m", System::GradwireTcp, &[3.0]),
            series("echo-1m", System::Tonic, &[2.0]),
            series("idle-memory", System::GradwireTcp, &[21.0]),
            series("allreduce-4k-2", System::GradwireShm, &[8.0]),
            series("allreduce-4k-2", System::MpiShm, &[2.0]),
            series("latency-blocking", System::GradwireTcp, &[12.5]),
        ]);
        let judged = results.0.iter().flat_map(|series| results.verdicts(series));
        let judged: Vec<_> = judged.map(|verdict| (verdict.reached, verdict.met)).collect();
        assert_eq!(
            judged,
            [(15.0, true), (1.9, false), (1.5, true), (21.0, false), (4.0, false), (1.25, true)]
        );
        let line = results.json(&results.0[0]);
        assert!(line.starts_with(
            r#"{"case":"latency","system":"gradwire-tcp","median":10.0,"unit":"us","#
        ));
        assert_eq!(serde_json::from_str::<Value>(&line).unwrap()["met"], false);
    }
}
