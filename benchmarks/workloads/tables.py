"""The tables of workloads, and helpers for their builders."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

SizeSelector = Callable[[Any, Any], Any]
Workload = tuple[Callable[..., Any], Sequence[Any]]
Builder = Callable[[SizeSelector], Workload]

LOOPS: dict[str, Builder] = {}
STRAIGHT_LINE: dict[str, Builder] = {}
PASS_PROBES: dict[str, Builder] = {}


def register_workload(table: dict[str, Builder]) -> Callable[[Builder], Builder]:
    """Return a decorator that adds a function `build_<name>` to `table` under `<name>`."""
    return lambda build: table.setdefault(build.__name__.removeprefix("build_"), build)


def sample_normal_array(*shape: int, scale: float = 1.0) -> np.ndarray:
    return (scale * np.random.standard_normal(shape)).astype(np.float32)


def sample_integers(limit: int, *shape: int) -> np.ndarray:
    return np.random.randint(limit, size=shape).astype(np.int32)


def make_weight(*shape: int) -> tf.Variable:
    return tf.Variable(sample_normal_array(*shape, scale=shape[0] ** -0.5))
