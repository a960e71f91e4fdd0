"""The sizes of matmuls and convolutions."""

import numpy as np

from graphlax.ir.ops import Apply
from graphlax.ir.values import Shape, count_elements


def get_matmul_dimensions(op: Apply) -> tuple[int, int, int, int]:
    """Return `(batch, m, k, n)` of the `dot_general` `op`, as a batch of `[m, k] @ [k, n]`.

    Each is the product of the corresponding dimensions, which must be static.
    """
    (contracted, _), (batch, _) = op.params["dimension_numbers"]
    x, y = op.operands
    batch_size, contracted_size = (
        int(np.prod([x.shape[axis] for axis in axes])) for axes in (batch, contracted)
    )
    return (
        batch_size,
        x.size // (batch_size * contracted_size or 1),
        contracted_size,
        y.size // (batch_size * contracted_size or 1),
    )


def get_contracted_sizes(op: Apply) -> Shape:
    """Return the dimensions that a `dot_general` or a convolution sums over."""
    numbers = op.params["dimension_numbers"]
    if op.name == "dot_general":
        return tuple(op.operands[0].shape[axis] for axis in numbers[0][0])
    return tuple(op.operands[1].shape[axis] for axis in numbers.rhs_spec[1:])


def count_multiplications(op: Apply) -> int:
    """Return the number of scalar multiplications in a `dot_general` or a convolution."""
    return op.output.size * count_elements(get_contracted_sizes(op))
