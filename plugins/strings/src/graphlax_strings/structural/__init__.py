"""Ops that rearrange, select or compare the elements of string tensors."""

from graphlax_strings.structural import (  # noqa: F401
    concatenation,
    fill,
    gathers,
    layout,
    ragged,
    selection,
    sets,
    shapes,
    sparse,
    variants,
)
