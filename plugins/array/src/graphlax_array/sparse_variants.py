"""Sparse tensors encoded as variants, the form in which `tf.map_fn` passes sparse rows.

A sparse tensor is three variants along the last axis: its indices, its values and its shape.
"""

import itertools
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import graphlax
from graphlax import InvalidArgumentError, Opaque, UnsupportedOpError, Variants, XlaOpKernelContext
from graphlax_array import index_math
from graphlax_array.arguments import get_sparse_input
from graphlax_array.registry import family

_COMPONENT_COUNT = 3


@graphlax.pytree
@attrs.frozen
class BoxedTensor(graphlax.Composite):
    """A variant that holds one tensor."""

    tensor: Any


def _get_serialized_input(ctx: XlaOpKernelContext) -> tuple[jax.Array, jax.Array, jax.Array]:
    if ctx.attr("out_type") is not Opaque.VARIANT:
        raise UnsupportedOpError("out_type must be variant, got string")
    return get_sparse_input(ctx, "sparse_")


@family.kernel("SerializeSparse")
def lower_serialize_sparse(ctx: XlaOpKernelContext) -> Variants:
    return Variants(map(BoxedTensor, _get_serialized_input(ctx)), (_COMPONENT_COUNT,))


@family.kernel(
    "SerializeManySparse", static_shape_reason="each row is a separate value in the program"
)
def lower_serialize_many_sparse(ctx: XlaOpKernelContext) -> Variants:
    indices, values, shape = _get_serialized_input(ctx)
    if len(shape) < 2:
        raise InvalidArgumentError(f"sparse_shape must have length >= 2, got length {len(shape)}")
    rows, row_count = indices[:, 0], ctx.constant(shape[0]).item()
    if row_count < 0:
        raise InvalidArgumentError(f"sparse_shape[0] must be non-negative, got {row_count}")
    ctx.check_indices(indices, shape, "sparse_indices")
    ctx.check(
        index_math.compute_differences(index_math.ravel_indices(indices, shape)) > 0,
        "a row of sparse_indices is out of order or repeated: the rows must be strictly increasing "
        "in row-major order for sparse_shape={}",
        shape,
    )
    ends = itertools.accumulate(
        ctx.constant(index_math.count_occurrences(rows, row_count)).tolist(), initial=0
    )
    components = [
        component
        for start, end in itertools.pairwise(ends)
        for component in (indices[start:end, 1:], values[start:end], shape[1:])
    ]
    return Variants(map(BoxedTensor, components), (row_count, _COMPONENT_COUNT))


@family.kernel("DeserializeSparse", ignore=["dtype"])
def lower_deserialize_sparse(ctx: XlaOpKernelContext) -> list[jax.Array]:
    """Lower DeserializeSparse.

    The outer axes of the variant tensor become the leading axes. Each other axis has the maximum
    size over all rows.
    """
    if ctx.attr("Tserialized") is not Opaque.VARIANT:
        raise UnsupportedOpError("Tserialized must be variant, got string")
    serialized = Variants.from_value(ctx.input("serialized_sparse"))
    is_boxed = all(isinstance(item, BoxedTensor) for item in serialized.items)
    if serialized.shape[-1:] != (_COMPONENT_COUNT,) or not serialized.items or not is_boxed:
        raise InvalidArgumentError(
            "serialized_sparse must be a non-empty tensor of SerializeSparse outputs with shape "
            f"[..., {_COMPONENT_COUNT}], got shape {list(serialized.shape)}"
        )
    indices, values, shapes = (
        [item.tensor for item in serialized.items[component::_COMPONENT_COUNT]]
        for component in range(_COMPONENT_COUNT)
    )
    batch_shape = serialized.shape[:-1]
    outer_indices = lax.concatenate(
        [
            lax.broadcast(np.array(batch_index, np.int64), row.shape[:1])
            for batch_index, row in zip(np.ndindex(batch_shape), values, strict=True)
        ],
        0,
    )
    return [
        jnp.concatenate([outer_indices, lax.concatenate(indices, 0)], 1),
        lax.concatenate(values, 0),
        jnp.append(np.array(batch_shape, np.int64), jnp.stack(shapes).max(0)),
    ]
