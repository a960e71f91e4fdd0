"""The kinds of ops that no first-party family will implement, and why."""

import re

_REASONS = {
    "PyFunc": (
        "it calls Python code (tf.py_function or tf.numpy_function), which is not part of the "
        "graph; rewrite that code with TensorFlow ops, or call it outside the model"
    ),
    "Summary": (
        "it produces TensorBoard summaries, and a model writes no files; return the values and "
        "log them in the caller"
    ),
    "Dataset|Iterator": (
        "it is part of a tf.data pipeline, which needs TensorFlow's runtime; iterate in the "
        "caller and pass each batch as an input"
    ),
    "Queue|^Reader|Reader(V2)?$": (
        "it is part of a queue-based input pipeline, which needs TensorFlow's threads; pass each "
        "batch as an input"
    ),
}


def get_exclusion_reason(op: str) -> str | None:
    """Return why `op` is unsupported by design and what to do instead, or None if it is not."""
    return next((reason for pattern, reason in _REASONS.items() if re.search(pattern, op)), None)
