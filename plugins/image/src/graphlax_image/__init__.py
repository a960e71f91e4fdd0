"""The image op family: resizing, cropping, warping, colour and non-max suppression."""

from graphlax_image import (  # noqa: F401
    boxes,
    color,
    crops,
    drawing,
    filters,
    glimpses,
    resize,
    warps,
)
from graphlax_image.registry import family

__all__ = ["family"]
