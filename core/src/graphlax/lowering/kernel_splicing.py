"""Appends the kernel of one node: resolves its queries, and splices its trace with its checks."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import errors
from graphlax.dimensions.dimension import (
    Dimension,
    find_data_dependent_symbols,
    get_static_data,
    iterate_dimensions,
    substitute_symbol,
)
from graphlax.dimensions.polynomial import Symbol
from graphlax.dimensions.scope import Guard, is_known_equal
from graphlax.graph import Node
from graphlax.ir.ops import Effect, Failure, PaddingGuardFailure
from graphlax.ir.sizes import emit_resize
from graphlax.ir.values import Var, check_tensor_sizes, make_constant
from graphlax.lowering.kernel_queries import (
    CallQuery,
    InspectionQuery,
    RandomKeyQuery,
    StaticResult,
)
from graphlax.lowering.kernel_tracing import KernelResult, KernelTrace
from graphlax.lowering.query_resolution import resolve_query
from graphlax.lowering.runtime_sizes import bind_runtime_sizes
from graphlax.lowering.size_evaluation import SymbolicShapeValue
from graphlax.lowering.state_threading import PackedState
from graphlax.padding.pad_program import emit_guard

if TYPE_CHECKING:
    from graphlax.lowering.lower_graph import Lowering

# The data-dependent sizes that get a branch of their own, if a kernel treats them specially.
SPECIAL_SIZES = 0, 1

_Case = tuple[Symbol, int]


@attrs.define
class KernelSplicer:
    lowering: "Lowering"
    node: Node
    operands: PackedState
    # For a special size: the results that the general trace got, except from `try_constant`.
    replayed_results: Iterator[tuple[type, Any]] | None = None
    _query_types: list[type] = attrs.Factory(list)
    _query_results: list[Any] = attrs.Factory(list)
    # The results of queries with side effects, which a restart must not resolve again.
    _reusable_results: list[Any] = attrs.Factory(list)

    def splice_kernel(self) -> PackedState:
        guards = self.lowering.shape_env.scope.guards
        guard_count = len(guards)
        while True:
            trace = self._get_trace()
            new_guards = itertools.islice(reversed(guards), len(guards) - guard_count)
            is_stale = self._query_results and not all(map(self._is_about_own_size, new_guards))
            if is_stale and not self.replayed_results:
                self._restart_queries()
            elif trace.structure.node_data()[0] is KernelResult:
                return self._splice_cases(trace, self._list_special_cases(trace))
            else:
                self._answer_query(self._splice_trace(trace))
                continue
            guard_count = len(guards)

    def _is_about_own_size(self, guard: Guard) -> bool:
        """A restart would define such a size again, and add the same guard for the new symbol."""
        symbols = find_data_dependent_symbols(guard.size)
        return any(symbol.origin.node is self.node for symbol in symbols)

    def _restart_queries(self) -> None:
        """Forget the query results. They are matched by index, and a new guard can skip a query."""
        pairs = zip(self._query_types, self._query_results, strict=True)
        reusable = [x for query_type, x in pairs if query_type in (RandomKeyQuery, CallQuery)]
        self._reusable_results[:0] = reusable
        self._query_types, self._query_results = [], []

    def _answer_query(self, query: Any) -> None:
        # Lowerings for other shapes may ask fewer queries, and must find the same node paths.
        label = (
            type(query),
            getattr(query, "input_name", None),
            self._query_types.count(type(query)),
        )
        with self.lowering.enter_scope(label):
            self._query_results.append(self._resolve_query(query))
        self._query_types.append(type(query))

    def _get_trace(self) -> KernelTrace:
        arguments = self.operands, self._query_results
        return self.lowering.kernels.get_trace(self.node, arguments, self._find_dimensions())

    def _find_dimensions(self) -> list[Dimension]:
        if not self.lowering.shape_env.scope.has_symbols:
            return []
        leaves, structure = jax.tree.flatten((self.operands, self._query_results))
        return list(iterate_dimensions([[x.shape for x in leaves], get_static_data(structure)]))

    def _splice_trace(self, trace: KernelTrace) -> Any:
        leaves = jax.tree.leaves((self.operands, self._query_results))
        results = self.lowering.builder.splice_trace(trace.function, leaves)
        check_tensor_sizes(*results)
        return trace.structure.unflatten(results)

    def _resolve_query(self, query: Any) -> Any:
        if isinstance(query, RandomKeyQuery | CallQuery) and self._reusable_results:
            return self._reusable_results.pop(0)
        if self.replayed_results is None or isinstance(query, InspectionQuery):
            return resolve_query(self.lowering, self.node, query)
        query_type, result = next(self.replayed_results, (None, None))
        if query_type is not type(query):
            raise errors.DynamicShapeError("the kernel reads other values for this size")
        return result

    def _splice_result(self, trace: KernelTrace) -> PackedState:
        builder, location = self.lowering.builder, self.lowering.location
        for guard in trace.guards:
            emit_guard(builder, guard, location)
        result = self._splice_trace(trace)
        for effect in result.side_effects:
            if effect.ok is not None and self._is_always_true(effect.ok):
                continue
            function, values = bind_runtime_sizes(
                builder, effect.function, effect.values, self._find_dimensions()
            )
            if effect.ok is None:
                builder.ops.append(Effect(function, values, source=self.node.name))
            else:
                builder.add_check(effect.ok, Failure(function, location), values)
        return result.outputs

    def _is_always_true(self, predicate: Var) -> bool:
        constant = self.lowering.shape_env.try_evaluate_constant(self.lowering.builder, predicate)
        return constant is not None and constant.is_constant_fill(1)

    def _list_special_cases(self, trace: KernelTrace) -> list[_Case]:
        cases = (
            (symbol, size)
            for guard in trace.guards
            for symbol in (guard.size.symbols if len(guard.size.symbols) == 1 else ())
            for size in SPECIAL_SIZES
            if symbol.bounds[0] <= size <= symbol.bounds[1]
            and not guard.is_satisfied({symbol: size})
        )
        return list(dict.fromkeys(cases))

    def _splice_cases(self, trace: KernelTrace, cases: Sequence[_Case]) -> PackedState:
        """Branch to a trace for static sizes in each of `cases`, which violate a guard."""
        builder = self.lowering.builder
        if not cases or not (size := builder.get_symbol_value(cases[0][0])):
            return self._splice_result(trace)
        branches = builder.create_nested_builder(), builder.create_nested_builder()
        with self.lowering.enter_scope("general", branches[0]):
            general_leaves, structure = jax.tree.flatten(self._splice_cases(trace, cases[1:]))
        with self.lowering.enter_scope(cases[0][1], branches[1]):
            special_leaves = self._splice_special_case(cases[0], general_leaves, structure)
        is_special = builder.emit_call(lax.eq, size, make_constant(cases[0][1], size.dtype))
        blocks = list(zip(branches, [general_leaves, special_leaves], strict=True))
        return jax.tree.unflatten(
            structure, builder.build_cond(builder.emit_convert(is_special, np.int32), blocks)
        )

    def _splice_special_case(self, case: _Case, general: list[Var], structure: Any) -> list[Var]:
        """Return the results for `case` with the types of `general`, or append a failing check."""
        lowering, builder = self.lowering, self.lowering.builder
        queries = zip(self._query_types, self._query_results, strict=True)
        replayed = [
            (kind, self._specialize_tree(x, case))
            for kind, x in queries
            if not issubclass(kind, InspectionQuery)
        ]
        splicer = KernelSplicer(
            lowering, self.node, self._specialize_tree(self.operands, case), iter(replayed)
        )
        try:
            if case[0] in find_data_dependent_symbols(splicer._find_dimensions()):
                raise errors.DynamicShapeError("it is part of the type of a list")
            leaves, special_structure = jax.tree.flatten(splicer.splice_kernel())
            expected_shapes = [substitute_symbol(x.shape, *case) for x in general]
            if special_structure != structure or not is_known_equal(
                [x.shape for x in leaves], expected_shapes
            ):
                raise errors.DynamicShapeError("the kernel returns another type for this size")
            return [emit_resize(builder, x, y.shape) for x, y in zip(leaves, general, strict=True)]
        except errors.Error as error:
            message = error.message
            is_confirmed = (
                isinstance(error, errors.InvalidArgumentError) and not splicer._find_dimensions()
            )
            failure = (
                Failure(lambda: message, lowering.location)
                if is_confirmed
                else PaddingGuardFailure(
                    lambda: f"a size is {case[1]}, and {message}", lowering.location, set()
                )
            )
            builder.add_check(make_constant(False), failure)
            return [builder.emit_call(jnp.zeros, x.shape, x.dtype) for x in general]

    def _specialize_tree(self, tree: Any, case: _Case) -> Any:
        def specialize_leaf(leaf: Any) -> Any:
            if isinstance(leaf, Var):
                shape = substitute_symbol(leaf.shape, *case)
                return emit_resize(self.lowering.builder, leaf, shape, is_truncation=True)
            if not isinstance(content := leaf.content, SymbolicShapeValue):
                return StaticResult(substitute_symbol(content, *case))
            return StaticResult(
                content._replace(elements=substitute_symbol(content.elements, *case))
            )

        return jax.tree.map(specialize_leaf, tree, is_leaf=lambda x: isinstance(x, StaticResult))
