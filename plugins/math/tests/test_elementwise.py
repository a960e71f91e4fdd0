"""Elementwise ops. Those with equal inputs and dtypes share a case, to save compile time."""

import jax
import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.testing import (
    ALL,
    FLOATS,
    INEXACT,
    INTEGERS,
    NUMBERS,
    REALS,
    SIGNED,
    Case,
    integers,
    normal,
    op,
    table,
    uniform,
)

f32, i32, c64 = np.float32, np.int32, np.complex64
raw, nan, inf = tf.raw_ops, np.nan, np.inf
DIRECT = ["direct"]
EDGE_VALUES = f32([nan, inf, -inf, 0.0, -0.0, 1, -1, 0.5, -2.5, 3])
X, Y = 3 * normal(2, 1, 3), uniform(1, 4, 4, 1)
Z = (normal(5) + 1j * normal(5, seed=1)).astype(c64)


def make_multi_op_case(op_names, *args, input_names="xy", **options):
    def apply_ops(*tensors):
        inputs = dict(zip(input_names, tensors, strict=False))
        return [getattr(raw, name)(**inputs) for name in op_names.split()]

    return Case(tf.autograph.experimental.do_not_convert(apply_ops), *args, **options)


def assert_same_bits(actual, expected):
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert actual_array.tobytes() == expected_array.tobytes(), (actual_array, expected_array)


EXPONENTIAL = "Exp Expm1 Log Log1p Sqrt Rsqrt Sigmoid Tanh Inv Reciprocal Square Neg Sign"
TRIGONOMETRIC = "Sin Cos Tan Sinh Cosh Asin Acos Atan Asinh Atanh"
ROUNDING = "Ceil Floor Round IsFinite IsInf IsNan"
GRADIENTS = "InvGrad ReciprocalGrad RsqrtGrad SigmoidGrad SqrtGrad TanhGrad"

test_unary = table(
    {
        "exponential": make_multi_op_case(EXPONENTIAL, uniform(0.1, 3, 2, 3), dtypes=INEXACT),
        "trigonometric": make_multi_op_case(TRIGONOMETRIC, uniform(-0.9, 0.9, 5), dtypes=INEXACT),
        "acosh": op("Acosh", x=uniform(1.1, 5, 4), dtypes=INEXACT),
        "rounding": make_multi_op_case(ROUNDING, X, dtypes=FLOATS),
        "halves-round-to-even": make_multi_op_case("Round Rint", f32([0.5, 1.5, 2.5, -0.5, -3.5])),
        "integers": make_multi_op_case(
            "Abs Neg Sign Square", i32([-(2**31), -100, 0, 13]), dtypes=SIGNED
        ),
        "round-keeps-integers": op("Round", x=i32([-3, 2**30 + 1]), modes=DIRECT),
        "squares-wrap": Case(
            lambda x: [abs(x * x), tf.square(x) < 0, tf.maximum(tf.square(x), 0)],
            np.int8([13, 100]),
            modes=DIRECT,
        ),
        "gradients-of-large-arguments": make_multi_op_case(
            "Asinh Acosh", f32([1e20, 3e30]), modes=["grad"]
        ),
        "expm1-gradient-does-not-cancel": op("Expm1", x=f32([-20, -21]), modes=["grad"]),
        "abs-gradient-is-zero-at-zero": op("Abs", x=f32([-2, 0, 3]), dtypes=FLOATS),
        "edge-values": make_multi_op_case(
            f"{EXPONENTIAL} {TRIGONOMETRIC} {ROUNDING}", EDGE_VALUES, modes=DIRECT
        ),
        "signed-zeros": make_multi_op_case(
            "Sign Neg Abs Round Ceil Sqrt", f32([0.0, -0.0]), modes=DIRECT, compare=assert_same_bits
        ),
        "complex-parts": make_multi_op_case("Real Imag Angle Conj", Z, input_names=["input"]),
        "complex-abs-does-not-overflow": op("ComplexAbs", x=c64([3 + 4j, 3e30 + 4e30j, 0])),
        "complex-sign-of-zero": op("Sign", x=c64([0, 3 - 4j]), modes=DIRECT),
        "gradient-ops": make_multi_op_case(
            GRADIENTS, Y, normal(4, 1), input_names=["y", "dy"], dtypes=INEXACT
        ),
    }
)

PAIRS = EDGE_VALUES[:, None], EDGE_VALUES
TIES = f32([0, 1, 2, -1]), f32([0, 2, 2, -3])
ZEROS = f32([0, 0, 2, 3]), f32([0, 2, 0, 4])
EXPONENTS = (-1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4)

test_arithmetic = table(
    {
        "add-sub-mul": make_multi_op_case("AddV2 Sub Mul", X, Y, dtypes=NUMBERS),
        "add-v1": op("Add", x=X, y=f32(2)),
        "empty-operand": op("Mul", x=normal(0, 1), y=normal(3), modes=DIRECT),
        "incompatible-shapes": op("AddV2", x=normal(2), y=normal(3), raises="Incompatible shapes"),
        "extremes": make_multi_op_case("Maximum Minimum", X, Y, dtypes=REALS),
        "ties-send-the-gradient-to-x": make_multi_op_case("Maximum Minimum", *TIES, modes=["grad"]),
        "squared-difference": op("SquaredDifference", x=X, y=Y, dtypes=NUMBERS),
        "atan2": op("Atan2", y=X, x=-Y, dtypes=FLOATS),
        "complex": op("Complex", real=X, imag=Y),
        "next-after": make_multi_op_case(
            "NextAfter", X, Y, input_names=["x1", "x2"], modes=DIRECT, compare=assert_same_bits
        ),
        "safe-products": make_multi_op_case(
            "MulNoNan DivNoNan Xdivy Xlogy Xlog1py", X, Y, dtypes=INEXACT
        ),
        "safe-products-at-zero": make_multi_op_case("MulNoNan DivNoNan", *ZEROS, modes=["grad"]),
        "safe-logarithms-at-zero": make_multi_op_case(
            "Xdivy Xlogy Xlog1py", f32([0, 0]), f32([1, 2]), modes=["grad"]
        ),
        "edge-values": make_multi_op_case(
            "Maximum Minimum MulNoNan DivNoNan Xdivy Xlogy Xlog1py Pow", *PAIRS, modes=DIRECT
        ),
        "add-n": op("AddN", inputs=[X, 2 * X, -X], dtypes=NUMBERS),
        "add-n-does-not-broadcast": op("AddN", inputs=[normal(1), normal(3)], raises="same size"),
        "accumulate": Case(lambda x: raw.AccumulateNV2(inputs=[x, x, x], shape=[4, 1]), Y),
        "clip": op(
            "ClipByValue",
            t=f32([-3, -1, 0, 2, 5]),
            clip_value_min=f32(-1),
            clip_value_max=f32([2, 2, 1, 2, 4]),
            dtypes=REALS,
        ),
        "clip-nan-and-crossed-bounds": op(
            "ClipByValue",
            t=f32([nan, 2, -1, 2]),
            clip_value_min=f32([0, nan, 0, 1]),
            clip_value_max=f32([1, 1, nan, 0]),
            modes=["direct", "grad"],
        ),
        "clip-does-not-broadcast": op(
            "ClipByValue", t=X, clip_value_min=normal(3), clip_value_max=f32(9), raises="scalar"
        ),
        "pow": op("Pow", x=Y, y=X / 3, dtypes=INEXACT),
        "pow-of-a-negative-base": op("Pow", x=f32([-2, 0, 3]), y=f32([3, 2, 0]), modes=["grad"]),
        "pow-constant-exponents": Case(lambda x: [x**n for n in EXPONENTS], Y, dtypes=FLOATS),
        "pow-constant-exponents-of-edge-values": Case(
            lambda x: [x**n for n in EXPONENTS], EDGE_VALUES, modes=DIRECT
        ),
        "pow-of-complex-zero": op(
            "Pow", x=c64([0, 2j, 0, 0, 0]), y=c64([2, 0, 0, 2 + 1j, -1]), modes=DIRECT
        ),
        "pow-wraps": op("Pow", x=i32([3, -2, 0, 7]), y=i32([100, 5, 0, 2]), dtypes=[np.int8]),
        "pow-constant-integer-exponents": Case(
            lambda x: [x**3, x ** [0, 9]], i32([-3, 2]), modes=DIRECT
        ),
        "pow-negative-integer": op("Pow", x=i32([2]), y=i32([-1]), raises="negative integer"),
    }
)

DIVIDENDS, DIVISORS = i32([[7], [-7], [6], [0]]), i32([2, -2, 3, -1])
DIVISIONS = "Div FloorDiv FloorMod TruncateDiv"

test_division = table(
    {
        "floats": make_multi_op_case(f"{DIVISIONS} RealDiv", X, -Y, dtypes=[np.float64]),
        "integers": make_multi_op_case(DIVISIONS, DIVIDENDS, DIVISORS, dtypes=REALS),
        "complex": make_multi_op_case("Div RealDiv", Z, Z[::-1], modes=DIRECT),
        "remainders": make_multi_op_case("Mod TruncateMod", DIVIDENDS, DIVISORS, dtypes=REALS),
        "floor-of-the-rounded-quotient": op("FloorDiv", x=f32(1), y=f32(0.1), modes=DIRECT),
        "int-min-by-minus-one": make_multi_op_case(
            f"{DIVISIONS} Mod", i32([-(2**31)]), i32([-1]), modes=DIRECT
        ),
        "edge-values": make_multi_op_case(f"{DIVISIONS} Mod", *PAIRS, modes=DIRECT),
        "empty-dividend-by-zero": op("FloorDiv", x=i32([]), y=i32(0), modes=DIRECT),
        "quotient-by-zero": op("FloorDiv", x=i32([1, 2]), y=i32([1, 0]), raises="by zero"),
        "remainder-by-zero": op("Mod", x=i32([1, 2]), y=i32(0), raises="by zero"),
    }
)

COMPARISONS = "Less LessEqual Greater GreaterEqual"
FLAGS = np.array([True, False, True])
BITS = i32([[-128], [-5], [0], [77]])

test_logic = table(
    {
        "ordering-comparisons": make_multi_op_case(
            COMPARISONS, integers(-2, 3, 3, 1), integers(-2, 3, 4), dtypes=REALS
        ),
        "equality": make_multi_op_case(
            "Equal NotEqual", integers(-2, 3, 3, 1), integers(-2, 3, 4), dtypes=ALL
        ),
        "edge-values": make_multi_op_case(f"{COMPARISONS} Equal NotEqual", *PAIRS, modes=DIRECT),
        "incompatible-shapes-compare-unequal": Case(
            lambda x, y: [
                compare(x=x, y=y, incompatible_shape_error=False)
                for compare in (raw.Equal, raw.NotEqual)
            ],
            normal(2),
            normal(3),
            modes=DIRECT,
        ),
        "incompatible-shapes-raise": op("Equal", x=normal(2), y=normal(3), raises=True),
        "approximate": Case(
            lambda x, y: raw.ApproximateEqual(x=x, y=y, tolerance=0.5),
            f32([1, 1, nan]),
            f32([1.5, 2, 1]),
        ),
        "logical-and-or": make_multi_op_case("LogicalAnd LogicalOr", FLAGS[:, None], FLAGS),
        "not": op("LogicalNot", x=FLAGS),
        "bitwise": make_multi_op_case(
            "BitwiseAnd BitwiseOr BitwiseXor", BITS, i32([6, -3]), dtypes=INTEGERS
        ),
        "bit-counts": make_multi_op_case("Invert PopulationCount", BITS, dtypes=INTEGERS),
        "shifts-clamp": make_multi_op_case(
            "LeftShift RightShift", BITS, i32([-1, 3, 31, 99]), dtypes=INTEGERS
        ),
        "select-rows": op("Select", condition=FLAGS, x=normal(3, 3), y=normal(3, 3, seed=1)),
        "select-by-scalar": op("Select", condition=np.False_, x=X, y=-X, modes=DIRECT),
        "select-elements": op("Select", condition=X > 0, x=X, y=-X, modes=DIRECT),
        "select-columns": op("Select", condition=FLAGS, x=X, y=-X, raises="rows"),
        "select-broadcasts": op("SelectV2", condition=FLAGS, t=Y, e=f32(2)),
        "select-every-dtype": Case(lambda x, y: tf.where(FLAGS, x, y), X, Y, dtypes=ALL, modes=[]),
    }
)


def make_cast_function(dtypes, **attributes):
    return lambda x: [raw.Cast(x=x, DstT=dtype, **attributes) for dtype in dtypes]


OVERFLOWS = f32([nan, inf, -inf, 3e9, -3e9, 300.7, -1.5, 7e4, 1e19, 5e9])
ALMOST_TWO = np.float64([1.99999999999, 1.999999, -1.999, nan, inf, 65535])

test_cast = table(
    {
        "from-float": Case(make_cast_function(ALL), uniform(0, 100, 4), dtypes=FLOATS),
        "from-integer": Case(make_cast_function(ALL), i32([0, -1, 300, 60000]), modes=DIRECT),
        "from-bool": Case(make_cast_function(ALL), FLAGS, modes=DIRECT),
        "from-complex": Case(make_cast_function(ALL), c64([1j, 0, 2.5 - 1j]), modes=DIRECT),
        "overflow": Case(
            make_cast_function([*SIGNED, np.uint8, np.uint16]), OVERFLOWS, modes=DIRECT
        ),
        "overflow-of-long-tensors": Case(
            make_cast_function([*SIGNED, np.uint8]), np.tile(OVERFLOWS, (3, 3)), modes=DIRECT
        ),
        "negative-to-unsigned": Case(make_cast_function(INTEGERS), f32([-1.5, -100]), modes=DIRECT),
        "truncate-double": Case(
            make_cast_function(FLOATS, Truncate=True),
            ALMOST_TWO,
            modes=DIRECT,
            compare=assert_same_bits,
        ),
        "truncate-single": Case(
            make_cast_function(FLOATS, Truncate=True),
            f32(ALMOST_TWO),
            modes=DIRECT,
            compare=assert_same_bits,
        ),
        "truncate-complex": Case(
            make_cast_function([c64], Truncate=True),
            ALMOST_TWO[:3] * (1 + 1j),
            modes=DIRECT,
            compare=assert_same_bits,
        ),
    }
)


def sum_masked_poles(x):
    functions = tf.sqrt, tf.math.rsqrt, tf.math.reciprocal
    return sum(tf.where(x > 0, apply_ops(x), 0) for apply_ops in functions)


POLES = np.float32([0, -1, 2])
test_poles = table(
    {
        "masked-pole-has-a-finite-gradient": Case(sum_masked_poles, POLES),
        "masked-pole-in-gradient-ops": Case(
            lambda x: tf.gradients(sum_masked_poles(x), x, [x + 2]), POLES, modes=DIRECT
        ),
        "an-unmasked-pole-is-infinite": op("Sqrt", x=np.float32([0, 4]), modes=["grad"]),
    }
)


def test_equal_raises_for_distinct_symbolic_dimensions():
    equal = jax.jit(graphlax.convert(lambda x, y: x == y))
    vectors = [jax.ShapeDtypeStruct([n], np.float32) for n in jax.export.symbolic_shape("m, n")]
    with pytest.raises(graphlax.Error):
        jax.export.export(equal)(*vectors)
