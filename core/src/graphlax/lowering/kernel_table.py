"""Looks up the kernels of one function, and caches their traces."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from graphlax.caching import Cache
from graphlax.codegen.emitter import Emitter
from graphlax.codegen.error_reporting import emit_failure_callback
from graphlax.codegen.error_state import ErrorStateLayout
from graphlax.dimensions.dimension import Dimension
from graphlax.errors import UnsupportedOpError
from graphlax.family import Kernel
from graphlax.graph import Graph, Node
from graphlax.ir import dead_code
from graphlax.ir.builder import Builder
from graphlax.ir.ops import Program
from graphlax.ir.values import Var, make_constant
from graphlax.lowering import custom_gradient, graph_passes
from graphlax.lowering.kernel_tracing import KernelTrace, make_trace_key, trace_kernel
from graphlax.lowering.shape_environment import ShapeEnvironment
from graphlax.lowering.state_threading import PackedState, pack_state, unpack_state
from graphlax.lowering.symbolic_tracing import trace_symbolic_kernel
from graphlax.options import Options
from graphlax.passes.config import CallMode, CompileConfig
from graphlax.passes.pipeline import check_pass_options, create_config
from graphlax.registry import get_registry
from graphlax.values import UNDEFINED, Resource


class KernelTable:
    def __init__(self, options: Options, mode: CallMode = CallMode.DIRECT) -> None:
        """`mode` is EXPORTED if kernels must not use the host. Other modes share their traces."""
        check_pass_options(options)
        self.options, self._mode = options, mode
        self.registry = get_registry(options.families)
        self._traces: Cache[KernelTrace] = Cache(8192)
        # The reason why padding failed, for each node that has a graph break instead.
        self.padding_failures: dict[Node, str] = {}
        # How often each location has required static input dimensions.
        self.generalization_failure_counts: Counter[str | None] = Counter()

    @functools.cached_property
    def config(self) -> CompileConfig:
        """The compile configuration. It is created lazily, since that initializes JAX's backend."""
        return create_config(self.options, self._mode)

    def prepare_graph(self, graph: Graph) -> Graph:
        return graph_passes.rewrite_and_validate_graph(graph, self.registry, self.config.backend)

    def get_trace(
        self,
        node: Node,
        arguments: tuple[PackedState, Sequence[Any]],
        dimensions: Sequence[Dimension],
    ) -> KernelTrace:
        """Trace the kernel of `node`. `arguments` are its operands and its query results."""
        leaves, structure = jax.tree.flatten(arguments)

        def create_trace() -> KernelTrace:
            kernel = self._get_kernel(node.op)
            trace = functools.partial(
                trace_kernel, kernel, node, structure, leaves, self.config, self._emit_pure_call
            )
            return trace_symbolic_kernel(kernel, trace, dimensions) if dimensions else trace(None)

        # A new guard can change the outcome of the kernel's comparisons.
        guard_count = len(dimensions[0].scope.guards) if dimensions else 0
        key = make_trace_key(node, structure, leaves), guard_count
        return self._traces.get_or_create_value(key, create_trace)

    def _get_kernel(self, op: str) -> Kernel:
        if op == custom_gradient.KERNEL.op:
            return custom_gradient.KERNEL
        if kernel := self.registry.find_kernel(op, self.config.backend):
            return kernel
        raise UnsupportedOpError(
            f"no installed family has a kernel for op={op!r} and backend={self.config.backend!r}"
        )

    def _emit_pure_call(self, graph: Graph, operands: Sequence[Any], check_if: Any) -> list[Any]:
        """Emit `graph` in the current JAX trace. NumPy `operands` become constants."""
        from graphlax.lowering.lower_graph import (
            Lowering,  # Avoids a circular import.
        )

        arrays: dict[Var, Any] = {}

        def convert_leaf_to_var(leaf: Any) -> Var:
            if not isinstance(leaf, jax.core.Tracer):
                return make_constant(np.asarray(leaf))
            arrays[var := Var(leaf.shape, leaf.dtype)] = leaf
            return var

        operand_vars = unpack_state(
            jax.tree.map(convert_leaf_to_var, pack_state(list(operands))[0])
        )[0]
        builder = Builder(is_differentiable=True)
        shape_env = ShapeEnvironment(
            list(arrays), can_rerun=False, max_list_size=self.options.max_list_size
        )
        lowering = Lowering(self, shape_env, builder, Resource(UNDEFINED))
        outputs = lowering.lower_call(self.prepare_graph(graph), operand_vars)
        results, structure = jax.tree.flatten(pack_state(outputs)[0])
        program = dead_code.eliminate_dead_code(Program(list(arrays), builder.ops, results))
        layout = ErrorStateLayout(program.ops)
        is_checked = check_if is not None and layout.can_fail
        emitter = Emitter(arrays, True, layout, layout.make_initial_state() if is_checked else None)
        # XLA aborts on barriers in a reducer. The kernel's results get barriers when emitted.
        emitter.is_plain = check_if is None
        with jax.enable_x64(True):
            emitted = emitter.emit_ops(program.ops, program.results)
            if is_checked:
                emit_failure_callback(
                    layout,
                    jax.numpy.where(check_if, emitter.error_state, layout.make_initial_state()),
                )
            return unpack_state(jax.tree.unflatten(structure, map(jax.numpy.asarray, emitted)))[0]
