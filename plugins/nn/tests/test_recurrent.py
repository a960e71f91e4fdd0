import numpy as np

from graphlax.testing import normal, op, table, uniform

STEP_COUNT, BATCH_SIZE, INPUT_SIZE, CELL_SIZE = 4, 2, 3, 5
STEP_OUTPUTS = "i", "cs", "f", "o", "ci", "co"
DIRECT = {"modes": ["direct"]}


def make_named_arrays(shape, *names):
    return {name: uniform(-1, 1, *shape, seed=sum(name.encode())) for name in names}


def make_lstm_case(name, *time_shape, **options):
    weights = make_named_arrays([CELL_SIZE], "wci", "wcf", "wco")
    weights |= {"w": normal(INPUT_SIZE + CELL_SIZE, 4 * CELL_SIZE), "b": normal(4 * CELL_SIZE)}
    inputs = {"x": normal(*time_shape, BATCH_SIZE, INPUT_SIZE)} | make_named_arrays(
        [BATCH_SIZE, CELL_SIZE], "cs_prev", "h_prev"
    )
    if "Grad" in name:
        saved = (*STEP_OUTPUTS, "h") if time_shape else STEP_OUTPUTS
        inputs |= make_named_arrays(
            [*time_shape, BATCH_SIZE, CELL_SIZE], *saved, "cs_grad", "h_grad"
        )
    if time_shape:
        inputs["seq_len_max"] = np.int64(STEP_COUNT)
    return op(name, **inputs | weights | options)


def make_gru_case(name, **options):
    weights = {
        "w_ru": normal(INPUT_SIZE + CELL_SIZE, 2 * CELL_SIZE),
        "w_c": normal(INPUT_SIZE + CELL_SIZE, CELL_SIZE),
    }
    weights |= {"b_ru": normal(2 * CELL_SIZE), "b_c": normal(CELL_SIZE)}
    inputs = {"x": normal(BATCH_SIZE, INPUT_SIZE), "h_prev": normal(BATCH_SIZE, CELL_SIZE)}
    return op(name, **inputs | weights | options)


def assert_same_states(actual, expected):
    """Compare only `cs` and `h`. TensorFlow leaves the gates uninitialized after `seq_len_max`."""
    for index in 1, 6:
        np.testing.assert_allclose(actual[index], expected[index], atol=1e-5)


CASES = {
    "lstm-cell": make_lstm_case("LSTMBlockCell", dtypes=[np.float16]),
    "lstm-cell-peepholes-and-clip": make_lstm_case(
        "LSTMBlockCell", use_peephole=True, cell_clip=0.3, forget_bias=0.5, **DIRECT
    ),
    "lstm-cell-gradient": make_lstm_case("LSTMBlockCellGrad", use_peephole=True),
    "lstm-cell-weight-shape-mismatch": make_lstm_case(
        "LSTMBlockCell", w=normal(4, 20), raises="w must"
    ),
    "block": make_lstm_case("BlockLSTM", STEP_COUNT, use_peephole=True, cell_clip=0.5),
    "block-v2": make_lstm_case("BlockLSTMV2", STEP_COUNT, **DIRECT),
    "block-short-seq-len-max": make_lstm_case(
        "BlockLSTM", STEP_COUNT, seq_len_max=np.int64(2), compare=assert_same_states, **DIRECT
    ),
    "block-gradient": make_lstm_case("BlockLSTMGrad", STEP_COUNT, use_peephole=True),
    "block-gradient-v2-short-seq-len-max": make_lstm_case(
        "BlockLSTMGradV2", STEP_COUNT, seq_len_max=np.int64(2), use_peephole=False, **DIRECT
    ),
    "gru-cell": make_gru_case("GRUBlockCell"),
    "gru-cell-gradient": make_gru_case(
        "GRUBlockCellGrad", **make_named_arrays([BATCH_SIZE, CELL_SIZE], "r", "u", "c", "d_h")
    ),
    "gru-cell-bias-shape-mismatch": make_gru_case("GRUBlockCell", b_c=normal(1), raises="b_c"),
}
test_matches_tensorflow = table(CASES)
