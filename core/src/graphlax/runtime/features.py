"""The result of a model's preprocessing, in a form that passes through `jax.jit` unchanged."""

from collections.abc import Collection, Sequence
from typing import Any

import attrs
import jax
import numpy as np

from graphlax.graph import Graph, Node, Tensor
from graphlax.ir.values import Var
from graphlax.lowering.preprocessing_split import GraphSplit
from graphlax.runtime.bucketed_executable import pad_argument
from graphlax.values import pytree, static

MIN_CAPACITY = 16
MAX_STATIC_ELEMENTS = 8

# The index of a feature, with one of its axes, or with None for the value of a static feature.
SizeKey = tuple[int, int | None]


@attrs.frozen
class StaticFeature:
    """A feature that consists of sizes, and is a constant of the compiled program."""

    shape: tuple[int, ...]
    data: bytes


@attrs.frozen
class FeatureLayout:
    split: GraphSplit
    # For each feature that is an array, its padded axes.
    entries: tuple[StaticFeature | tuple[int, ...], ...]
    # The capacity of an axis that has no proved bound.
    max_axis_size: int


@pytree
@attrs.frozen(eq=False)
class Features:
    """A pytree of the numeric tensors that preprocessing has computed for one batch.

    A padded tensor is followed by its shape. A 64-bit element is stored as 32-bit words.
    """

    arrays: tuple[Any, ...]
    layout: FeatureLayout = static()


def _is_static_feature(value: Any) -> bool:
    return isinstance(value, Var) and value.is_index and value.size <= MAX_STATIC_ELEMENTS


def list_feature_sizes(values: Sequence[Any]) -> dict[SizeKey, Any]:
    """Return everything about `values` for which `jax.jit` would trace again."""
    sizes: dict[SizeKey, Any] = {}
    for index, value in enumerate(values):
        sizes |= {(index, axis): size for axis, size in enumerate(value.shape)}
        if _is_static_feature(value):
            sizes[index, None] = value.value.tobytes()
    return sizes


def make_features(
    split: GraphSplit, values: Sequence[Any], varying: Collection[SizeKey]
) -> Features:
    """Pad the `varying` axes of `values`. A static feature in `varying` becomes an array."""
    entries: list[StaticFeature | tuple[int, ...]] = []
    arrays, sizes = [], [0]
    for index, value in enumerate(values):
        array = np.array(value.value if isinstance(value, Var) else value, order="C")
        if _is_static_feature(value) and (index, None) not in varying:
            entries.append(StaticFeature(array.shape, array.tobytes()))
            continue
        axes = tuple(axis for axis in range(array.ndim) if (index, axis) in varying)
        shape = [_round_up_size(n) if axis in axes else n for axis, n in enumerate(array.shape)]
        entries.append(axes)
        arrays.append(_split_into_words(pad_argument(array, tuple(shape))))
        arrays += [np.array(array.shape, np.int32)] if axes else []
        sizes += [*shape, *(array.ravel().tolist() if _is_static_feature(value) else ())]
    return Features(tuple(arrays), FeatureLayout(split, tuple(entries), _round_up_size(max(sizes))))


def _round_up_size(size: int) -> int:
    return max(MIN_CAPACITY, 1 << (size - 1).bit_length())


def _is_narrowed_by_jax(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "iuf" and dtype.itemsize == 8


def _split_into_words(array: np.ndarray) -> np.ndarray:
    return array[..., None].view(np.uint32) if _is_narrowed_by_jax(array.dtype) else array


def restore_feature_arrays(features: Features) -> list[Any]:
    """Return the inputs of the graph that `build_feature_graph` returns."""
    arrays, inputs, layout = iter(features.arrays), [], features.layout
    for entry, dtype in zip(layout.entries, layout.split.feature_dtypes, strict=True):
        if isinstance(entry, StaticFeature):
            continue
        array = next(arrays)
        if _is_narrowed_by_jax(dtype) and isinstance(array, jax.core.Tracer):
            with jax.enable_x64(True):
                array = jax.lax.bitcast_convert_type(array, dtype)
        elif _is_narrowed_by_jax(dtype):
            array = np.ascontiguousarray(array).view(dtype)[..., 0]
        inputs += [array, next(arrays)] if entry else [array]
    return inputs


def build_feature_graph(layout: FeatureLayout, ranks: Sequence[int]) -> Graph:
    """Return the remainder of the model, with arguments for the arrays of its features."""
    split, nodes, sources = layout.split, list[Node](), dict[Tensor, Tensor]()

    def append_node(op: str, *inputs: Tensor, **attributes: Any) -> Tensor:
        nodes.append(Node(f"_feature_{len(nodes)}", op, inputs, attributes))
        return Tensor(nodes[-1].name)

    def append_constant(value: np.ndarray) -> Tensor:
        return append_node("Const", value=value, dtype=value.dtype)

    features = zip(split.preprocessing.results, layout.entries, split.feature_dtypes, strict=True)
    for tensor, entry, dtype in features:
        if isinstance(entry, StaticFeature):
            sources[tensor] = append_constant(np.frombuffer(entry.data, dtype).reshape(entry.shape))
            continue
        rank = ranks[sum(node.op == "_Arg" for node in nodes)]
        sources[tensor] = append_node("_Arg", T=dtype)
        if entry:
            sources[tensor] = append_node(
                "StridedSlice",
                sources[tensor],
                append_constant(np.zeros(rank, np.int32)),
                append_node("_Arg", T=np.dtype(np.int32)),
                append_constant(np.ones(rank, np.int32)),
                T=dtype,
                Index=np.dtype(np.int32),
                end_mask=sum(1 << axis for axis in range(rank) if axis not in entry),
                **dict.fromkeys(
                    ["begin_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"], 0
                ),
            )
    remainder = split.remainder
    arguments = (*(node.name for node in nodes if node.op == "_Arg"), *remainder.arguments)
    nodes += (
        attrs.evolve(node, inputs=tuple(sources.get(x, x) for x in node.inputs))
        for node in remainder.nodes
    )
    results = tuple(sources.get(x, x) for x in remainder.results)
    return Graph(remainder.name, arguments, tuple(nodes), results, remainder.targets)
