"""The keyword arguments of `convert` and `load` that control compilation."""

from collections.abc import Iterable
from typing import Any

import attrs

from graphlax.family import OpFamily


def convert_names_to_tuple(names: str | Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


@attrs.frozen(kw_only=True)
class Options:
    """How a model is compiled.

    Attributes:
        checks: Raise where TensorFlow raises at run time.
        optimize: Run the passes and the target of the installed plugins.
        disabled_passes: The names of passes to skip.
        passes: `extend.ProgramPass` objects to run besides the installed ones.
        precision: The precision of float32 matmuls and convolutions, as in
            `jax.default_matmul_precision`.
        memory_budget: The bytes that one loop may allocate to batch work across iterations.
        max_list_size: Under the caller's `jit` or `vmap`, the capacity of a list or an axis whose
            size has no proved bound. Exceeding it raises an error.
        padded_outputs: Under the caller's `jit` or `vmap`, and in `export`, return an output whose
            shape depends on values as a `BoundedArray`, instead of raising.
        families: Op families to use besides the installed ones.
        backend: The platform to choose kernels for. It defaults to `jax.default_backend()`.
        seed: The seed of the stream that unseeded random ops draw from in direct calls.
    """

    checks: bool = True
    optimize: bool = True
    disabled_passes: tuple[str, ...] = attrs.field(default=(), converter=convert_names_to_tuple)
    passes: tuple[Any, ...] = attrs.field(default=(), converter=tuple[Any, ...])
    precision: str = "highest"
    memory_budget: int = attrs.field(default=64 * 2**20, validator=attrs.validators.ge(0))
    max_list_size: int | None = attrs.field(
        default=None, validator=attrs.validators.optional(attrs.validators.ge(1))
    )
    padded_outputs: bool = False
    families: tuple[OpFamily, ...] = attrs.field(default=(), converter=tuple[OpFamily, ...])
    backend: str | None = attrs.field(
        default=None, validator=attrs.validators.in_([None, "cpu", "gpu", "tpu"])
    )
    seed: int | None = None
