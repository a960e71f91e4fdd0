"""Lowerings that avoid defects of XLA's CPU backend. `guarded_ops` applies them.

XLA delegates a reduction of `MIN_LIBRARY_REDUCTION_SIZE` or more elements to the YNNPACK library,
fused with its producers and users. The reduction may be the caller's, or one that `jax.grad` adds,
so each op that the library miscomputes is excluded from such a fusion at the op itself.

`compat.reliances` lists the defects, with the JAX versions that have them.
`test_cpu_lowerings.py` compares the library's other ops with XLA's own code.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax.compat.reliances import RELIANCES
from graphlax.compat.workarounds.barriers import call_function_without_inlining, hide_producer
from graphlax.compat.workarounds.small_call import emit_small_call
from graphlax.ir import primitives
from graphlax.ir.contractions import get_matmul_dimensions
from graphlax.ir.ops import Apply, Instruction
from graphlax.ir.values import Var, count_elements, is_static

# From these sizes on, XLA delegates an op to the library.
MIN_LIBRARY_REDUCTION_SIZE = 4096
MIN_LIBRARY_MATMUL_DIMENSION = 8

HAS_FAULTY_FLOAT_FUSION = any(
    RELIANCES[name].applies_to_installed_jax()
    for name in ("library_broadcast_overread", "library_float_ops")
)

# Takes the instruction and its operands, and returns its outputs.
Workaround = Callable[..., Sequence[Any]]

# The index of the first operand that contains slice starts.
FIRST_START_INDEX = {"dynamic_slice": 1, "gather": 1, "dynamic_update_slice": 2}

_FAULTY_FLOAT_OPS = primitives.parse_names("max min exp expm1")
_FAULTY_BYTE_OPS = primitives.parse_names(
    "add sub mul div neg abs sign square integer_pow convert_element_type"
)
# XLA converts other layouts to these only in the entry computation, and is slow without them.
_FAST_CONVOLUTION_LAYOUTS = lax.ConvDimensionNumbers((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))


def find_workaround(instruction: Instruction, operands: Sequence[Any]) -> Workaround | None:
    """Return the workaround for `instruction`, even for small `operands`: `vmap` may grow them."""
    name = instruction.primitive.name
    if name == "dot_general":
        is_needed = HAS_FAULTY_FLOAT_FUSION or _has_vector_operand(instruction, operands)
        return _lower_matmul if is_needed else None
    if not operands:
        return None
    if name in _FAULTY_BYTE_OPS:
        dtype = dict(instruction.parameters).get("new_dtype", operands[0].dtype)
        return _lower_byte_op if dtype in (np.int8, np.uint8) else None
    if not HAS_FAULTY_FLOAT_FUSION:
        return None
    if name == "conv_general_dilated":
        return _lower_convolution
    if instruction.is_relaxed or not jnp.issubdtype(operands[0].dtype, jnp.floating):
        return None
    if name in ("reduce_max", "reduce_min"):
        return _lower_extremum
    return _lower_float_op if name in _FAULTY_FLOAT_OPS else None


def has_library_reduction_size(operands: Sequence[Any]) -> bool:
    shapes = [x.shape for x in operands]
    if not all(map(is_static, shapes)):
        return True
    return count_elements(np.broadcast_shapes(*shapes)) >= MIN_LIBRARY_REDUCTION_SIZE


def _bind_op_without_inlining(instruction: Instruction, *operands: Any) -> Sequence[Any]:
    return call_function_without_inlining(_get_bind_function(instruction), *operands)


@functools.lru_cache(maxsize=1024)
def _get_bind_function(instruction: Instruction) -> Callable[..., Sequence[Any]]:
    """Return one function for all equal instructions, so that `jax.jit` traces it once."""
    return lambda *operands: instruction.bind_operands(operands)


def _bind_op_between_barriers(instruction: Instruction, *operands: Any) -> Sequence[Any]:
    return list(map(hide_producer, instruction.bind_operands(list(map(hide_producer, operands)))))


def _get_matmul_dimensions(
    instruction: Instruction, operands: Sequence[Any]
) -> Sequence[int] | None:
    """Return the batch size, rows, depth and columns, or None if one is symbolic."""
    if not all(is_static(x.shape) for x in operands):
        return None
    return get_matmul_dimensions(Apply(instruction, [Var(x.shape, x.dtype) for x in operands], []))


def _has_vector_operand(instruction: Instruction, operands: Sequence[Any]) -> bool:
    return 1 in (_get_matmul_dimensions(instruction, operands) or ())[1:]


def _lower_matmul(instruction: Instruction, *operands: Any) -> Sequence[Any]:
    is_vector = _has_vector_operand(instruction, operands)
    if is_vector:  # A CPU has full precision without the request.
        parameters = dict(instruction.parameters) | {"precision": None}
        instruction = attrs.evolve(instruction, parameters=tuple(parameters.items()))
    dimensions = _get_matmul_dimensions(instruction, operands)
    # XLA generates its own code for these, without the library.
    is_native = dimensions and (
        max(dimensions[1:]) < MIN_LIBRARY_MATMUL_DIMENSION or (is_vector and dimensions[0] == 1)
    )
    if is_native or not HAS_FAULTY_FLOAT_FUSION:
        return instruction.bind_operands(operands)
    return _bind_op_without_inlining(instruction, *operands)


def _lower_convolution(instruction: Instruction, x: Any, filters: Any) -> Sequence[Any]:
    has_fast_layouts = ("dimension_numbers", _FAST_CONVOLUTION_LAYOUTS) in instruction.parameters
    needs_barriers = not has_fast_layouts and jnp.issubdtype(x.dtype, jnp.floating)
    return (_bind_op_between_barriers if needs_barriers else _bind_op_without_inlining)(
        instruction, x, filters
    )


def _lower_float_op(instruction: Instruction, *operands: Any) -> Sequence[Any]:
    if not has_library_reduction_size(operands):
        return instruction.bind_operands(operands)
    return _bind_op_between_barriers(instruction, *operands)


def _lower_byte_op(instruction: Instruction, *operands: Any) -> Sequence[Any]:
    if not has_library_reduction_size(operands):
        return instruction.bind_operands(operands)
    return _bind_op_without_inlining(instruction, *operands)


def _lower_extremum(instruction: Instruction, x: Any) -> Sequence[Any]:
    """Restore NaN from a sum of magnitudes, which is NaN only if one of its terms is."""
    [extremum] = instruction.bind_operands([x])
    if not has_library_reduction_size([x]):
        return [extremum]
    total = lax.reduce_sum(lax.abs(x), dict(instruction.parameters)["axes"])
    return [lax.select(lax.ne(total, total), total, extremum)]


def bind_slice_with_int64_starts(
    traced_indices: Sequence[int], instruction: Instruction, *operands: Any
) -> Sequence[Any]:
    """Bind a slice op with 64-bit starts, which pass through memory if they are traced."""
    first = FIRST_START_INDEX[instruction.primitive.name]
    starts = enumerate((lax.convert_element_type(x, np.int64) for x in operands[first:]), first)
    stored = [_materialize_array(x) if i in traced_indices else x for i, x in starts]
    return instruction.bind_operands([*operands[:first], *stored])


def _materialize_array(x: Any) -> Any:
    return emit_small_call(lambda x: x, [x], [False])
