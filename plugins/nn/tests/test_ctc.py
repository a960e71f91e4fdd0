import numpy as np

from graphlax.testing import normal, op, table

LOGITS = 2 * normal(6, 3, 4)
MASKED = np.where(normal(6, 3, 4, seed=1) > 0.3, -np.inf, LOGITS)
MASKED[:, 0] = np.where(np.eye(6, 4) + np.eye(6, 4, -4), 0, -np.inf)
DIRECT = {"modes": ["direct"]}


def make_loss_case(labels, lengths=(6, 4, 5), inputs=LOGITS, **options):
    indices = np.int64([(i, j) for i, row in enumerate(labels) for j in range(len(row))])
    return op(
        "CTCLoss",
        inputs=inputs,
        labels_indices=indices,
        labels_values=np.int32([label for row in labels for label in row]),
        sequence_length=np.int32(lengths),
        **options,
    )


def make_greedy_case(lengths=(6, 0, 4), logits=LOGITS, **options):
    return op("CTCGreedyDecoder", inputs=logits, sequence_length=np.int32(lengths), **options)


def make_beam_search_case(beam_width, top_paths, lengths=(6, 3, 4), logits=LOGITS, **options):
    inputs = {"inputs": logits, "sequence_length": np.int32(lengths)}
    return op(
        "CTCBeamSearchDecoder", **inputs, beam_width=beam_width, top_paths=top_paths, **options
    )


LABELS = [0, 0, 1], [2], [1, 2, 2]
CASES = {
    "beam-search": make_beam_search_case(20, 3, merge_repeated=False, **DIRECT),
    "beam-search-narrow": make_beam_search_case(2, 1, (6, 0, 4), **DIRECT),
    "beam-search-zero-probability-paths": make_beam_search_case(3, 2, (2, 6, 6), MASKED, **DIRECT),
    "beam-search-too-few-paths": make_beam_search_case(3, 2, (6, 0, 4), raises="leaf counts"),
    "loss": make_loss_case(LABELS),
    "loss-gradient-at-ties": make_loss_case(LABELS, (3, 4, 5), 0 * LOGITS, modes=["grad"]),
    # TensorFlow adds logarithms in float32 whatever the dtype.
    "loss-float64": make_loss_case(LABELS, inputs=np.float64(LOGITS), tolerance=1e-7, **DIRECT),
    "loss-with-only-the-blank": make_loss_case(LABELS, inputs=LOGITS[..., :1], **DIRECT),
    "loss-collapses-labels": make_loss_case(LABELS, preprocess_collapse_repeated=True, **DIRECT),
    "loss-without-merging": make_loss_case(LABELS, ctc_merge_repeated=False, **DIRECT),
    "loss-null-labels": make_loss_case([[3], [1, 3], [0]], **DIRECT),
    "loss-without-labels": make_loss_case([[1], [], [0]], raises="0 for batch element 1"),
    "loss-without-an-alignment": make_loss_case(LABELS, (3, 4, 5), **DIRECT),
    "loss-ignores-long-labels": make_loss_case(
        LABELS, (2, 0, 5), ignore_longer_outputs_than_inputs=True, **DIRECT
    ),
    "loss-labels-too-long": make_loss_case(LABELS, (2, 4, 5), raises="must be >= the label counts"),
    "loss-label-after-blank": make_loss_case([[0, 3, 1], [2], [1]], raises="following a null"),
    "loss-sequence-too-long": make_loss_case(LABELS, (7, 4, 5), raises="sequence_length"),
    "greedy": make_greedy_case(dtypes=[np.float64], **DIRECT),
    "greedy-merges-repeats": make_greedy_case(merge_repeated=True, blank_index=0, **DIRECT),
    "greedy-nan-and-negative-length": make_greedy_case(
        (-1, 6, 6), np.where(-np.inf < MASKED, MASKED, np.nan), **DIRECT
    ),
    "greedy-empty-output": make_greedy_case((0, 0, 0), **DIRECT),
    "greedy-blank-out-of-range": make_greedy_case(blank_index=4, raises="blank_index"),
}
test_matches_tensorflow = table(CASES)
