import os

import jax
import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.testing import Case, const, table

IS_EXHAUSTIVE = os.environ.get("GRAPHLAX_EXHAUSTIVE") == "1"
QUANTIZED_DTYPES = {tf.uint8: tf.quint8, tf.int8: tf.qint8, tf.int32: tf.qint32}
RNG = np.random.default_rng(0)
RANGE, OTHER_RANGE = np.float32([-1.3, 2.9]), np.float32([-0.41, 0.37])
# The zero point of the first is below 0, and that of the second is above 255.
POSITIVE_RANGE, NEGATIVE_RANGE = np.float32([0.7, 2.1]), np.float32([-3.1, -0.6])
ZERO_RANGE, WIDE_RANGE = np.float32([0, 0]), np.float32([-9.1, 17.3])
ACCUMULATOR_RANGE = np.float32([-104731.7, 104731.7])


def sample_levels(*shape, dtype=np.uint8):
    return RNG.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def sample_sums(*shape):
    return RNG.integers(-90_000, 150_000, shape, np.int32)


def assert_identical(actual, expected):
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(x, y, strict=True)


def assert_within_one_level(actual, expected):
    """TensorFlow's variance and `rsqrt` depend on the processor in their last bits."""
    assert (actual[0].dtype, actual[0].shape) == (expected[0].dtype, expected[0].shape)
    errors = np.abs(actual[0].astype(int) - expected[0])
    assert errors.max() <= 1
    assert errors.mean() < 0.01
    np.testing.assert_allclose(actual[1:], expected[1:], rtol=1e-5)


def make_case(name, *inputs, raises=False, compare=assert_identical, modes=None, **attributes):
    """Return a case for the op `name`. Integer arrays among `inputs` become quantized tensors."""
    leaves, structure = jax.tree.flatten(inputs)

    def run_op(*args):
        tensors = (
            tf.bitcast(x, QUANTIZED_DTYPES[x.dtype]) if x.dtype.is_integer else x for x in args
        )
        values = [x.value if isinstance(x, const) else next(tensors) for x in leaves]
        return tf.nest.flatten(
            getattr(tf.raw_ops, name).__wrapped__(*structure.unflatten(values), **attributes)
        )

    arrays = [x for x in leaves if not isinstance(x, const)]
    modes = modes or ["direct", "vmap", "export"]
    case = Case(run_op, *arrays, raises=raises, compare=compare, modes=modes)
    case.op = name
    return case


def make_binary_case(name, x_shape, y_shape, x_range=RANGE, y_range=OTHER_RANGE, **options):
    dtype = options.pop("dtype", np.uint8)
    x, y = sample_levels(*x_shape, dtype=dtype), sample_levels(*y_shape, dtype=dtype)
    return make_case(f"Quantized{name}", x, y, *x_range, *y_range, **options)


def make_conv_case(shape, filter_shape, stride, padding, *ranges, **options):
    options = {"strides": [1, stride, stride, 1], "padding": padding} | options
    return make_binary_case("Conv2D", shape, filter_shape, *ranges, **options)


def make_bias_case(*arguments, **options):
    return make_binary_case("BiasAdd", *arguments, out_type=tf.qint32, **options)


def make_relu_x_case():
    """TensorFlow has no kernel for QuantizedReluX, so the reference is QuantizedRelu6."""
    levels = sample_levels(9, 7)
    case = make_case("QuantizedReluX", levels, const(6.0), *WIDE_RANGE)
    case.reference = make_case("QuantizedRelu6", levels, *WIDE_RANGE).function
    return case


def make_pool_case(name, size, stride, padding, **options):
    options = {"ksize": [1, *size], "strides": [1, *stride], "padding": padding} | options
    return make_case(f"Quantized{name}Pool", sample_levels(2, 7, 8, 6), *RANGE, **options)


def make_requantize_case(input_range, output_range, **options):
    inputs = sample_sums(9, 50), *input_range, *output_range
    return make_case("Requantize", *inputs, out_type=tf.quint8, **options)


def make_concat_case(axis, shapes, ranges, dtype=np.uint8, **options):
    values = [sample_levels(*shape, dtype=dtype) for shape in shapes]
    bounds = map(list, zip(*ranges, strict=True))
    return make_case("QuantizedConcat", const(axis), values, *bounds, **options)


def make_reshape_case(shape, new_shape, **options):
    return make_case("QuantizedReshape", sample_levels(*shape), const(new_shape), *RANGE, **options)


def make_resize_case(size, dtype=np.uint8, **options):
    images = sample_levels(2, 5, 7, 3, dtype=np.int32 if dtype == np.float32 else dtype)
    return make_case(
        "QuantizedResizeBilinear", images.astype(dtype), const(size), *RANGE, **options
    )


def make_batch_norm_case(is_scaled, input_range=RANGE, channel_count=5, **options):
    inputs = [sample_levels(2, 3, 4, 5), *input_range]
    for value_range in OTHER_RANGE, POSITIVE_RANGE, WIDE_RANGE, RANGE:
        inputs += [sample_levels(channel_count), *value_range]
    options |= {"variance_epsilon": 1e-3, "scale_after_normalization": is_scaled}
    name = "QuantizedBatchNormWithGlobalNormalization"
    return make_case(name, *inputs, out_type=tf.qint32, **options)


def make_instance_norm_case(input_range=RANGE, **options):
    inputs = sample_levels(2, 9, 7, 5), *input_range
    return make_case("QuantizedInstanceNorm", *inputs, compare=assert_within_one_level, **options)


IMAGES, FILTER = (2, 8, 11, 3), (3, 2, 3, 4)
CASES = {
    "matmul": make_binary_case("MatMul", (3, 5), (5, 4)),
    "matmul-transposed": make_binary_case(
        "MatMul", (5, 3), (4, 5), POSITIVE_RANGE, NEGATIVE_RANGE, transpose_a=True, transpose_b=True
    ),
    "matmul-sum-exceeds-float32-precision": make_case(
        "QuantizedMatMul",
        sample_levels(3, 2501) // 64,
        sample_levels(2501, 4) // 64,
        *RANGE,
        *RANGE,
    ),
    "matmul-wraps": make_binary_case("MatMul", (3, 9), (9, 2), *np.float32([[900, 901]] * 2)),
    "matmul-empty-range": make_binary_case("MatMul", (3, 5), (5, 4), ZERO_RANGE, raises="max_a"),
    "matmul-shape-mismatch": make_binary_case("MatMul", (3, 5), (4, 4), raises="inner"),
    "conv-same": make_conv_case(IMAGES, FILTER, 1, "SAME"),
    "conv-same-strided": make_conv_case(IMAGES, FILTER, 2, "SAME"),
    "conv-valid": make_conv_case(IMAGES, FILTER, 2, "VALID"),
    "conv-valid-is-centered": make_conv_case(IMAGES, FILTER, 6, "VALID"),
    "conv-same-is-centered": make_conv_case(IMAGES, (1, 1, 3, 4), 4, "SAME"),
    "conv-negative-zero-point": make_conv_case(IMAGES, FILTER, 2, "SAME", POSITIVE_RANGE),
    "conv-large-zero-point": make_conv_case(IMAGES, FILTER, 1, "SAME", NEGATIVE_RANGE),
    "conv-empty-range": make_conv_case(IMAGES, FILTER, 1, "SAME", ZERO_RANGE),
    "conv-many-channels": make_conv_case((2, 3, 4, 250), (3, 3, 250, 2), 1, "SAME"),
    "conv-channel-mismatch": make_conv_case(IMAGES, (3, 3, 2, 4), 1, "SAME", raises="filter"),
    "conv-unequal-strides": make_conv_case(
        IMAGES, FILTER, 1, "SAME", strides=[1, 1, 2, 1], raises="strides"
    ),
    "conv-dilated": make_conv_case(
        IMAGES, FILTER, 1, "SAME", dilations=[1, 2, 2, 1], raises="dilations"
    ),
    "conv-empty-batch": make_conv_case((0, 8, 8, 3), FILTER, 1, "SAME", raises="non-empty"),
    "bias-add": make_bias_case((9, 3, 7), (7,)),
    "bias-add-signed": make_bias_case((9, 7), (7,), dtype=np.int8),
    "bias-add-empty-ranges": make_bias_case((3, 4), (4,), ZERO_RANGE, ZERO_RANGE),
    "bias-add-shape-mismatch": make_bias_case((3, 4), (3,), raises="last dimension"),
    "add": make_binary_case("Add", (9, 7), (9, 7)),
    "add-vector": make_binary_case("Add", (1, 7), (2, 3, 7)),
    "add-scalar": make_binary_case("Add", (9, 7), ()),
    "add-two-scalars": make_binary_case("Add", (1,), (1, 1)),
    "add-inner-broadcast": make_binary_case("Add", (2, 1, 3), (2, 4, 3), raises="leading axes"),
    "add-empty-range": make_binary_case("Add", (3,), (3,), RANGE, ZERO_RANGE, raises="max_y"),
    "add-empty": make_binary_case("Add", (0, 3), (3,), raises="non-empty"),
    "mul": make_binary_case("Mul", (2, 3, 7), (3, 7), POSITIVE_RANGE),
    "mul-shape-mismatch": make_binary_case("Mul", (3,), (4,), raises="shapes"),
    "relu": make_case("QuantizedRelu", sample_levels(9, 7), *RANGE),
    "relu-32-bit": make_case("QuantizedRelu", sample_sums(50), *RANGE, out_type=tf.qint32),
    "relu6-large-levels": make_case(
        "QuantizedRelu6", sample_levels(99, dtype=np.int32), *WIDE_RANGE, out_type=tf.qint32
    ),
    "relu-vector-bound": make_case(
        "QuantizedRelu", sample_levels(3), RANGE, RANGE[1], raises="min_features"
    ),
    "relu6": make_case("QuantizedRelu6", sample_levels(9, 7), *WIDE_RANGE),
    "relu-x": make_relu_x_case(),
    "max-pool": make_pool_case("Max", (3, 2, 1), (2, 3, 1), "SAME"),
    "max-pool-channels": make_pool_case("Max", (1, 1, 3), (1, 1, 3), "VALID"),
    "avg-pool-same": make_pool_case("Avg", (3, 4, 1), (2, 1, 1), "SAME"),
    "avg-pool-valid": make_pool_case("Avg", (3, 2, 1), (3, 4, 1), "VALID"),
    "avg-pool-channels": make_pool_case("Avg", (1, 1, 3), (1, 1, 3), "VALID", raises="channels"),
    "pool-window-too-large": make_pool_case(
        "Max", (9, 9, 1), (1, 1, 1), "VALID", raises="negative"
    ),
    "range": make_case("RequantizationRange", sample_sums(3, 5), *ACCUMULATOR_RANGE),
    "range-includes-zero": make_case("RequantizationRange", sample_sums(5), *POSITIVE_RANGE),
    "range-of-empty-tensor": make_case("RequantizationRange", sample_sums(0), *RANGE),
    "requantize": make_requantize_case(ACCUMULATOR_RANGE, RANGE),
    "requantize-asymmetric": make_requantize_case(OTHER_RANGE, RANGE),
    "requantize-empty-range": make_requantize_case(ACCUMULATOR_RANGE, ZERO_RANGE),
    "requantize-negative-range": make_requantize_case(ACCUMULATOR_RANGE, NEGATIVE_RANGE),
    "requantize-positive-min": make_requantize_case(RANGE, POSITIVE_RANGE, raises="<= 0"),
    "shrink-range-large-levels": make_case(
        "QuantizeDownAndShrinkRange",
        sample_levels(99_999, dtype=np.int32),
        *RANGE,
        out_type=tf.quint8,
    ),
    "range-large-levels": make_case(
        "RequantizationRange", np.int32([-(2**24) - 1, 2**25 + 2]), *ACCUMULATOR_RANGE
    ),
    "shrink-range": make_case(
        "QuantizeDownAndShrinkRange", sample_sums(9, 50), *ACCUMULATOR_RANGE, out_type=tf.quint8
    ),
    "concat": make_concat_case(1, [(9, 2), (9, 7), (9, 3)], [RANGE, OTHER_RANGE, POSITIVE_RANGE]),
    "concat-32-bit": make_concat_case(0, [(9,), (7,)], [POSITIVE_RANGE, RANGE], np.int32),
    "concat-empty-operand": make_concat_case(0, [(0, 3), (7, 3)], [OTHER_RANGE, RANGE]),
    "concat-negative-axis": make_concat_case(-1, [(2,), (2,)], [RANGE] * 2, raises="concat_dim"),
    "concat-shape-mismatch": make_concat_case(0, [(2, 2), (2, 3)], [RANGE] * 2, raises="shapes"),
    "reshape": make_reshape_case((4, 2, 3), [-1, 6]),
    "reshape-empty": make_reshape_case((0, 6), [0, -1, 2]),
    "reshape-size-mismatch": make_reshape_case((4, 3), [5, -1], raises="12 elements"),
    "resize": make_resize_case([11, 4]),
    "resize-align-corners": make_resize_case([1, 17], align_corners=True),
    "resize-half-pixel-centers": make_resize_case([13, 3], half_pixel_centers=True),
    "resize-32-bit": make_resize_case([9, 10], np.int32),
    "resize-float": make_resize_case([9, 10], np.float32, half_pixel_centers=True),
    "resize-zero-size": make_resize_case([0, 3], raises="positive"),
    "batch-norm": make_batch_norm_case(False),
    "batch-norm-scaled": make_batch_norm_case(True),
    "batch-norm-wraps": make_batch_norm_case(True, WIDE_RANGE * 100),
    "batch-norm-channel-mismatch": make_batch_norm_case(True, channel_count=4, raises="channels"),
    "instance-norm": make_instance_norm_case(),
    "instance-norm-given-range": make_instance_norm_case(
        output_range_given=True, given_y_min=-1, given_y_max=0.5, min_separation=2
    ),
    "instance-norm-empty-range": make_instance_norm_case(ZERO_RANGE, raises="x_max"),
}
# The shortened run has only the first case of each op.
FIRST_CASE_NAMES = {case.op: name for name, case in reversed(CASES.items())}.values()
test_matches_tensorflow = table(
    {name: case for name, case in CASES.items() if IS_EXHAUSTIVE or name in FIRST_CASE_NAMES}
)


@pytest.mark.parametrize("dtype", [np.int8, np.int32])
def test_dequantize_preserves_small_signed_levels(dtype):
    levels = np.arange(-100, 100, dtype=dtype)
    make_case("Dequantize", levels, *ACCUMULATOR_RANGE, mode="MIN_FIRST", modes=["direct"]).check()


def sample_range(rng):
    return np.float32([-rng.random(), rng.random()]) * np.float32(10 ** rng.uniform(-2, 2))


RANDOM_RANGE_CASES = ["bias-add", "requantize"]
if IS_EXHAUSTIVE:
    RANDOM_RANGE_CASES += ["matmul", "conv-same", "add", "add-scalar", "mul", "relu6", "range"]
    RANDOM_RANGE_CASES += ["concat", "bias-add-signed", "relu-32-bit", "shrink-range"]
    RANDOM_RANGE_CASES += ["shrink-range-large-levels", "range-large-levels", "relu6-large-levels"]


@pytest.mark.usefixtures("llvm_optimizations")
@pytest.mark.parametrize("name", RANDOM_RANGE_CASES)
def test_rounding_matches_for_random_ranges(name):
    case, rng = CASES[name], np.random.default_rng(1)
    function = graphlax.convert(tf.function(case.function, autograph=False))
    levels = [x for x in case.args if x.dtype != np.float32]
    range_count = (len(case.args) - len(levels)) // 2
    compiled = jax.jit(function)
    for _ in range(500 if IS_EXHAUSTIVE else 50):
        ranges = np.stack([sample_range(rng) for _ in range(range_count)])
        args = *levels, *(ranges.T if name == "concat" else ranges).ravel()
        expected = [x.numpy() for x in case.function(*map(tf.constant, args))]
        assert_identical(compiled(*args), expected)


def test_dtype_without_a_tensorflow_kernel_is_rejected():
    case = make_binary_case("MatMul", (2, 2), (2, 2), dtype=np.int8)
    with pytest.raises(graphlax.UnsupportedOpError, match="a must be stored as uint8, got int8"):
        graphlax.convert(tf.function(case.function, autograph=False))(*case.args)
