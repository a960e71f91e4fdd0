"""Checks that the kernels of a function add no guard that excludes a valid size."""

from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np
import tensorflow as tf

import graphlax
from graphlax.runtime import program_cache
from graphlax.testing.compare import assert_same
from graphlax.testing.padding import force_poisoned_padding, trace_with_unknown_dimensions

Arguments = Sequence[np.ndarray]


def assert_single_lowering(
    function: Callable[..., Any], calls: Sequence[Arguments], tolerance: float = 0.0
) -> None:
    """Compare `calls` of different shapes with TensorFlow. All must share one padded lowering.

    A dimension can vary only if it is at least 2 in `calls[0]`. Dimensions that are equal there
    must be equal in every call.
    """
    __tracebackhide__ = True
    traced = trace_with_unknown_dimensions(function, calls[0])
    converted = graphlax.convert(traced)
    with (
        force_poisoned_padding() as failures,
        mock.patch.object(
            program_cache, "lower_subgraph", wraps=program_cache.lower_subgraph
        ) as spy,
    ):
        for call in calls:
            label = f"shapes {[x.shape for x in call]}"
            assert_same(converted(*call), traced(*call), tolerance=tolerance, label=label)
            if failures:
                raise AssertionError(
                    f"expected a padded lowering, got {failures[0]}"
                ) from failures[0]
            if spy.call_count != 1:
                raise AssertionError(f"expected 1 lowering, got {spy.call_count} after {label}")


def assert_matches_under_jit(
    function: Callable[..., Any], calls: Sequence[Arguments], tolerance: float = 0.0
) -> None:
    """Compare `calls` with TensorFlow under `jax.jit`, where a guard that fails is an error."""
    __tracebackhide__ = True
    traced = tf.function(function)
    jitted = jax.jit(graphlax.convert(traced))
    for index, call in enumerate(calls):
        expected = traced(*map(tf.constant, call))
        assert_same(jitted(*call), expected, tolerance=tolerance, label=f"call {index}")
