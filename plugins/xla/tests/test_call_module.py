"""Round trips of JAX functions through jax2tf and graphlax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax import lax
from jax.experimental import jax2tf
from tensorflow.compiler.tf2xla.python import xla

import graphlax
from graphlax.testing import Case, assert_same, normal, table

WEIGHTS = normal(3, 3)
VECTOR_SPEC = jax.ShapeDtypeStruct((2,), np.float32)


def run_rnn(x):
    def run_cell(state, row):
        state = jnp.tanh(row @ WEIGHTS + state)
        return state, jax.nn.softmax(state)

    return lax.scan(run_cell, jnp.zeros(x.shape[1:], x.dtype), x)


def select_op_by_platform(x):
    return lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos)


def convert_to_tensorflow(function, **options):
    """Convert `function` with jax2tf. AutoGraph is off: it takes seconds to rewrite JAX's code."""
    return tf.autograph.experimental.do_not_convert(jax2tf.convert(function, **options))


CASES = {
    "scan": Case(convert_to_tensorflow(run_rnn), normal(4, 3)),
    "several-platforms": Case(
        convert_to_tensorflow(
            select_op_by_platform, native_serialization_platforms=["tpu", "cpu", "cuda"]
        ),
        normal(3),
        modes=["direct"],
    ),
}
test_matches_tensorflow = table(CASES)


def convert_module(module, results=(VECTOR_SPEC,)):
    types = {"Tout": [x.dtype for x in results], "Sout": [x.shape for x in results]}
    call = functools.partial(xla.call_module, version=10, module=module, platforms=["CPU"], **types)
    return graphlax.convert(tf.function(lambda x: call([x]), autograph=False))


def export_and_convert_function(function, x):
    """Export `function` and convert its module, without the gradient that jax2tf would attach."""
    exported = jax.export.export(jax.jit(function), platforms=["cpu"])(x)
    return convert_module(exported.mlir_module_serialized, exported.out_avals)


def apply_elementwise_ops(x):
    n, z = (10 * x).astype(np.int32), lax.complex(x, -x) * np.complex64([1j, 2, 1 - 3j])
    return (
        (jnp.expm1(x), jnp.log1p(abs(x)), jnp.cbrt(x), lax.rsqrt(abs(x)), abs(x) ** x, x % 0.3),
        (jnp.round(x), lax.round(x), jnp.sign(x), jnp.arctan2(x, 2), jnp.tan(x), jnp.ceil(x)),
        (lax.erf(x), jnp.sinh(x), jnp.arcsinh(x), lax.clamp(0.0, x, 1.0), jnp.isfinite(x / 0)),
        (n // 3, n << 2, n >> 1, ~n ^ 5, lax.population_count(n), lax.clz(n), x.view(np.uint8)),
        (z.conj(), abs(z), (x > 0) + (n < 3), lax.reduce_precision(x, 4, 2), n.astype(bool)),
        x.astype(jnp.bfloat16) + np.array([1.5, np.inf, -3e-5], jnp.bfloat16),
        jnp.asarray(normal(150).astype(jnp.bfloat16))[n],
    )


def apply_indexing_ops(x):
    indices = jnp.argmax(x, 1)
    return (
        (x[indices], jnp.take_along_axis(x, indices[:, None], 1), x[::-1, ::2], jnp.pad(x, 1), x.T),
        (
            x.at[indices].add(1.0),
            x.at[indices].max(0.0),
            x.at[indices[0]].set(2.0),
            jnp.concatenate([x, x]),
        ),
        (lax.dynamic_slice_in_dim(x, indices[1], 2), x.at[indices].apply(jnp.sin), jnp.eye(3)),
    )


def apply_sorting_ops(x):
    x = x.at[0, 0].set(np.nan)
    lexical = jnp.lexsort((x[:, 1], x[:, 2] > 0))
    return jnp.sort(x, 0), jnp.argsort(-x), lexical, lax.top_k(x, 2), lax.approx_min_k(x[1:], 2)


def run_conv_network(x):
    y = lax.conv(x[None, None], WEIGHTS[None, None], (1, 1), "SAME")
    pooled = lax.reduce_window(y, -np.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 1), "SAME")
    return jnp.cumsum(pooled**2).mean()


def differentiate_conv_network(x):
    return jax.value_and_grad(run_conv_network)(x)


def apply_linear_algebra(x):
    a = x.T @ x + jnp.eye(3)
    values, vectors = jnp.linalg.eigh(a)
    u, s, vh = jnp.linalg.svd(x, full_matrices=False)
    return (
        (jnp.linalg.cholesky(a), jnp.linalg.solve(a, x.T), jnp.linalg.norm(x, 2)),
        (values, vectors**2, s, u @ vh, jnp.fft.irfft(jnp.fft.rfft(x) ** 2)),
    )


def apply_control_flow(x):
    grown = lax.while_loop(lambda y: y.sum() < 100, lambda y: 2 * y, abs(x))
    return grown, lax.switch(jnp.argmin(x[0]), [jnp.sin, jnp.cos, jnp.exp], x)


def draw_uniform_samples(x):
    return jax.random.uniform(jax.random.key(jnp.argmax(x)), (5,))


@pytest.mark.parametrize(
    "function",
    [
        apply_elementwise_ops,
        apply_indexing_ops,
        apply_sorting_ops,
        differentiate_conv_network,
        apply_linear_algebra,
        jnp.linalg.qr,
        apply_control_flow,
        draw_uniform_samples,
    ],
)
def test_converted_module_matches_the_jax_function_under_vmap(function):
    batch = normal(2, 4, 3)
    converted = export_and_convert_function(function, batch[0])
    assert_same(jax.jit(jax.vmap(converted))(batch), jax.jit(jax.vmap(function))(batch))


@pytest.mark.parametrize("function", [run_rnn, apply_linear_algebra, run_conv_network])
def test_converted_module_has_the_gradient_of_the_jax_function(function):
    def make_gradient_function(f):
        return jax.jit(jax.grad(lambda x: sum(y.sum() for y in jax.tree.leaves(f(x)))))

    x = normal(4, 3)
    assert_same(
        make_gradient_function(export_and_convert_function(function, x))(x),
        make_gradient_function(function)(x),
    )


def test_polymorphic_shapes_are_resolved_and_checked_per_call(tmp_path):
    def run_model(x):
        return run_rnn(x.reshape(-1, 2, 3).mean(1))[1] / x.shape[0], lax.top_k(x.T, 2)[0]

    module = tf.Module()
    module.serve = tf.function(
        jax2tf.convert(run_model, polymorphic_shapes=["(2 * b, 3)"], with_gradient=False),
        input_signature=[tf.TensorSpec([None, 3], name="x")],
        autograph=False,
    )
    tf.saved_model.save(module, tmp_path, signatures=module.serve)
    loaded = graphlax.load(tmp_path)
    for x in normal(2, 3), normal(6, 3):
        assert_same(loaded(x=x), module.serve(x))
    with pytest.raises(
        graphlax.InvalidArgumentError, match=r"rejects the argument shapes \[\[5, 3\]\]"
    ):
        loaded(x=normal(5, 3))


def make_module_text(operation):
    return f"""func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {{
        %y = {operation} : (tensor<2xf32>) -> tensor<2xf32>
        return %y : tensor<2xf32>
    }}"""


def test_an_unknown_custom_call_is_unsupported():
    converted = convert_module(make_module_text("stablehlo.custom_call @native_code(%x)"))
    with pytest.raises(graphlax.UnsupportedOpError, match="custom call to 'native_code'"):
        converted(normal(2))


def test_argument_mismatch_reports_the_expected_type():
    converted = convert_module(make_module_text("stablehlo.abs %x"))
    with pytest.raises(graphlax.InvalidArgumentError, match=r"must be float32\[2\]"):
        converted(normal(3))


def test_a_corrupt_module_raises_model_format_error():
    with pytest.raises(graphlax.ModelFormatError, match="corrupt"):
        convert_module(b"ML\xefR\x00")(normal(2))
