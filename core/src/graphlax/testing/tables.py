"""Tables of cases as pytest tests."""

import runpy
from collections.abc import Callable, Mapping
from pathlib import Path

import pytest

from graphlax.family import OpFamily
from graphlax.testing.cases import Case


def table(cases: Mapping[str, Case]) -> Callable[[Case], None]:
    """Return a test parametrized over `cases`. Assign it to a name that starts with `test_`.

    Each case also runs with padded dimensions.
    """
    for case in cases.values():
        case.is_padded = True

    @pytest.mark.parametrize("case", cases.values(), ids=cases.keys())
    def test_case(case: Case) -> None:
        __tracebackhide__ = True
        case.check()

    test_case.cases = cases  # type: ignore[attr-defined]
    return test_case


def untested_ops(family: OpFamily, folder: Path) -> list[str]:
    """Return the ops of `family` that no `table` in the test files in `folder` covers."""
    cases = [
        case
        for path in sorted(folder.glob("test_*.py"))
        for value in runpy.run_path(str(path)).values()
        if getattr(value, "__module__", None) == __name__
        for case in getattr(value, "cases", {}).values()
    ]
    untested = set(family.ops) - {case.op for case in cases}
    for case in cases:
        if untested and case.op is None:
            untested -= case.collect_ops()
    return sorted(untested)
