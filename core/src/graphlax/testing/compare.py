"""Assertion that two pytrees of arrays match."""

from typing import Any

import jax
import numpy as np

from graphlax.comparison import describe_difference


def assert_same(actual: Any, expected: Any, *, tolerance: float = 0.0, label: str = "") -> None:
    """Compare dtypes, shapes and values, within the larger of `tolerance` and the dtype's own."""
    __tracebackhide__ = True
    actual_leaves, expected_leaves = (
        list(map(np.asarray, jax.tree.leaves(tree))) for tree in (actual, expected)
    )
    if len(actual_leaves) != len(expected_leaves):
        raise AssertionError(
            f"{label}: `actual` must have the {len(expected_leaves)} leaves of `expected`, "
            f"got {len(actual_leaves)}"
        )
    for index, (actual_leaf, expected_leaf) in enumerate(
        zip(actual_leaves, expected_leaves, strict=True)
    ):
        if difference := describe_difference(actual_leaf, expected_leaf, tolerance):
            raise AssertionError(
                f"{label} output {index}: {difference}\n"
                f"actual:\n{_format_excerpt(actual_leaf)}\nexpected:\n{_format_excerpt(expected_leaf)}".strip()
            )


def _format_excerpt(array: np.ndarray) -> str:
    return np.array2string(array, threshold=60)
