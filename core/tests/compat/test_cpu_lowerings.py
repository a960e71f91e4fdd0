"""With the workarounds, XLA's library fusion returns the results of XLA's own code.

The sweep fails if a JAX version adds a faulty op to the library. `test_canaries.py` fails if
a version no longer needs a workaround.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from graphlax.compat.workarounds import guarded_ops

pytestmark = pytest.mark.usefixtures("llvm_optimizations")

WITHOUT_LIBRARY = {"xla_cpu_experimental_ynn_fusion_type": ""}
SPECIAL_VALUES = np.float32(
    [np.nan, np.inf, -np.inf, 0, 1, -1, 0.5, -2.5, 88.7, -87, 200.5, -1e9, 1e20, 1e-10, 3e38, 20]
)
X, Y = (np.repeat(grid.reshape(-1, 1), 32, 1) for grid in np.meshgrid(*[SPECIAL_VALUES] * 2))
BYTES = np.arange(X.size).reshape(X.shape).astype(np.uint8)
MATRIX = np.random.default_rng(0).standard_normal((512, 64), np.float32)


def append_row_sum(function):
    return lambda *operands: (function(*operands).astype(np.float32) / 32).sum(1)


def convolve_input_with_constant(x):
    filters, layouts = jnp.full((3, 3, 64, 8), 0.5, np.float32), ("NHWC", "HWIO", "NHWC")
    images = x.reshape(1, 32, 16, 64)
    return lax.conv_general_dilated(images, filters, (1, 1), "SAME", None, None, layouts).sum(3)


FLOAT_DEFECTS = {
    "matmul": (lambda x: (x @ jnp.full((64, 64), 0.5, np.float32)).sum(1), MATRIX),
    "convolution": (convolve_input_with_constant, MATRIX),
    "reduce_max": (lambda x: x.max(1), X),
    "reduce_min": (lambda x: x.min(1), X),
    "max": (append_row_sum(lax.max), X, Y),
    "min": (append_row_sum(lax.min), X, Y),
    "relu-with-a-jvp-rule": (append_row_sum(jax.nn.relu), X),
    "max-in-a-scan": (lambda x: lax.map(lambda y: y.max(1), jnp.stack([x, x])), X),
    "exp": (append_row_sum(lax.exp), X),
    "expm1": (append_row_sum(lax.expm1), X),
    "uint8-mul": (append_row_sum(lax.mul), BYTES, BYTES[::-1]),
    "uint8-sub": (append_row_sum(lax.sub), BYTES, BYTES[::-1]),
}
CONVERSION_DEFECTS = {
    "to-int8": (append_row_sum(lambda x: (x * 20).astype(np.int8)), MATRIX),
    "uint8-to-int8": (append_row_sum(lambda x: x.astype(np.int8)), BYTES),
}
UNARY_OPS = "abs ceil floor round sign neg sin cos tan erf log log1p logistic rsqrt sqrt tanh"
CORRECT_OPS = {
    "unary": (lambda x: [append_row_sum(getattr(lax, op))(x) for op in UNARY_OPS.split()], X),
    "binary": (
        lambda x, y: [
            append_row_sum(op)(x, y) for op in (lax.add, lax.sub, lax.mul, lax.div, lax.pow)
        ],
        X,
        Y,
    ),
}
CASES = FLOAT_DEFECTS | CONVERSION_DEFECTS | CORRECT_OPS


def is_equal_to_native_result(function, reference, operands):
    expected = jax.jit(reference, compiler_options=WITHOUT_LIBRARY)(*operands)
    atol = 1e-4 if operands[0] is MATRIX else 0
    return np.allclose(jax.jit(function)(*operands), expected, 1e-5, atol, equal_nan=True)


@pytest.mark.parametrize("name", CASES)
def test_guarded_op_matches_xla_without_the_library(name):
    function, *operands = CASES[name]
    guarded = functools.partial(guarded_ops.call_guarded_function, function, guarded_ops.NO_STARTS)
    assert is_equal_to_native_result(guarded, function, operands)
