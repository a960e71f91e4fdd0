"""Replaces the exact traces of a function with a relaxed trace, whose varying dimensions are None.

A relaxed trace is accepted only if it computes what an exact trace would for each shape.
"""

import itertools
from collections.abc import Container, Sequence
from typing import Any

import attrs
import tensorflow as tf

from graphlax.control_flow import LOOP_ATTRS
from graphlax.importers.tf_function.calls import Shapes
from graphlax.importers.tf_function.shape_reads import (
    UnknownDimensionRead,
    forbid_unknown_dimension_reads,
)
from graphlax.importers.tf_function.trace_isolation import isolate_traces
from graphlax.importers.tf_function.traces import CallTracer, Trace

# Sizes 0 and 1 stay static, because TensorFlow and Keras test for them, as in `x.shape[-1] == 1`.
MIN_RELAXED_SIZE = 2


class RelaxationError(Exception):
    """A relaxed trace may differ from the exact traces."""


@attrs.frozen
class ShapeHistory:
    """The input shapes of the direct calls that have one `CallArguments.structure_key`."""

    # None for each dimension that has varied.
    common_shapes: Shapes
    # Whether a relaxed trace was rejected. No other is attempted then.
    is_rejected: bool = False

    def relax_shapes(self, shapes: Shapes, min_size: int = MIN_RELAXED_SIZE) -> Shapes:
        """Return `shapes`, with None for each size that varies and is at least `min_size`."""

        def relax_size(size: Any, common_size: int | None) -> int | None:
            return size if size == common_size or size < min_size else None

        pairs = zip(shapes, self.common_shapes, strict=True)
        return tuple(tuple(map(relax_size, shape, common)) for shape, common in pairs)

    def add_shapes(self, shapes: Shapes) -> "ShapeHistory":
        if self.is_rejected:  # The relaxed traces that were accepted earlier must stay reachable.
            return self
        return attrs.evolve(self, common_shapes=self.relax_shapes(shapes, min_size=0))


def import_relaxed_trace(
    tracer: CallTracer, shapes: Shapes, exact_trace: Trace, supported_ops: Container[str]
) -> Trace:
    """Return the trace for `shapes`, or raise `RelaxationError` if it may change a result.

    `exact_trace` is the trace for the call's own shapes.
    """
    exact_nodes = list_nodes(exact_trace)
    _check_exact_nodes(exact_nodes)
    try:
        with isolate_traces() as shadowed_traces, forbid_unknown_dimension_reads():
            trace = tracer.import_trace(shapes)
    except UnknownDimensionRead as read:
        raise RelaxationError(f"{read} reads a static dimension that would be None") from None
    except Exception as error:  # The user's code may raise anything.
        raise RelaxationError(f"the relaxed trace raises {error!r}") from None
    if shadowed_traces:
        raise RelaxationError("a `tf.function` selects among its existing traces by shape")
    if not _are_outputs_compatible(trace, exact_trace):
        raise RelaxationError("the relaxed trace has other output structures or types")
    if len(trace.archive.rules) < len(exact_trace.archive.rules):
        raise RelaxationError("a custom gradient cannot be traced with unknown dimensions")
    if _count_loop_nodes(list_nodes(trace)) > _count_loop_nodes(exact_nodes):
        raise RelaxationError("a library replaces a Python loop if a dimension is unknown")
    added_ops = {x.op for x in list_nodes(trace)} - {x.op for x in exact_nodes}
    if missing_ops := sorted(op for op in added_ops if op not in supported_ops):
        raise RelaxationError(f"the relaxed trace has ops without a kernel: {missing_ops}")
    return trace


def list_nodes(trace: Trace) -> list[Any]:
    graph_def = tf.compat.v1.GraphDef.FromString(trace.archive.graph_def)
    return list(itertools.chain(graph_def.node, *(x.node_def for x in graph_def.library.function)))


def is_seeded(node: Any) -> bool:
    return any(name in node.attr and node.attr[name].i for name in ("seed", "seed2"))


def _count_loop_nodes(nodes: Sequence[Any]) -> int:
    """Count the loops, and 1 for any `tf.vectorized_map`, whose nodes are in the scope "pfor"."""
    has_vectorized_map = any("pfor" in node.name.split("/") for node in nodes)
    return has_vectorized_map + sum(LOOP_ATTRS.issubset(node.attr) for node in nodes)


def _check_exact_nodes(nodes: Sequence[Any]) -> None:
    for node in nodes:
        if is_seeded(node):
            raise RelaxationError(f"the seeded op {node.name!r} has one counter for each trace")
        if node.op == "Squeeze" and not node.attr["squeeze_dims"].list.i:
            raise RelaxationError(f"the rank of {node.name!r}, which has no axis, may vary")


def _are_outputs_compatible(relaxed_trace: Trace, exact_trace: Trace) -> bool:
    relaxed, exact = relaxed_trace.model, exact_trace.model
    return relaxed.structure == exact.structure and all(
        x.dtype == y.dtype and tf.TensorShape(x.shape).is_compatible_with(y.shape)
        for x, y in zip(relaxed.outputs, exact.outputs, strict=True)
    )
