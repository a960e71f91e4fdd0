"""The array op family: shapes, slices, gathers and other data-movement ops."""

from graphlax_array import (  # noqa: F401  Importing a module registers its kernels.
    blocks,
    broadcasting,
    concatenation,
    diagonals,
    edit_distance,
    empty_rows,
    fake_quantization,
    feature_crosses,
    fill,
    gathers,
    identities,
    index_ops,
    layout,
    padding,
    quantization,
    ragged,
    ragged_range,
    ragged_to_dense,
    ragged_variants,
    selection,
    sets,
    shapes,
    slices,
    sparse,
    sparse_arithmetic,
    sparse_variants,
    variants,
)
from graphlax_array.registry import family

__all__ = ["family"]
