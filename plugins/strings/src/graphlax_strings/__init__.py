"""The strings op family: text, hashing, feature crosses, and structural ops on string tensors."""

from graphlax_strings import (  # noqa: F401
    crosses,
    edit_distance,
    hashing,
    numbers,
    regex,
    scripts,
    splitting,
    structural,
    text,
    unicode,
)
from graphlax_strings.registry import family

__all__ = ["family"]
