import numpy as np
import tensorflow as tf

from graphlax.testing import Case, normal, op, table, uniform

X = normal(5, 3) * 2
LOW, HIGH = np.float32(-1.5), np.float32(2)
LOWS, HIGHS = np.float32([-1, 0, 0.5]), np.float32([2, 0, 3])
RANGE = {"input_min": LOW, "input_max": HIGH}
CHANNEL_RANGES = {"input_min": LOWS, "input_max": HIGHS + 1, "axis": 1}
SYMMETRIC_BOUNDS = uniform(0.1, 9, 200)
DIRECT = ["direct"]


def make_round_trip_function(mode, dtypes, **options):
    def quantize_and_dequantize_input(x, low, high):
        results = []
        for dtype in dtypes:
            levels, *bounds = tf.raw_ops.QuantizeV2(
                input=x, min_range=low, max_range=high, T=dtype, mode=mode, **options
            )
            restored = tf.quantization.dequantize(levels, *bounds, mode=mode, **options)
            results.append([restored, *bounds])
        return results

    return quantize_and_dequantize_input


CASES = {
    "fake-quant": op("FakeQuantWithMinMaxArgs", inputs=X, min=-2, max=2, num_bits=4),
    "fake-quant-vars": op(
        "FakeQuantWithMinMaxVars", inputs=X, min=LOW, max=HIGH, narrow_range=True
    ),
    "fake-quant-channels": op("FakeQuantWithMinMaxVarsPerChannel", inputs=X, min=LOWS, max=HIGHS),
    "fake-quant-zero-point-tie-breaking": op(
        "FakeQuantWithMinMaxVarsPerChannel",
        inputs=SYMMETRIC_BOUNDS * 2,
        min=-SYMMETRIC_BOUNDS,
        max=SYMMETRIC_BOUNDS,
        modes=DIRECT,
    ),
    "fake-quant-empty-range": op("FakeQuantWithMinMaxArgs", inputs=X, min=1, max=1, raises="min"),
    "fake-quant-gradient": op(
        "FakeQuantWithMinMaxArgsGradient", gradients=X + 1, inputs=X, min=-1, max=2, modes=DIRECT
    ),
    "fake-quant-vars-gradient": op(
        "FakeQuantWithMinMaxVarsGradient", gradients=X + 1, inputs=X, min=LOW, max=HIGH
    ),
    "fake-quant-channels-gradient": op(
        "FakeQuantWithMinMaxVarsPerChannelGradient",
        gradients=X + 1,
        inputs=X,
        min=LOWS,
        max=HIGHS,
        modes=DIRECT,
    ),
    "round-trip-infers-range": op("QuantizeAndDequantizeV2", input=X, **RANGE, dtypes=["float64"]),
    "round-trip-infers-range-per-channel": op(
        "QuantizeAndDequantizeV2", input=X, **CHANNEL_RANGES, round_mode="HALF_UP", modes=DIRECT
    ),
    "round-trip-run-time-bits": op(
        "QuantizeAndDequantizeV3", input=X, **RANGE, num_bits=np.int32(3), signed_input=False
    ),
    "round-trip-masks-gradient": op(
        "QuantizeAndDequantizeV4", input=X, **RANGE, range_given=True, narrow_range=True
    ),
    "round-trip-by-channel": op(
        "QuantizeAndDequantizeV3", input=X, **CHANNEL_RANGES, num_bits=5, modes=DIRECT
    ),
    "round-trip-reversed-range": op(
        "QuantizeAndDequantizeV4",
        input=X,
        input_min=HIGH,
        input_max=LOW,
        range_given=True,
        raises="input_min must not exceed",
    ),
    "round-trip-gradient": op(
        "QuantizeAndDequantizeV4Grad", gradients=X + 1, input=X, **CHANNEL_RANGES, modes=DIRECT
    ),
    "min-combined": Case(
        make_round_trip_function("MIN_COMBINED", [tf.quint8, tf.qint8, tf.qint16]), X, LOW, HIGH
    ),
    "min-first": Case(
        make_round_trip_function("MIN_FIRST", [tf.quint8, tf.qint8]), X, LOW, HIGH, modes=DIRECT
    ),
    "scaled": Case(
        make_round_trip_function("SCALED", [tf.quint8, tf.qint8]), X, LOW, HIGH, modes=DIRECT
    ),
    "scaled-by-channel": Case(
        make_round_trip_function("SCALED", [tf.qint8], axis=1, narrow_range=True),
        X,
        LOWS,
        HIGHS,
        modes=DIRECT,
    ),
    "one-channel-has-scalar-bounds": Case(
        make_round_trip_function("SCALED", [tf.qint8], axis=1),
        X[:, :1],
        LOWS[:1],
        HIGHS[:1],
        modes=DIRECT,
    ),
}
test_matches_tensorflow = table(CASES)
