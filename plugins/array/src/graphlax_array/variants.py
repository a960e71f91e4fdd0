"""Data-movement ops on variant tensors, such as the lists that `tf.vectorized_map` tiles.

Each item gets an index, the op's ordinary kernel rearranges the indices, and the result selects the
items.
"""

import itertools
import math
from typing import Any

import attrs
import numpy as np

from graphlax import (
    Graph,
    HostKernelContext,
    Node,
    Opaque,
    Tensor,
    Variants,
    XlaOpKernelContext,
    unpack_variants,
)
from graphlax_array.registry import family

# For each data-movement op, the attribute that contains the dtype of its data operands.
DTYPE_ATTRS = {
    **dict.fromkeys(["Pack", "Unpack", "Tile", "Fill"], "T"),
    **dict.fromkeys(["Reshape", "ExpandDims", "Squeeze", "Slice", "StridedSlice"], "T"),
    **dict.fromkeys(["Gather", "GatherV2"], "Tparams"),
}

_STATIC_SHAPE_REASON = "each item of a rearranged variant tensor is a separate value in the program"

family.define_op("_NumberVariants", inputs=["sources: N * variant"], outputs=["numbers: N * int32"])
family.define_op(
    "_PickVariants",
    inputs=["numbers: M * int32", "sources: N * variant"],
    outputs=["picked: M * variant"],
)


@family.graph_pass()
def rewrite_variant_ops(graph: Graph) -> Graph:
    if not any(map(_is_variant_movement_op, graph.nodes)):
        return graph
    replacements = (
        _rewrite_node(node) if _is_variant_movement_op(node) else [node] for node in graph.nodes
    )
    return attrs.evolve(graph, nodes=tuple(itertools.chain(*replacements)))


def _is_variant_movement_op(node: Node) -> bool:
    return node.op in DTYPE_ATTRS and node.attrs.get(DTYPE_ATTRS[node.op]) is Opaque.VARIANT


def _rewrite_node(node: Node) -> list[Node]:
    assert node.definition is not None
    dtypes = [
        dtype for argument in node.definition.inputs for dtype in argument.get_dtypes(node.attrs)
    ]
    is_source = [dtype is Opaque.VARIANT for dtype in dtypes]
    sources = tuple(itertools.compress(node.inputs, is_source))
    enumerate_node = Node(f"{node.name}/_number", "_NumberVariants", sources, {"N": len(sources)})
    index_tensors = (Tensor(enumerate_node.name, i) for i in itertools.count())
    movement_node = attrs.evolve(
        node,
        name=f"{node.name}/_move",
        inputs=tuple(
            next(index_tensors) if is_variant else tensor
            for is_variant, tensor in zip(is_source, node.inputs, strict=True)
        ),
        attrs={**node.attrs, DTYPE_ATTRS[node.op]: np.dtype(np.int32)},
    )
    moved_indices = tuple(Tensor(movement_node.name, i) for i in range(len(node.output_dtypes)))
    select_node = Node(
        node.name,
        "_PickVariants",
        moved_indices + sources,
        {"M": len(moved_indices), "N": len(sources)},
    )
    return [enumerate_node, movement_node, select_node]


def _unpack_sources(ctx: XlaOpKernelContext) -> list[Variants]:
    return [Variants.from_value(unpack_variants(ctx, source)) for source in ctx.inputs("sources")]


@family.kernel("_NumberVariants", static_shape_reason=_STATIC_SHAPE_REASON)
def lower_number_variants(ctx: XlaOpKernelContext) -> list[np.ndarray]:
    return _enumerate_items([source.shape for source in _unpack_sources(ctx)])


def _enumerate_items(shapes: list[tuple[int, ...]]) -> list[np.ndarray]:
    index_ranges = itertools.pairwise([0, *itertools.accumulate(map(math.prod, shapes))])
    return [
        np.arange(*index_range, dtype=np.int32).reshape(shape)
        for index_range, shape in zip(index_ranges, shapes, strict=True)
    ]


@family.kernel("_PickVariants", static_shape_reason=_STATIC_SHAPE_REASON)
def lower_pick_variants(ctx: XlaOpKernelContext) -> list[Any]:
    items = [item for source in _unpack_sources(ctx) for item in source.items]
    return [
        Variants((items[i] for i in indices.flat), indices.shape).unwrap_scalar()
        for indices in map(ctx.constant, ctx.inputs("numbers"))
    ]


@family.host_kernel("_NumberVariants")
def enumerate_host_variants(ctx: HostKernelContext) -> list[np.ndarray]:
    return _enumerate_items([np.shape(source) for source in ctx.inputs("sources")])


@family.host_kernel("_PickVariants")
def select_host_variants(ctx: HostKernelContext) -> list[Any]:
    """On the host a variant tensor is an object array, and a scalar is not wrapped."""
    items = np.concatenate([np.ravel(source) for source in ctx.inputs("sources")])
    return [items[indices] for indices in ctx.inputs("numbers")]
