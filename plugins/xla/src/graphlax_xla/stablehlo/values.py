"""MLIR's types, attributes and constants as Python and NumPy values."""

import re
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir

from graphlax import UnsupportedOpError

DTYPES = {
    "i1": np.bool_,
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "bf16": jnp.bfloat16,
    "f8E4M3FN": jnp.float8_e4m3fn,
    "f8E5M2": jnp.float8_e5m2,
    "complex<f32>": np.complex64,
    "complex<f64>": np.complex128,
}


def convert_tensor_type(tensor_type: ir.Type) -> tuple[tuple[Any, ...], np.dtype[Any]]:
    """Return the shape of `tensor_type`, with None for a dynamic dimension, and its dtype."""
    if (
        not isinstance(tensor_type, ir.RankedTensorType)
        or str(tensor_type.element_type) not in DTYPES
    ):
        raise UnsupportedOpError(
            "each StableHLO type in module must be a ranked tensor with an element type in "
            f"{list(DTYPES)}, got {str(tensor_type)!r}"
        )
    shape = tuple(None if size < 0 else size for size in tensor_type.shape)
    return shape, np.dtype(DTYPES[str(tensor_type.element_type)])


def convert_attribute(attribute: Any) -> Any:
    """Convert a builtin MLIR `attribute` to a Python value. Return a StableHLO one unchanged."""
    if isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseBoolArrayAttr):
        return tuple(attribute)
    if isinstance(attribute, ir.DenseIntElementsAttr):
        return np.array(attribute).tolist()
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(map(convert_attribute, attribute))
    if isinstance(attribute, ir.DictAttr):
        entries = (attribute[index] for index in range(len(attribute)))
        return {entry.name: convert_attribute(entry.attr) for entry in entries}
    return getattr(attribute, "value", attribute)


def read_constant(operation: ir.Operation) -> np.ndarray:
    shape, dtype = convert_tensor_type(operation.result.type)
    if dtype.kind in "biu" or dtype in (np.float16, np.float32, np.float64):
        return _copy_attribute_buffer(operation.attributes["value"], shape, dtype)
    elements = _parse_elements(str(operation.get_asm(use_local_scope=True)), dtype)
    return np.broadcast_to(elements[0], shape) if elements.size == 1 else elements.reshape(shape)


def _copy_attribute_buffer(
    attribute: Any, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> np.ndarray:
    """Copy the elements of `attribute`, whose buffer is freed with the module.

    A splat value is copied once and broadcast.
    """
    view = np.asarray(attribute, dtype)
    return np.broadcast_to(view.flat[0], shape) if attribute.is_splat else view.copy()


def _parse_elements(text: str, dtype: np.dtype[Any]) -> np.ndarray:
    """Parse a dense literal. MLIR's bindings expose complex and narrow floats only as text."""
    literal = text.partition("dense<")[2].partition(">")[0]
    if literal.startswith('"0x'):
        return np.frombuffer(bytes.fromhex(literal[3:-1]), dtype)
    real_dtype = np.dtype(jnp.finfo(dtype).dtype)

    def parse_number(token: str) -> np.ndarray:
        if token.startswith("0x"):
            return np.array(int(token, 16), f"u{real_dtype.itemsize}").view(real_dtype)
        return np.array(float(token), real_dtype)

    return np.array([*map(parse_number, re.findall(r"[-+.\w]+", literal))], real_dtype).view(dtype)
