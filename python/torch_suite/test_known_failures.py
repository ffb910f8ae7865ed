from pathlib import Path

import pytest
from known_failures import compare, parse


@pytest.mark.parametrize(
    ("listed", "outcome", "mistakes"),
    [
        ([], "passed", []),
        ([], "failed", ["not listed, but failed: A.a"]),
        ([], "skipped", ["not listed, but skipped: A.a"]),
        (["A.a"], "passed", ["listed, but passed: A.a"]),
        (["A.a"], "failed", []),
        (["A.a"], "skipped", []),
    ],
)
def test_the_list_must_be_right_either_way(listed, outcome, mistakes):
    assert compare(listed, ["A.a"], {"A.a": outcome}) == mistakes


def test_a_filter_excuses_a_listed_test_from_running_but_not_from_existing():
    mistakes = compare(["A.left_out", "A.gone"], ["A.a", "A.left_out"], {"A.a": "passed"})
    assert mistakes == ["listed, but not collected: A.gone"]


def test_each_test_has_its_reason():
    text = '"Asserts a hang." = ["A.a", "A.b"]\n"Needs CUDA." = ["B.a"]'
    expected = {"A.a": "Asserts a hang.", "A.b": "Asserts a hang.", "B.a": "Needs CUDA."}
    assert parse(text) == expected


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('one = ["A.a"]\ntwo = ["A.a"]', "A.a is listed twice"),
        ('one = "A.a"', "array of test names"),
        ("one = [1]", "array of test names"),
        ('" " = ["A.a"]', "no reason"),
    ],
)
def test_a_malformed_list_is_refused(text, complaint):
    with pytest.raises(ValueError, match=complaint):
        parse(text)


def test_the_real_list_names_methods_of_classes():
    names = parse(Path(__file__).with_name("failures.toml").read_text(encoding="utf-8"))
    assert [name for name in names if ".test_" not in name] == []
