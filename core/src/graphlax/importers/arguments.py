"""Converts a caller's value to an array of the dtype and shape that a model's input declares."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from graphlax.compat.jax_internals.tracing import copy_tracer
from graphlax.errors import InvalidArgumentError, TransformationError, UnsupportedOpError
from graphlax.host_values import convert_to_string_array
from graphlax.model import TensorSpec, format_shape
from graphlax.op_defs import DType, Opaque

# A value may be cast to a later kind, but never to an earlier one.
NUMERIC_KINDS = (jnp.integer, jnp.floating, jnp.complexfloating)
# The dtypes to which a JAX transformation narrows NumPy arguments, unless 64-bit types are enabled.
NARROWED_DTYPES: dict[Any, np.dtype[Any]] = {
    np.dtype(np.float64): np.dtype(np.float32),
    np.dtype(np.complex128): np.dtype(np.complex64),
    np.dtype(np.int64): np.dtype(np.int32),
    np.dtype(np.uint64): np.dtype(np.uint32),
}


def is_abstract_array(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer | jax.ShapeDtypeStruct)


def convert_value_to_array(value: Any) -> Any:
    """Return a JAX value or NumPy scalar as is, and any other `value` as a native NumPy array."""
    if isinstance(value, jax.Array | jax.ShapeDtypeStruct | np.generic):
        return value
    array = convert_to_numpy(value)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def convert_to_numpy(value: Any) -> np.ndarray:
    """Convert `value` to NumPy. `np.asarray` fails on TensorFlow's scalar bfloat16 tensors."""
    value = value.numpy() if hasattr(value, "numpy") else value
    return np.asarray(value, object if isinstance(value, bytes) else None)  # Keeps trailing NULs.


def pin_tracer_dtype(tracer: Any) -> Any:
    """Return a copy of `tracer` that keeps its dtype when 64-bit types are enabled.

    Outside `jit`, a float32 tracer may wrap a Python float or a float64 NumPy array.
    """
    is_64_bit = jax.dtypes.canonicalize_dtype(tracer.dtype) != tracer.dtype
    return tracer if is_64_bit else copy_tracer(tracer)


def infer_dtype(value: Any) -> Any:
    """Return the dtype that TensorFlow infers for `value` when none is specified."""
    leaf: Any = next(iter(jax.tree.leaves(value)), None)
    if hasattr(leaf, "dtype"):
        return getattr(leaf.dtype, "as_numpy_dtype", leaf.dtype)
    return {bool: np.bool_, int: np.int32, float: np.float32}.get(type(leaf), object)


def put_on_device(value: np.ndarray) -> jax.Array:
    """Return a concrete device array of the same dtype, even in a trace. It may alias `value`."""
    with jax.core.eval_context(), jax.enable_x64(True):
        return jax.device_put(value)


def conform_to_spec(value: Any, spec: TensorSpec) -> Any:
    """Check `value` against `spec`, and return it as an array of `spec.dtype`.

    A cast may round floats, but may not overflow or go to an earlier entry of `NUMERIC_KINDS`.
    """
    if spec.dtype is Opaque.RESOURCE or spec.dtype is Opaque.VARIANT:
        raise UnsupportedOpError(
            f"input {spec.name!r} must be numeric or a string, got {spec.type}"
        )
    is_string = spec.dtype is Opaque.STRING
    try:
        array = (
            convert_to_string_array(value, spec.name)
            if is_string
            else convert_value_to_array(value)
        )
    except InvalidArgumentError:
        raise
    except jax.errors.TracerArrayConversionError:  # A list of tracers.
        array = jnp.asarray(value)
    except (ValueError, TypeError) as error:
        raise InvalidArgumentError(
            f"input {spec.name!r} must be convertible to an array, got {type(value).__name__}: "
            f"{error}"
        ) from None
    if not spec.is_compatible_shape(array.shape):
        raise InvalidArgumentError(
            f"input {spec.name!r} must have shape {format_shape(spec.shape)}, "
            f"got {format_shape(array.shape)}"
        )
    if not isinstance(spec.dtype, np.dtype) or array.dtype == spec.dtype:
        return array
    if array.size == 0 and not hasattr(value, "dtype"):
        return array.astype(spec.dtype)
    source_kind, target_kind = (
        _get_numeric_kind_index(array.dtype),
        _get_numeric_kind_index(spec.dtype),
    )
    if source_kind is None or target_kind is None or source_kind > target_kind:
        actual = type(value).__name__ if array.dtype == object else array.dtype
        raise InvalidArgumentError(
            f"input {spec.name!r} must have dtype {spec.dtype}, got {actual}"
        )
    cast_array = _cast_abstract_array if is_abstract_array(array) else _cast_concrete_array
    return cast_array(array, spec.dtype, spec.name)


@functools.cache
def _get_numeric_kind_index(dtype: np.dtype[Any]) -> int | None:
    return next(
        (index for index, kind in enumerate(NUMERIC_KINDS) if jnp.issubdtype(dtype, kind)), None
    )


def _cast_concrete_array(array: Any, dtype: np.dtype[Any], name: str) -> np.ndarray:
    array = np.asarray(array)
    with np.errstate(over="ignore"):
        converted = array.astype(dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        is_out_of_range = converted != array
    else:
        is_out_of_range = np.isfinite(array) & ~np.isfinite(converted)
    if is_out_of_range.any():
        raise InvalidArgumentError(
            f"input {name!r} must be in the range of {dtype}, got {array[is_out_of_range][0]}"
        )
    return converted


def _cast_abstract_array(array: Any, dtype: np.dtype[Any], name: str) -> Any:
    if dtype in NARROWED_DTYPES and array.dtype in NARROWED_DTYPES.values():
        raise make_narrowing_error(name, array.dtype)
    is_lossless = array.weak_type or np.can_cast(array.dtype, dtype)
    if jnp.issubdtype(dtype, jnp.integer) and not is_lossless:
        raise InvalidArgumentError(f"input {name!r} must have dtype {dtype}, got {array.dtype}")
    if isinstance(array, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(array.shape, dtype)
    array = pin_tracer_dtype(array)
    with jax.enable_x64(True):
        return jax.lax.convert_element_type(array, dtype)


def make_narrowing_error(name: str, dtype: DType | None) -> TransformationError:
    return TransformationError(
        f"input {name!r} requires a 64-bit dtype, got {dtype}: a JAX transformation narrows its "
        "arguments. Pass a 64-bit array, and make the call within `with jax.enable_x64(True):`"
    )
