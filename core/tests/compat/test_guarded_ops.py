"""A guarded op has the derivatives of the plain op, and keeps its guard under transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from graphlax.compat.workarounds import guarded_ops

SIZES = {"i": 3, "j": 4, "k": 5, "b": 2, "u": 1}


def make_guarded_function(function):
    return functools.partial(guarded_ops.call_guarded_function, function, guarded_ops.NO_STARTS)


def make_einsum(spec):
    rng = np.random.default_rng(0)
    shapes = ([SIZES[axis] for axis in term] for term in spec.split("->")[0].split(","))
    operands = [rng.standard_normal(shape, np.float32) for shape in shapes]
    return functools.partial(jnp.einsum, spec, precision="highest"), operands


@pytest.mark.parametrize("spec", ["i,ij->j", "ji,ui->ju", "ib,jbi->bj", "kji,ik->j", "i,i->"])
def test_guarded_matmul_derivatives_match_the_plain_matmul(spec):
    einsum, operands = make_einsum(spec)
    actual, expected = (
        jax.jit(jax.hessian(lambda *x, f=f: jnp.sin(f(*x)).sum(), (0, 1)))(*operands)
        for f in (make_guarded_function(einsum), einsum)
    )
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize(("platform", "count"), [("cpu", 0), ("cuda", 3), ("tpu", 3)])
def test_matvec_requests_precision_except_on_cpu(platform, count):
    einsum, operands = make_einsum("i,ij->j")
    gradient = jax.jit(
        jax.grad(lambda *x: jnp.sin(make_guarded_function(einsum)(*x)).sum(), (0, 1))
    )
    text = jax.export.export(gradient, platforms=[platform])(*operands).mlir_module()
    assert text.count("[HIGHEST, HIGHEST]") == count


def sum_rows(table, indices):
    def add_row(total, index):
        return total + lax.dynamic_index_in_dim(table, index, keepdims=False) ** 2, None

    return lax.scan(add_row, table[0], indices)[0].sum()


TRANSFORMATIONS = {
    "jit": lambda f: f,
    "grad": jax.grad,
    "vmap": lambda f: (
        lambda table, indices: jax.vmap(f, (None, 0))(table, jnp.stack([indices] * 2))
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS)
def test_slice_starts_in_a_loop_have_64_bits(transform):
    args = np.ones((7, 5), np.float32), np.int32([3, 1, 6])
    guarded = jax.jit(transform(make_guarded_function(sum_rows)))
    lines = guarded.lower(*args).as_text().splitlines()
    slices = [x for x in lines if "tensor<7x5xf32>" in x and ("_slice" in x or "gather" in x)]
    assert slices
    assert not any("i32>" in line for line in slices)
    np.testing.assert_array_equal(guarded(*args), transform(sum_rows)(*args))
