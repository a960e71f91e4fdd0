"""Constant folding, range analysis and local rewrites must preserve XLA's results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from graphlax.codegen.emitter import Emitter
from graphlax.ir import dead_code
from graphlax.ir.builder import Builder
from graphlax.ir.ops import Block, Cond, Program
from graphlax.ir.values import Var, make_constant

INTEGER_OPS = [
    lax.add,
    lax.sub,
    lax.mul,
    lax.max,
    lax.min,
    lambda x, y: lax.div(x, jnp.full_like(y, 3)),
    lambda x, y: lax.rem(x, jnp.full_like(y, 5)),
    lambda x, y: x // 4,
    lambda x, y: -x,
    lambda x, y: jnp.clip(x, 0, 9) + 1,
    lambda x, y: jnp.where(x < y, x + 1, y),
    lambda x, y: (x >= y).astype(x.dtype),
    lambda x, y: (x + 1 > x).astype(x.dtype),
    lambda x, y: (x.astype(np.int64) * 3 > y).astype(x.dtype),
    lambda x, y: x.astype(np.int8).astype(x.dtype),
    lambda x, y: jnp.concatenate([x, y])[1:3],
    lambda x, y: x[::-1] - y,
    lambda x, y: lax.dynamic_slice(jnp.arange(3, 40, 4, x.dtype), [x[0]], [1]) + y,
    lambda x, y: lax.dynamic_update_slice(x, y[:1], [y[1]]),
    lambda x, y: jnp.sum(x, dtype=x.dtype) & y,
]
BOUNDARY_VALUES = [0, 1, -1, 2, 7, -8, 127, 2**31 - 1, -(2**31)]


def build_program(function, *operands):
    builder = Builder(is_differentiable=False)
    results = jax.tree.leaves(builder.emit_call(function, *operands))
    return dead_code.eliminate_dead_code(
        Program([x for x in operands if x.value is None], builder.ops, results)
    )


def run_program(program, *arguments):
    values = dict(zip(program.parameters, arguments, strict=True))
    return Emitter(values, is_differentiable=False).emit_ops(program.ops, program.results)


@pytest.mark.parametrize("seed", range(25))
def test_random_integer_programs_match_xla_and_inferred_bounds(seed):
    rng = np.random.default_rng(seed)
    instructions = [
        (INTEGER_OPS[rng.integers(len(INTEGER_OPS))], *rng.integers(3 + i, size=2))
        for i in range(25)
    ]

    def apply_random_ops(*values):
        values = list(values)
        for op, left, right in instructions:
            values.append(op(values[left], values[right]))
        return values

    constant = np.int32(rng.choice(BOUNDARY_VALUES, 2))
    program = build_program(
        apply_random_ops,
        Var([2], constant.dtype),
        Var([2], constant.dtype),
        make_constant(constant),
    )
    samples = np.int32(rng.choice(BOUNDARY_VALUES, (2, 40, 2)))
    with jax.enable_x64(True):
        expected = jax.jit(jax.vmap(lambda x, y: apply_random_ops(x, y, constant)))(*samples)
        actual = jax.jit(jax.vmap(lambda x, y: run_program(program, x, y)))(*samples)
    np.testing.assert_array_equal(actual, expected, strict=True)
    for var, values in zip(program.results, expected, strict=True):
        assert var.bounds[0] <= values.min() and values.max() <= var.bounds[1]


X = np.random.default_rng(0).standard_normal((4, 6)).astype(np.float32)


def differentiate_slices(x):
    return jax.grad(
        lambda x: jnp.sum(x[:, 4:] ** 2) + jnp.sum(x[:, :1] ** 4) + jnp.sum(x[:, 1:4] ** 3)
    )(x)


REWRITES = {
    "slice-of-concatenate": (lambda x: jnp.concatenate([x, -x])[5:7], ["neg", "slice"]),
    "unstack-of-stack": (lambda x: jnp.unstack(jnp.stack([x, -x]))[0], []),
    "transposes-cancel": (lambda x: x.T.T, []),
    "reversals-cancel": (lambda x: x[::-1][::-1], []),
    "identity-operands": (lambda x: x * 1 + 0, []),
    "dynamic-slice-of-broadcast": (lambda x: lax.broadcast(x, [5])[x[0, 0].astype(np.int32)], []),
    "matmul-absorbs-transpose": (lambda x: x @ x.T, ["dot_general"]),
    "gradient-of-slices": (differentiate_slices, "concatenate"),
}


@pytest.mark.parametrize("name", REWRITES)
def test_local_rewrites_produce_expected_ops(name):
    function, expected = REWRITES[name]
    program = build_program(function, Var(X.shape, X.dtype))
    names = [op.name for op in program.ops]
    assert names == expected if isinstance(expected, list) else names[-1] == expected
    np.testing.assert_allclose(
        run_program(program, X)[0], function(jnp.asarray(X)), rtol=1e-6, strict=True
    )


def test_large_uniform_constant_folds_to_a_broadcast_view():
    program = build_program(
        lambda x: jnp.full((10**6, 10**6), x).T * 2 + 1, make_constant(np.float32(3))
    )
    assert program.results[0].value.strides == (0, 0)
    assert program.results[0].value[5, 5] == 7


@pytest.mark.parametrize(("axis", "weights"), [(0, (8, 1, 1, 1)), (1, (8, 8, 1, 1))])
def test_large_weighted_sum_of_matrices_becomes_a_matmul(axis, weights):
    random = np.random.default_rng(0)
    x, w = (random.standard_normal(shape, np.float32) for shape in [(8, 8, 16, 16), weights])
    program = build_program(
        lambda x, w: (w * x).sum(axis), Var(x.shape, x.dtype), Var(w.shape, w.dtype)
    )
    assert program.ops[-1].name == "dot_general"
    np.testing.assert_allclose(
        run_program(program, x, w)[0], (w * x).sum(axis), atol=1e-5, strict=True
    )


@pytest.mark.parametrize(("zero", "name"), [(0.0, "pad"), (-0.0, "dynamic_update_slice")])
def test_update_of_zeros_becomes_a_pad_unless_zeros_are_negative(zero, name):
    def write_columns(x):
        return lax.dynamic_update_slice(np.full((4, 9), zero, x.dtype), x, [0, 2])

    program = build_program(write_columns, Var(X.shape, X.dtype))
    assert [op.name for op in program.ops] == [name]
    with jax.enable_x64(True):
        assert (
            np.asarray(run_program(program, X)[0]).tobytes()
            == np.asarray(write_columns(X)).tobytes()
        )


def test_dead_code_elimination_preserves_the_source_of_a_cond():
    index, x, output = Var((), np.dtype(np.int32)), Var(X.shape, X.dtype), Var(X.shape, X.dtype)
    cond = Cond(index, [Block([], [x]), Block([], [make_constant(X)])], [output], source="cond")
    program = dead_code.eliminate_dead_code(Program([index, x], [cond], [output]))
    assert [op.source for op in program.ops] == ["cond"]
