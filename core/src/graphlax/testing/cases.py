"""A TensorFlow function with arguments, and its comparison with graphlax."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import jax
import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.comparison import format_type
from graphlax.control_flow import LOOP_ATTRS
from graphlax.host_values import is_string_array
from graphlax.op_defs import OpDef, get_standard_op
from graphlax.testing.compare import assert_same
from graphlax.testing.custom_ops import raw_op
from graphlax.testing.dtypes import cast_sample
from graphlax.testing.modes import MODES, Subject, run_tensorflow
from graphlax.testing.padding import (
    force_poisoned_padding,
    require_stated_reason,
    trace_with_unknown_dimensions,
)

DEFAULT_MODES = ("direct", "vmap", "grad", "export")


class Case:
    """`function(*args)` must return the same result in graphlax as in TensorFlow.

    Args:
        function: A function of tensors. Define compile-time constants inside it.
        args: NumPy arrays. Variables that the function writes are compared too.
        dtypes: Also compare direct calls with each of these substituted for the first argument's
            dtype, in all arguments that have it. Dtypes with no TensorFlow CPU kernel are skipped.
        shapes: Likewise for the first argument's shape, in each dtype. Values repeat to fill it.
        modes: Any of "direct", "jit", "vmap" (which runs under `jit`), "grad" and "export" (which
            lowers for CUDA and TPU). A result with a data-dependent shape supports only "direct".
            The default is all but "jit", and skips "grad" if TensorFlow defines no gradient. An
            explicit "grad" fails in that case. With a string argument, the default is "direct".
        raises: Whether both must raise. A string is a regex that graphlax's message must match.
        tolerance: For ill-conditioned results. It applies if it exceeds the dtype's tolerance.
        compare: Replaces `assert_same(actual, expected)`, for results that are not unique.
        reference: The function that TensorFlow runs if it has no kernel for an op in `function`.
        families: Op families to use in addition to the installed ones.
    """

    op: str | None = None
    # Whether `check` also runs with padded dimensions. `table` sets it.
    is_padded = False

    def __init__(
        self,
        function: Callable[..., Any],
        *args: Any,
        dtypes: Iterable[Any] = (),
        shapes: Iterable[Sequence[int]] = (),
        modes: Sequence[str] | None = None,
        raises: bool | str = False,
        tolerance: float = 0.0,
        compare: Callable[[Any, Any], None] | None = None,
        reference: Callable[..., Any] | None = None,
        families: Sequence[graphlax.OpFamily] = (),
    ) -> None:
        self.is_gradient_required = modes is not None and "grad" in modes
        if modes is None:
            modes = ("direct",) if any(map(is_string_array, args)) else DEFAULT_MODES
        if unknown_modes := set(modes) - MODES.keys():
            raise ValueError(
                f"modes must be a subset of {list(MODES)}, got unknown mode {min(unknown_modes)!r}"
            )
        self.function, self.args = function, tuple(map(np.asarray, args))
        self.dtypes, self.shapes = tuple(map(np.dtype, dtypes)), tuple(map(tuple, shapes))
        self.modes, self.raises, self.tolerance, self.compare = modes, raises, tolerance, compare
        self.reference, self.families = reference or function, families

    def __repr__(self) -> str:
        name = self.op or getattr(self.function, "__name__", "function")
        return f"<Case {name}({', '.join(map(format_type, self.args))})>"

    def check(self) -> None:
        __tracebackhide__ = True
        if self.is_padded and (self.raises or "direct" in self.modes):
            self.check_with_padding()
        if self.raises:
            return self._check_expected_error()
        subject = self._make_subject(self.function, self.reference, self.args)
        for mode in self.modes:
            try:
                MODES[mode](subject)
            except Exception as error:
                error.add_note(f"in mode {mode!r} of {self}")
                raise
        if self.dtypes or self.shapes:
            self._check_variants()

    def check_with_padding(self) -> None:
        """Compare a direct call whose dimensions are padded with NaN or out-of-range integers."""
        __tracebackhide__ = True
        with force_poisoned_padding() as failures:
            try:
                self._check_padded_call()
            except Exception as error:
                error.add_note(f"with padded dimensions, in {self}")
                raise
        if failures:
            require_stated_reason(failures, self.collect_ops(), self.families)

    def _check_padded_call(self) -> None:
        if self.raises:
            return self._check_expected_error()
        traced = trace_with_unknown_dimensions(self.function, self.args, self.op is None)
        subject = self._make_subject(self.function, self.reference, self.args, traced)
        MODES["direct"](subject)

    def collect_ops(self) -> set[str]:
        """Return the op types in the function's graph and in the functions that it calls."""
        return {node.op for node in _list_node_defs(tf.function(self.function), self.args)}

    def _make_subject(
        self,
        function: Callable[..., Any],
        reference: Callable[..., Any],
        args: Sequence[Any],
        traced: Any = None,
    ) -> Subject:
        def compare_outputs(actual: Any, expected: Any, label: str) -> None:
            __tracebackhide__ = True
            if self.compare:
                return self.compare(jax.tree.map(np.asarray, actual), expected)
            assert_same(actual, expected, tolerance=self.tolerance, label=label)

        traced = traced or tf.function(function, autograph=self.op is None)
        converted = graphlax.convert(traced, families=self.families)
        # A single op runs eagerly, which avoids the overhead of the graph runtime.
        if self.op is None:
            reference = traced if reference is function else tf.function(reference)
        has_loops = functools.partial(self._has_loops, traced)
        return Subject(
            reference, converted, args, compare_outputs, has_loops, self.is_gradient_required
        )

    def _has_loops(self, traced: Any) -> bool:
        nodes = _list_node_defs(traced, self.args)
        return any(LOOP_ATTRS.issubset(node.attr) or node.op == "LoopCond" for node in nodes)

    def _check_expected_error(self) -> None:
        with pytest.raises((tf.errors.OpError, ValueError)):
            run_tensorflow(self.reference if self.op else tf.function(self.reference), self.args)
        # With static shapes, TensorFlow's shape inference would raise before graphlax does.
        specs = [tf.TensorSpec(None, arg.dtype) for arg in self.args]
        with_unknown_shapes = tf.function(
            self.function, input_signature=specs, autograph=self.op is None
        )
        pattern = self.raises if isinstance(self.raises, str) else None
        with pytest.raises(graphlax.InvalidArgumentError, match=pattern):
            graphlax.convert(with_unknown_shapes, families=self.families)(*self.args)

    def _check_variants(self) -> None:
        """Compare all `dtypes` and `shapes` in one program, since compilation is the main cost."""
        __tracebackhide__ = True
        first_arg = self.args[0]
        dtypes = dict.fromkeys([first_arg.dtype, *self.dtypes])
        _, *types = itertools.product(dtypes, dict.fromkeys([first_arg.shape, *self.shapes]))
        variants = [self._make_variant_arguments(dtype, shape) for dtype, shape in types]
        variants = [args for args in variants if self._has_tensorflow_kernel(args)]
        assert variants, f"TensorFlow supports no variant of {self} with dtypes={self.dtypes}"

        function = self._make_multi_call_function(self.function)
        reference = (
            function
            if self.reference is self.function
            else self._make_multi_call_function(self.reference)
        )
        subject = self._make_subject(
            function, reference, [arg for args in variants for arg in args]
        )
        actual, expected = (
            subject.converted(*subject.args),
            run_tensorflow(subject.reference, subject.args),
        )
        for args, actual_output, expected_output in zip(variants, actual, expected, strict=True):
            subject.compare(actual_output, expected_output, f"with {format_type(args[0])},")

    def _make_variant_arguments(
        self, dtype: np.dtype[Any], shape: tuple[int, ...]
    ) -> list[np.ndarray]:
        first_arg = self.args[0]
        args = [np.resize(arg, shape) if arg.shape == first_arg.shape else arg for arg in self.args]
        return [
            cast_sample(arg, dtype) if first_arg.dtype == arg.dtype != dtype else arg
            for arg in args
        ]

    def _make_multi_call_function(self, function: Callable[..., Any]) -> Callable[..., list[Any]]:
        """Return a function that takes the concatenated arguments of many calls of `function`."""
        argument_count = len(self.args)
        if self.op is None:
            function = tf.autograph.experimental.do_not_convert(tf.function(function))

        def run_variants(*args: Any) -> list[Any]:
            return [
                function(*args[i : i + argument_count]) for i in range(0, len(args), argument_count)
            ]

        return run_variants

    def _has_tensorflow_kernel(self, args: Sequence[np.ndarray]) -> bool:
        try:
            run_tensorflow(self.reference, args)
        except (tf.errors.NotFoundError, tf.errors.UnimplementedError, TypeError):
            return False
        except tf.errors.InvalidArgumentError as error:
            if "not in the list of allowed values" not in error.message:
                raise
            return False
        return True


def _list_node_defs(traced: Any, args: Sequence[np.ndarray]) -> list[Any]:
    graph = traced.get_concrete_function(*args).graph.as_graph_def()
    library_nodes = (node for function in graph.library.function for node in function.node_def)
    return [*graph.node, *library_nodes]


@attrs.frozen
class const:
    """Marks an input of `op` as a constant of the graph, not an argument."""

    value: Any


CASE_OPTIONS = frozenset(
    {"dtypes", "shapes", "modes", "raises", "tolerance", "compare", "families"}
)


def op(name: str, /, *, reference: Callable[..., Any] | None = None, **arguments: Any) -> Case:
    """Return a case for `raw_op(name)`.

    Inputs given as NumPy arrays or scalars, or as lists of them, become arguments. Plain Python
    values and `const(...)` stay constants. The options of `Case` may be among the keywords; a
    `reference` receives the op's keyword arguments.
    """
    inputs = {argument.name for argument in (get_standard_op(name) or OpDef(name)).inputs}
    options = {key: arguments.pop(key) for key in (CASE_OPTIONS - inputs) & arguments.keys()}
    leaves, treedef = jax.tree.flatten(list(arguments.values()))
    array_indices = [
        i for i, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray | np.generic)
    ]

    def bind_keywords(args: Sequence[Any]) -> dict[str, Any]:
        bound_leaves = [leaf.value if isinstance(leaf, const) else leaf for leaf in leaves]
        for index, arg in zip(array_indices, args, strict=True):
            bound_leaves[index] = arg
        return dict(zip(arguments, jax.tree.unflatten(treedef, bound_leaves), strict=True))

    def run_op(*args: Any) -> Any:
        outputs = raw_op(name, options.get("families", ()))(**bind_keywords(args))
        return None if isinstance(outputs, tf.Operation) else outputs

    if reference:
        options["reference"] = lambda *args: reference(**bind_keywords(args))
    case = Case(run_op, *(leaves[index] for index in array_indices), **options)
    case.op = name
    return case


def assert_matches_tensorflow(function: Callable[..., Any], *args: Any, **options: Any) -> None:
    """Run `Case(function, *args, **options).check()`."""
    __tracebackhide__ = True
    Case(function, *args, **options).check()
