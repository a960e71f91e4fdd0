"""These ops have no plain CPU kernel, so the oracle is TensorFlow's XLA bridge."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops as raw
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.compiler.xla import xla_data_pb2 as messages
from tensorflow.python.framework.function import Defun

import graphlax
from graphlax.testing import Case, assert_same, integers, normal, table

DIRECT = ["direct"]
SPECIAL_FLOATS = np.float32([1, np.nan, -0.0, -np.inf, 0, -np.nan, np.inf, -2, 0, -0.0])


def make_xla_case(function, *args, **options):
    return Case(tf.function(function, jit_compile=True, autograph=False), *args, **options)


def trace_scalar_function(function, *dtypes):
    specs = [tf.TensorSpec([], dtype) for dtype in dtypes or ["float32"] * 2]
    return tf.function(function, autograph=False).get_concrete_function(*specs)


BATCHED_DOT = messages.DotDimensionNumbers(
    lhs_contracting_dimensions=[0],
    rhs_contracting_dimensions=[2],
    lhs_batch_dimensions=[1],
    rhs_batch_dimensions=[0],
)
CONV = messages.ConvolutionDimensionNumbers(
    input_batch_dimension=1,
    input_feature_dimension=2,
    input_spatial_dimensions=[0],
    kernel_input_feature_dimension=0,
    kernel_output_feature_dimension=2,
    kernel_spatial_dimensions=[1],
    output_batch_dimension=2,
    output_feature_dimension=0,
    output_spatial_dimensions=[1],
)


def apply_convolutions(x, kernel):
    window = [2], [[2, -1]], [2], [3]
    return (
        xla.conv(x, kernel, *window, CONV, feature_group_count=2),
        xla.conv(x[..., :2], kernel, *window, CONV, batch_group_count=2, use_v2=True),
    )


def assert_vectors_equal_up_to_sign(actual, expected):
    """Compare magnitudes: XLA's Jacobi iterations differ from LAPACK in signs and in accuracy."""
    assert_same([np.abs(x) for x in actual], [np.abs(x) for x in expected], tolerance=1e-4)


LINEAR_ALGEBRA = {
    "dot-with-batch-axes": make_xla_case(
        lambda a, b: xla.dot_general(a, b, BATCHED_DOT), normal(4, 2, 3), normal(2, 5, 4)
    ),
    "dot-widens-narrows-and-mixes-types": make_xla_case(
        lambda a, b, x: (
            xla.dot_general(a, b, BATCHED_DOT, preferred_element_type=np.int32),
            xla.dot_general(x, b, BATCHED_DOT, preferred_element_type=np.float32),
        ),
        integers(-128, 128, 4, 2, 3).astype(np.int8),
        integers(-128, 128, 2, 5, 4).astype(np.int8),
        normal(4, 2, 3),
        modes=DIRECT,
    ),
    "dot-with-corrupt-dimension-numbers": make_xla_case(
        lambda a: raw.xla_dot(a, a, b"\xff", b""), normal(2, 2), raises="dimension_numbers"
    ),
    "einsum": make_xla_case(
        lambda a, b: raw.xla_einsum(a, b, "abc,cd->dab"), normal(2, 3, 4), normal(4, 5)
    ),
    "conv-dilated-cropped-and-grouped": make_xla_case(
        apply_convolutions, normal(7, 2, 4), normal(2, 3, 6)
    ),
    **{
        f"eig-reads-the-{name}-triangle": make_xla_case(
            lambda a, lower=lower: xla.self_adjoint_eig(a, lower, 50, 1e-7),
            normal(2, 3, 3),
            compare=assert_vectors_equal_up_to_sign,
            modes=DIRECT,
        )
        for name, lower in [("lower", True), ("upper", False)]
    },
    "svd": make_xla_case(
        lambda a: xla.svd(a, 100, 1e-7),
        normal(3, 2),
        compare=assert_vectors_equal_up_to_sign,
        modes=DIRECT,
    ),
}
test_linear_algebra = table(LINEAR_ALGEBRA)


def apply_gathers(x, indices):
    explicit = messages.GatherDimensionNumbers(
        offset_dims=[1], collapsed_slice_dims=[0], start_index_map=[1, 0], index_vector_dim=0
    )
    implicit = messages.GatherDimensionNumbers(
        offset_dims=[0], collapsed_slice_dims=[1], start_index_map=[1], index_vector_dim=2
    )
    return xla.gather(x, indices, explicit, [1, 2]), xla.gather(x, indices, implicit, [3, 1])


def generate_random_bits(state):
    return [
        raw.xla_rng_bit_generator(algorithm, state, [3, 5], dtype)
        for algorithm, dtype in [(1, tf.uint32), (2, tf.uint32), (2, tf.uint64), (3, tf.uint64)]
    ]


DATA = {
    "broadcast-helper": make_xla_case(
        lambda a, b: (raw.xla_broadcast_helper(a, b, [1]), raw.xla_broadcast_helper(b, a, [1])),
        normal(3),
        normal(2, 3, 4),
    ),
    "broadcast-helper-with-unordered-axes": make_xla_case(
        lambda a, b: raw.xla_broadcast_helper(a, b, [1, 0]),
        normal(2, 2),
        normal(2, 2, 4),
        raises="increasing",
    ),
    "dynamic-slices-clamp": make_xla_case(
        lambda x, update, starts: (
            xla.dynamic_slice(x, starts, [2, 2]),
            xla.dynamic_update_slice(x, update, starts),
        ),
        normal(4, 5),
        normal(2, 3),
        np.int64([-1, 9]),
    ),
    "dynamic-slice-too-large": make_xla_case(
        lambda x, starts: xla.dynamic_slice(x, starts, [5]), normal(4), np.int32([0]), raises=True
    ),
    "gather-clamps": make_xla_case(apply_gathers, normal(4, 5), np.int32([[0, 9, -1], [3, 1, 2]])),
    "pad-interior-and-negative": make_xla_case(
        lambda x, padding_value: xla.pad(x, padding_value, [1, -1], [0, 2], [1, 2]),
        normal(2, 3),
        np.float32(7),
    ),
    "barrier-and-reduced-precision": make_xla_case(
        lambda x, n: xla.optimization_barrier(xla.reduce_precision(x, 3, 2), n),
        20 * normal(9),
        np.int32(3),
    ),
    "dequantize": make_xla_case(
        lambda x: [raw.xla_dequantize(x, -1.5, 6.0, "MIN_COMBINED", t) for t in (False, True)],
        integers(0, 2**31, 2, 3).astype(np.uint32) * 2,
    ),
    "random-bits": make_xla_case(generate_random_bits, np.uint64([2**40 + 1, 2])),
}
test_data = table(DATA)


def select_larger_pair(a, i, b, j):
    return tf.where(a >= b, a, b), tf.where(a >= b, i, j)


def apply_reductions(x, i):
    pair = trace_scalar_function(lambda a, b, c, d: (a + c, tf.maximum(b, d)), *["float32"] * 4)
    larger = trace_scalar_function(select_larger_pair, *["float32", "int32"] * 2)
    return (
        xla.reduce(x, 0.0, [0, 2], trace_scalar_function(tf.add)),
        xla.reduce(x, 0.0, [1], trace_scalar_function(lambda a, b: tf.sqrt(a * a + b * b))),
        raw.xla_variadic_reduce([x, -x], [0.0, -np.inf], [1], pair),
        xla.variadic_reduce([x, i], [-np.inf, 0], [2], larger),
    )


def reduce_windows(x):
    padding = [[1, 0], [0, 2]]
    return [
        xla.reduce_window(
            x, initial, trace_scalar_function(reducer), [2, 3], [1, 2], [2, 1], [1, 2], padding
        )
        for initial, reducer in [(0.0, tf.add), (-np.inf, tf.maximum), (1.0, tf.multiply)]
    ]


def apply_select_and_scatter(x, source):
    window = [2, 2], [1, 2], [[1, 0], [0, 1]]
    return [
        xla.select_and_scatter(
            x, *window, source, 0.0, trace_scalar_function(select), trace_scalar_function(combine)
        )
        for select, combine in [(tf.greater_equal, tf.add), (tf.less, lambda a, b: 2 * a + b)]
    ]


def apply_scatters(x, indices, updates):
    numbers = messages.ScatterDimensionNumbers(
        update_window_dims=[1],
        inserted_window_dims=[0],
        scatter_dims_to_operand_dims=[0, 1],
        index_vector_dim=0,
    )
    combiners = tf.add, tf.minimum, lambda a, b: b, lambda a, b: 2 * a - b
    return [xla.scatter(x, indices, updates, trace_scalar_function(f), numbers) for f in combiners]


def apply_sorts(x, i):
    dtypes = "float32", "float32", "int32", "int32"
    comparators = (
        lambda a, b, i, j: tf.abs(a) < tf.abs(b),
        lambda a, b, i, j: i > j,
        lambda a, b, i, j: (i < j) | (tf.equal(i, j) & (a > b)),
    )
    return [
        xla.variadic_sort([x, i], 0, trace_scalar_function(less, *dtypes), True)
        for less in comparators
    ]


def assert_same_bits(actual, expected):
    assert_same([x.view(np.int32) for x in actual], [x.view(np.int32) for x in expected])


HIGHER_ORDER = {
    "reduce": make_xla_case(apply_reductions, normal(2, 3, 4), integers(0, 9, 2, 3, 4)),
    "reduce-window-dilated-and-padded": make_xla_case(reduce_windows, normal(3, 6)),
    "select-and-scatter-with-ties": make_xla_case(
        apply_select_and_scatter, normal(3, 5).round(), normal(3, 3)
    ),
    "scatter-drops-out-of-bounds-windows": make_xla_case(
        apply_scatters, normal(3, 4), np.int32([[0, 2, 1, -1, 0], [0, 2, 3, 0, 1]]), normal(5, 2)
    ),
    "sort-in-total-order": make_xla_case(
        lambda x: [xla.sort(x)], SPECIAL_FLOATS, compare=assert_same_bits
    ),
    "key-value-sort": make_xla_case(
        xla.key_value_sort, normal(2, 5), integers(0, 9, 2, 5), modes=DIRECT
    ),
    "sort-by-comparators-is-stable": make_xla_case(
        apply_sorts, normal(11, 2), integers(0, 3, 11, 2)
    ),
}
test_higher_order = table(HIGHER_ORDER)

TILED = messages.OpSharding(
    type=messages.OpSharding.OTHER, tile_assignment_dimensions=[2], tile_assignment_devices=[0, 1]
)
VARIABLE = tf.Variable(normal(3, 4))


def split_and_concat_tiles(x):
    tiles = tf.raw_ops.XlaSplitND(input=x, N=6, num_splits=[2, 3], paddings=[1, 2])
    return tiles, tf.raw_ops.XlaConcatND(inputs=tiles, num_concats=[3, 2], paddings=[2, 0])


def reverse_variable_tiles():
    grid = {"resource": VARIABLE.handle, "paddings": [1, 0]}
    tiles = tf.raw_ops.ReadVariableXlaSplitND(T=tf.float32, N=4, num_splits=[2, 2], **grid)
    tf.raw_ops.AssignVariableXlaConcatND(inputs=tiles[::-1], num_concats=[2, 2], **grid)
    return tiles, VARIABLE.read_value()


def apply_manual_sharding(x, sharding=b""):
    shard = xla.spmd_full_to_shard_shape(x, manual_sharding=sharding)
    return xla.spmd_shard_to_full_shape(shard, manual_sharding=sharding, full_shape=x.shape)


def set_dynamic_size(x, size):
    resized = xla.set_dynamic_dimension_size(x, 1, xla.set_bound(size, 4))
    return (
        resized,
        tf.reduce_sum(resized, 1),
        tf.shape(xla.remove_dynamic_dimension_size(resized, 1)),
    )


DEVICES = {
    "annotation": make_xla_case(lambda x: xla.sharding(x, b""), normal(4)),
    "manual-sharding-on-one-device": make_xla_case(apply_manual_sharding, normal(4), modes=DIRECT),
    "split-and-concat-with-padding": make_xla_case(split_and_concat_tiles, normal(3, 4)),
    "split-unevenly": make_xla_case(
        lambda x: tf.raw_ops.XlaSplitND(input=x, N=2, num_splits=[2]), normal(3), raises="divisible"
    ),
    "variable-tiles": make_xla_case(reverse_variable_tiles, modes=DIRECT),
    "dynamic-size": make_xla_case(set_dynamic_size, normal(2, 4), np.int32(3), modes=DIRECT),
}
test_devices = table(DEVICES)


def test_replica_id_is_zero():
    assert_same(graphlax.convert(lambda: xla.replica_id())(), np.int32(0))


def test_manual_sharding_over_several_devices_is_unsupported():
    converted = graphlax.convert(lambda x: apply_manual_sharding(x, TILED.SerializeToString()))
    with pytest.raises(graphlax.UnsupportedOpError, match=r"tile_assignment_dimensions=\[2\]"):
        converted(normal(4))


def test_removing_a_size_after_an_intermediate_op_is_unsupported():
    def remove_size(x):
        return xla.remove_dynamic_dimension_size(-xla.set_dynamic_dimension_size(x, 0, 2), 0)

    with pytest.raises(graphlax.UnsupportedOpError, match="directly after"):
        graphlax.convert(remove_size)(normal(4))


@tf.autograph.experimental.do_not_convert
def compute_symbolic_gradient(x, n, cotangent):
    function = Defun(x.dtype, tf.int32)(lambda x, n: tf.sin(x) * x * tf.cast(n, x.dtype))
    function.add_to_graph(tf.compat.v1.get_default_graph())
    return tf.raw_ops.SymbolicGradient(
        input=[x, n, cotangent], Tout=[x.dtype, tf.int32], f=function
    )


GRADIENTS = {
    "real": Case(
        compute_symbolic_gradient,
        normal(3),
        np.int32(2),
        normal(3, seed=1),
        modes=["direct", "vmap"],
    ),
}
test_symbolic_gradient = table(GRADIENTS)
