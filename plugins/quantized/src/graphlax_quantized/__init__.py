"""The quantized op family."""

from graphlax_quantized import (  # noqa: F401
    elementwise,
    normalization,
    pooling,
    products,
    requantization,
    resize,
    shapes,
)
from graphlax_quantized.registry import family

__all__ = ["family"]
