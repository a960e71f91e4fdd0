"""Contraction of two tensors with labelled axes, as one `dot_general`."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from jax import Array, lax

from graphlax import InvalidArgumentError, is_known_equal
from graphlax_math.arrays import is_low_precision_float

Labels = Sequence[Hashable]


class LabelledArray(NamedTuple):
    """A tensor with one label for each axis."""

    array: Array
    labels: Labels

    def get_axes(self, labels: Labels) -> tuple[int, ...]:
        return tuple(map(self.labels.index, labels))

    def get_axis_size(self, label: Hashable) -> int:
        return self.array.shape[self.labels.index(label)]

    def exclude_labels(self, labels: Labels) -> Labels:
        return [label for label in self.labels if label not in labels]

    def transpose_to_labels(self, labels: Labels) -> Array:
        return lax.transpose(self.array, self.get_axes(labels))


def make_batch_labels(rank: int) -> Labels:
    """Return labels for `rank` broadcast axes: negative indices, the only integer labels."""
    return range(-rank, 0)


def is_broadcast(size: int, other_size: int) -> bool:
    """Return whether an axis of `size` broadcasts. A symbolic size is compared with 1 last."""
    if is_known_equal(other_size, 1) or is_known_equal(size, 1):
        return not is_known_equal(other_size, 1)
    return size != other_size and size == 1


def squeeze_broadcast_axes(x: LabelledArray, other: LabelledArray) -> LabelledArray:
    """Drop the batch axes of `x` that broadcast against `other`, which avoids copying `x`."""
    shared = [label for label in x.labels if isinstance(label, int) and label in other.labels]
    broadcast_labels = [
        label
        for label in shared
        if is_broadcast(x.get_axis_size(label), other.get_axis_size(label))
    ]
    return LabelledArray(
        lax.squeeze(x.array, x.get_axes(broadcast_labels)), x.exclude_labels(broadcast_labels)
    )


def contract_arrays(
    x: LabelledArray, y: LabelledArray, output_labels: Labels, names: str
) -> LabelledArray:
    """Multiply `x` and `y`, and sum over the shared labels that are not in `output_labels`.

    Half-precision operands produce a float32 result. `names` names both in an error message.
    """
    shapes = f"{list(x.array.shape)} and {list(y.array.shape)}"
    x, y = squeeze_broadcast_axes(x, y), squeeze_broadcast_axes(y, x)
    shared = [label for label in x.labels if label in y.labels]
    if any(x.get_axis_size(label) != y.get_axis_size(label) for label in shared):
        raise InvalidArgumentError(
            f"{names} must have equal sizes in their contracted and batch dimensions, "
            f"got size-incompatible shapes {shapes}"
        )
    batch = [label for label in shared if label in output_labels]
    contracted = [label for label in shared if label not in output_labels]
    dimensions = (
        (x.get_axes(contracted), y.get_axes(contracted)),
        (x.get_axes(batch), y.get_axes(batch)),
    )
    dtype = np.float32 if is_low_precision_float(x.array) else None
    product = lax.dot_general(x.array, y.array, dimensions, preferred_element_type=dtype)
    return LabelledArray(product, [*batch, *x.exclude_labels(shared), *y.exclude_labels(shared)])
