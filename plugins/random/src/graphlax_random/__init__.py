"""The random op family: TensorFlow's Philox streams and the samplers that use them."""

from graphlax_random import (  # noqa: F401
    basic,
    candidates,
    categorical,
    count_distributions,
    fractional_pooling,
    gamma,
    sources,
    truncated,
)
from graphlax_random.registry import family

__all__ = ["family"]
