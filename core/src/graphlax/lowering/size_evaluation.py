"""Evaluates integer arithmetic on shapes, whose elements may be symbolic dimensions."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from graphlax.dimensions.dimension import Dimension
from graphlax.dimensions.scope import KernelTraceLog, is_known_at_least, record_comparisons
from graphlax.ir import constant_folding
from graphlax.ir.builder import Builder
from graphlax.ir.ops import Apply
from graphlax.ir.values import Var, get_dtype_bounds, is_static

# A larger array, or a longer chain of ops, is not arithmetic on shapes.
MAX_EVALUATED_ELEMENTS = 64
MAX_EVALUATION_DEPTH = 100

# The number of leading operands that each primitive only rearranges. The others are indices.
_DATA_OPERAND_COUNTS = {
    **dict.fromkeys([*constant_folding.DATA_MOVEMENT, "pad"], None),
    **dict.fromkeys(["dynamic_slice", "gather"], 1),
    "dynamic_update_slice": 2,
}
_REDUCERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "and": "and", "or": "or"}


class SymbolicShapeValue(NamedTuple):
    """An integer array of which some elements are symbolic dimensions."""

    elements: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: Any

    @property
    def value(self) -> np.ndarray:
        return np.array(self.elements, object).reshape(self.shape)

    def convert_to_jax_array(self) -> jax.Array:
        return jnp.stack([jnp.asarray(x, self.dtype) for x in self.elements]).reshape(self.shape)


def is_shape_arithmetic(builder: Builder, var: Var) -> bool:
    """Return whether only sizes and constants determine `var`, which may have any dtype."""
    pending, visited = [var], {var}
    while pending:
        var = pending.pop()
        if var.value is not None or builder.get_known_size(var) is not None:
            continue
        if not var.producer or not is_static(var.shape) or var.size > MAX_EVALUATED_ELEMENTS:
            return False
        pending += set(var.producer.operands) - visited
        visited.update(var.producer.operands)
    return True


class SizeEvaluator:
    """Computes object arrays whose elements are integers, dimensions, or None where unknown.

    With `can_guard`, a comparison of input dimensions is decided under a guard. No comparison of
    data-dependent dimensions is, since it may have either outcome for the same input shapes.
    """

    def __init__(self, builder: Builder, known_values: Mapping[Var, Any], can_guard: bool) -> None:
        self._builder, self._known_values, self._can_guard = builder, known_values, can_guard
        self._cache: dict[Var, np.ndarray] = {}
        self._depth = 0
        self._functions: dict[str, Callable[..., Any]] = {
            "add": operator.add,
            "sub": operator.sub,
            "mul": operator.mul,
            "neg": operator.neg,
            "max": jax.core.max_dim,
            "min": jax.core.min_dim,
            "clamp": lambda low, x, high: jax.core.min_dim(jax.core.max_dim(low, x), high),
            "div": lambda a, b: self._divide_toward_zero(a, b)[0],
            "rem": lambda a, b: self._divide_toward_zero(a, b)[1],
            "abs": lambda x: {1: x, 0: -x, None: None}[self._is_at_least(x, 0)],
            "sign": self._compute_sign,
            "ge": self._is_at_least,
            "le": lambda a, b: self._is_at_least(b, a),
            "gt": lambda a, b: self._is_at_least(a, b + 1),
            "lt": lambda a, b: self._is_at_least(b, a + 1),
            "eq": self._is_equal,
            "ne": lambda a, b: _negate_flag(self._is_equal(a, b)),
        }

    def evaluate_var(self, var: Var) -> np.ndarray:
        """Return the elements of `var`, whose shape must be static."""
        if var not in self._cache:
            self._depth += 1
            elements = self._compute_elements(var)
            self._depth -= 1
            self._cache[var] = np.broadcast_to(np.asarray(elements, object), var.shape)
        return self._cache[var]

    def _compute_elements(self, var: Var) -> Any:
        if var.size > MAX_EVALUATED_ELEMENTS or not get_dtype_bounds(var.dtype):
            return None
        if (value := self._known_values.get(var, var).value) is not None:
            return value.astype(int) if value.dtype == bool else value
        if (size := self._builder.get_known_size(var)) is not None:
            return size
        op = var.producer
        if not op or len(op.outputs) > 1 or self._depth > MAX_EVALUATION_DEPTH:
            return None
        if not all(is_static(x.shape) and x.size <= MAX_EVALUATED_ELEMENTS for x in op.operands):
            return None
        elements = self._evaluate_op(op)
        return _map_elements(lambda x: self._convert_element(x, var.dtype), elements)

    def _evaluate_op(self, op: Apply) -> Any:
        if op.name == "dim_as_value":
            return op.params["dim"]
        if op.name == "select_n":
            return self._select_elements(op)
        if op.name in ("and", "or") and op.output.dtype == bool:
            return self._evaluate_connective(op)
        operands = list(map(self.evaluate_var, op.operands))
        if op.name == "convert_element_type" and op.output.dtype == bool:
            return _map_elements(self._functions["ne"], operands[0], 0)
        if op.name in ("convert_element_type", "stop_gradient", "copy"):
            return operands[0]
        if op.name == "not" and op.output.dtype == bool:
            return _map_elements(_negate_flag, *operands)
        if op.name in self._functions:
            return _map_elements(self._functions[op.name], *operands)
        if op.name in _DATA_OPERAND_COUNTS:
            return _rearrange_elements(op, operands)
        return self._reduce_elements(op, operands)

    def _select_elements(self, op: Apply) -> Any:
        """Evaluate only the selected cases, so that the others add no guards."""
        selectors = np.broadcast_to(self.evaluate_var(op.operands[0]), op.output.shape)
        result = np.full(op.output.shape, None)
        for index, selector in np.ndenumerate(selectors):
            if isinstance(selector, int):
                result[index] = self.evaluate_var(op.operands[1 + selector])[index]
        return result

    def _evaluate_connective(self, op: Apply) -> Any:
        """Evaluate the second operand only if the first does not determine the result."""
        dominant = int(op.name == "or")
        first = self.evaluate_var(op.operands[0])
        if (first == dominant).all():
            return dominant

        def combine_flags(a: int | None, b: int | None) -> int | None:
            return dominant if dominant in (a, b) else None if None in (a, b) else a

        return np.frompyfunc(combine_flags, 2, 1)(first, self.evaluate_var(op.operands[1]))

    def _reduce_elements(self, op: Apply, operands: list[np.ndarray]) -> Any:
        name = _REDUCERS.get(op.name.removeprefix("reduce_").removeprefix("cum"))
        if op.operands and op.operands[0].dtype == bool:
            name = {"and": "min", "or": "max"}.get(name or "")
        if name not in self._functions or not operands[0].size or op.params.get("reverse"):
            return None
        reducer = np.frompyfunc(_propagate_unknown(self._functions[name]), 2, 1)
        if "axis" in op.params:
            return reducer.accumulate(operands[0], op.params["axis"])
        result = operands[0]
        for axis in sorted(op.params["axes"], reverse=True):
            result = reducer.reduce(result, axis, keepdims=True)
        return result.reshape(op.output.shape)

    def _convert_element(self, element: Any, dtype: Any) -> Any:
        """Wrap an integer around. A dimension is assumed to fit into a signed 32-bit type."""
        low, high = get_dtype_bounds(dtype) or (0, 0)
        if isinstance(element, int | np.integer):
            return (int(element) - low) % (high - low + 1) + low
        is_in_range = dtype.itemsize >= 4 and (low < 0 or self._is_at_least(element, 0))
        return element if is_in_range else None

    def _can_guard_size(self, size: Any) -> bool:
        return self._can_guard and isinstance(size, Dimension) and not size.is_data_dependent

    def _is_at_least(self, a: Any, b: Any) -> int | None:
        if self._can_guard_size(a - b):
            return int(a - b >= 0)
        return 1 if is_known_at_least(a, b) else 0 if is_known_at_least(b, a + 1) else None

    def _is_equal(self, a: Any, b: Any) -> int | None:
        if self._can_guard_size(a - b):
            with record_comparisons(KernelTraceLog()):
                return int(a == b)
        flags = self._is_at_least(a, b), self._is_at_least(b, a)
        return 0 if 0 in flags else None if None in flags else 1

    def _compute_sign(self, x: Any) -> int | None:
        is_positive, is_nonnegative = self._is_at_least(x, 1), self._is_at_least(x, 0)
        if is_positive is None or is_nonnegative is None:
            return None
        return is_positive + is_nonnegative - 1

    def _divide_toward_zero(self, a: Any, b: Any) -> tuple[Any, Any]:
        is_nonnegative, divisor_sign = self._is_at_least(a, 0), self._compute_sign(b)
        if is_nonnegative is None or not divisor_sign:
            return None, None
        sign = 1 if is_nonnegative else -1
        quotient, remainder = divmod(sign * a, divisor_sign * b)
        return sign * divisor_sign * quotient, sign * remainder


def _negate_flag(flag: int | None) -> int | None:
    return None if flag is None else 1 - flag


def _propagate_unknown(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *elements: None if any(x is None for x in elements) else function(*elements)


def _map_elements(function: Callable[..., Any], *arrays: Any) -> Any:
    operands = (np.asarray(array, object) for array in arrays)
    return np.frompyfunc(_propagate_unknown(function), len(arrays), 1)(*operands)


def _rearrange_elements(op: Apply, operands: list[np.ndarray]) -> Any:
    """Apply `op` to the indices of the elements, and look the elements up."""
    count = _DATA_OPERAND_COUNTS[op.name] or len(operands)
    if not all(isinstance(x, int) for indices in operands[count:] for x in indices.flat):
        return None
    elements, arguments = [None], []
    for operand in operands[:count]:
        arguments.append(len(elements) + np.arange(operand.size).reshape(operand.shape))
        elements += list(operand.flat)
    params = {**op.params, "fill_value": 0} if op.name == "gather" else op.params
    arguments += [indices.astype(np.int64) for indices in operands[count:]]
    taken = constant_folding.RULES[op.name](*arguments, **params)
    return None if taken is None else np.array(elements, object)[taken]
