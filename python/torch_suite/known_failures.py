"""The list of torch's tests that do not pass, and its comparison with a run."""

from __future__ import annotations

import tomllib
from collections.abc import Collection, Mapping
from typing import Literal

Outcome = Literal["passed", "failed", "skipped"]


def parse(text: str) -> dict[str, str]:
    """The reason for each test, from TOML in which each reason has an array of names."""
    reasons: dict[str, str] = {}
    for reason, names in tomllib.loads(text).items():
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise ValueError(f"{reason!r} must have an array of test names")
        if not reason.strip():
            raise ValueError(f"no reason is given for {names}")
        for name in names:
            if name in reasons:
                raise ValueError(f"{name} is listed twice")
            reasons[name] = reason
    return reasons


def compare(
    listed: Collection[str], collected: Collection[str], outcomes: Mapping[str, Outcome]
) -> list[str]:
    """Each way in which the list is wrong. `outcomes` has those collected tests that were run."""
    mistakes = [f"listed, but not collected: {name}" for name in listed if name not in collected]
    for name, outcome in outcomes.items():
        if name in listed and outcome == "passed":
            mistakes.append(f"listed, but passed: {name}")
        elif name not in listed and outcome != "passed":
            mistakes.append(f"not listed, but {outcome}: {name}")
    return mistakes
