"""graphlax's target for XLA's CPU backend."""

import warnings

import jax

from graphlax.extend import hookimpl
from graphlax_cpu.target import CpuTarget

# The tuning relies on details of XLA that change between versions.
TESTED_JAX_VERSIONS = ((0, 10), (0, 11), (0, 12))


@hookimpl
def graphlax_targets() -> list[CpuTarget]:
    if jax.__version_info__[:2] in TESTED_JAX_VERSIONS:
        return [CpuTarget()]
    warnings.warn(
        f"graphlax-cpu is disabled: JAX {jax.__version__} is not in "
        f"TESTED_JAX_VERSIONS={TESTED_JAX_VERSIONS}",
        stacklevel=1,
    )
    return []
