"""Detects which JAX transformations the caller has applied."""

from collections.abc import Iterable
from typing import Any

import jax

from graphlax.compat.jax_internals.tracing import is_staging, is_top_level, try_concretize_array
from graphlax.passes.config import CallMode


def detect_call_mode(arrays: Iterable[Any]) -> CallMode:
    if is_top_level():
        return CallMode.DIRECT
    tracers = (x for x in arrays if isinstance(x, jax.core.Tracer))
    is_abstract = is_staging() or any(try_concretize_array(tracer) is None for tracer in tracers)
    return CallMode.TRACED if is_abstract else CallMode.DIFFERENTIATED
