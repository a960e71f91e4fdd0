"""XLA operations, and modules exported from JAX. Importing a module registers its kernels."""

from graphlax_xla import (  # noqa: F401
    call_module,
    data,
    dynamic_sizes,
    gradient,
    higher_order,
    linear_algebra,
    sharding,
)
from graphlax_xla.registry import family

__all__ = ["family"]
