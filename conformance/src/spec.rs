//! Checks that `SPEC.md` and the cases agree.

use std::collections::{BTreeMap, BTreeSet};

use crate::harness::Case;
use crate::{cases, compile_fail};

/// The numbered rules in the documentation of `Transport` and of `RpcAgent`.
const RULES: [&str; 15] =
    ["T1", "T2", "T3", "T4", "T5", "T6", "T7", "T8", "T9", "A1", "A2", "A3", "A4", "A5", "A6"];

/// Each row's id, and whether it is marked as running once.
fn rows() -> BTreeMap<&'static str, bool> {
    let cells = include_str!("../SPEC.md")
        .lines()
        .filter_map(|line| line.strip_prefix("| ")?.split_once(" | "));
    cells.filter(|(id, _)| *id != "id").map(|(id, rest)| (id, rest.starts_with('○'))).collect()
}

/// The rows that are proved, and for each whether that is on one subject only.
fn proved() -> BTreeMap<&'static str, bool> {
    let mut proved = BTreeMap::from_iter(compile_fail::TESTS.iter().map(|(_, row)| (*row, true)));
    for case in cases::all() {
        case.rows.iter().for_each(|row| *proved.entry(row).or_insert(true) &= case.once);
    }
    proved
}

// Some rows are about candle itself.
#[cfg(feature = "candle")]
#[test]
fn every_row_has_a_case_or_a_compile_fail_test() {
    let proved = proved();
    let missing = Vec::from_iter(rows().into_keys().filter(|row| !proved.contains_key(row)));
    assert!(missing.is_empty(), "no case proves {missing:?}");
}

#[cfg(feature = "candle")]
#[test]
fn rows_that_run_once_are_marked_so() {
    let proved = proved();
    let differs = |(row, marked): &(&str, bool)| proved.get(row).is_some_and(|once| once != marked);
    let wrong = Vec::from_iter(rows().into_iter().filter(differs));
    assert!(wrong.is_empty(), "the mark is wrong on these rows: {wrong:?}");
}

#[test]
fn every_rule_has_a_case_that_its_implementers_can_run() {
    let cases = cases::all();
    let is_proved = |rule: &&str| {
        // An outside agent has no transport, and a case that runs once may run on another subject.
        let can_run = |case: &&Case| !case.once && (rule.starts_with('T') || !case.needs_transport);
        cases.iter().filter(can_run).any(|case| case.rows.contains(rule))
    };
    let missing = Vec::from_iter(RULES.into_iter().filter(|rule| !is_proved(rule)));
    assert!(missing.is_empty(), "no case proves {missing:?}");
}

#[test]
fn cases_name_only_rows_and_rules_that_exist() {
    let rows = rows();
    let unknown = Vec::from_iter(
        proved().into_keys().filter(|id| !rows.contains_key(id) && !RULES.contains(id)),
    );
    assert!(unknown.is_empty(), "`SPEC.md` has no rows {unknown:?}");
}

#[test]
fn no_two_cases_have_one_name() {
    let mut names = BTreeSet::new();
    for case in cases::all() {
        assert!(names.insert(case.name.clone()), "two cases are called {}", case.name);
    }
}
