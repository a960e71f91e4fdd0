"""Predicates on a `CompileConfig` that determine which CPU optimizations apply."""

import jax

from graphlax.extend import CallMode, CompileConfig


def supports_outlining(config: CompileConfig) -> bool:
    """Return whether `config` compiles for a single CPU device.

    With several devices XLA may add collectives, which an outlined region cannot contain.
    """
    return config.backend == jax.default_backend() == "cpu" and jax.device_count() == 1


def is_untransformed(config: CompileConfig) -> bool:
    """Return whether XLA compiles the program as emitted, alone or in the caller's `jit`."""
    return supports_outlining(config) and not config.is_differentiable


def is_direct_call(config: CompileConfig) -> bool:
    """Return whether the program is the outermost `jit`, which has options and may donate."""
    return supports_outlining(config) and config.mode is CallMode.DIRECT


def precomputes_weights(config: CompileConfig) -> bool:
    """Return whether an op on weights alone runs once, rather than in each call."""
    return is_direct_call(config) and config.is_enabled("weight_precomputation")


def is_partition(config: CompileConfig) -> bool:
    """Return whether the other cores run the program's other partitions at the same time."""
    return getattr(config.target, "is_partition", False)
