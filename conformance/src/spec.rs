//! Checks that `SPEC.md` and the cases agree.

use std::collections::{BTreeMap, BTreeSet};

use crate::{cases, compile_fail};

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
fn cases_name_only_rows_and_rules_that_exist() {
    let is_rule = |id: &str| matches!(id.as_bytes(), [b'T', b'1'..=b'9'] | [b'A', b'1'..=b'6']);
    let rows = rows();
    let unknown =
        Vec::from_iter(proved().into_keys().filter(|id| !rows.contains_key(id) && !is_rule(id)));
    assert!(unknown.is_empty(), "`SPEC.md` has no rows {unknown:?}");
}

#[test]
fn no_two_cases_have_one_name() {
    let mut names = BTreeSet::new();
    for case in cases::all() {
        assert!(names.insert(case.name.clone()), "two cases are called {}", case.name);
    }
}
