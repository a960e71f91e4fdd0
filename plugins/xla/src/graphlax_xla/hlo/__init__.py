"""XLA's general operations in terms of `lax`, shared by the kernels and the StableHLO rules."""

from graphlax_xla.hlo.algebra import compute_cholesky, compute_convolution, compute_dot
from graphlax_xla.hlo.indexing import (
    gather_slices,
    read_dynamic_slice,
    scatter_updates,
    update_dynamic_slice,
)
from graphlax_xla.hlo.random import generate_random_bits
from graphlax_xla.hlo.reductions import Window, apply_select_and_scatter, reduce_axes, reduce_window
from graphlax_xla.hlo.sorting import make_total_order_keys, sort_operands

__all__ = [
    "Window",
    "apply_select_and_scatter",
    "compute_cholesky",
    "compute_convolution",
    "compute_dot",
    "gather_slices",
    "generate_random_bits",
    "make_total_order_keys",
    "read_dynamic_slice",
    "reduce_axes",
    "reduce_window",
    "scatter_updates",
    "sort_operands",
    "update_dynamic_slice",
]
