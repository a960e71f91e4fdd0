"""The error state of a running program: one vector of int32 words.

Word 0 is the 1-based index of the first failed check, or 0. Word 1 counts effects, and starts
negative when a rerun must skip those that have run. The rest has the failed check's values.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax.ir.ops import Check, Effect, Failure, Op
from graphlax.ir.traversal import walk_ops
from graphlax.ir.values import Var

CODE_INDEX, EFFECT_COUNT_INDEX, HEADER_WORD_COUNT = 0, 1, 2


def _get_storage_dtype(dtype: Any) -> np.dtype[Any]:
    if dtype.itemsize >= 4:
        return np.dtype(dtype)
    return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int32)


def _count_words(var: Var) -> int:
    return var.size * _get_storage_dtype(var.dtype).itemsize // 4


def encode_values_as_words(values: Sequence[Any]) -> list[jax.Array]:
    """Bitcast `values` to int32 vectors, which no transformation narrows or differentiates."""
    words = []
    for value in values:
        value = lax.stop_gradient(jnp.asarray(value)).astype(_get_storage_dtype(value.dtype))
        if jnp.iscomplexobj(value):
            value = jnp.stack([value.real, value.imag], -1)
        words.append(lax.bitcast_convert_type(value, np.int32).ravel())
    return words


def decode_values_from_words(words: np.ndarray, variables: Sequence[Var]) -> list[np.ndarray]:
    values, start = [], 0
    for var in variables:
        value_words = np.array(words[start : (start := start + _count_words(var))])
        values.append(
            value_words.view(_get_storage_dtype(var.dtype)).astype(var.dtype).reshape(var.shape)
        )
    return values


class ErrorStateLayout:
    """The size of one program's error state, and the code of each of its checks."""

    def __init__(self, ops: Sequence[Op]) -> None:
        checks = [op for op in walk_ops(ops) if isinstance(op, Check)]
        self._codes = {check: code for code, check in enumerate(checks, 1)}
        self._failures = [(op.failure, [var.clone_var() for var in op.values]) for op in checks]
        self.has_effects = any(isinstance(op, Effect) for op in walk_ops(ops))
        self.can_fail = bool(checks)
        self.has_state = self.can_fail or self.has_effects
        value_word_counts = (sum(map(_count_words, op.values)) for op in checks)
        self.word_count = HEADER_WORD_COUNT + max(value_word_counts, default=0)

    def make_initial_state(self, skipped_effect_count: int = 0) -> np.ndarray:
        return np.array(
            [0, -skipped_effect_count] + [0] * (self.word_count - HEADER_WORD_COUNT), np.int32
        )

    def record_check(
        self, error_state: Any, check: Check, ok: Any, values: Sequence[Any]
    ) -> jax.Array:
        """Record the failure of `check` if `ok` is false and `error_state` has no failure yet."""
        code = np.array([self._codes[check]], np.int32)
        failed_state = jnp.concatenate(
            [
                code,
                error_state[EFFECT_COUNT_INDEX:HEADER_WORD_COUNT],
                *encode_values_as_words(values),
            ]
        )
        failed_state = jnp.pad(failed_state, (0, self.word_count - len(failed_state)))
        return lax.select(ok | (error_state[CODE_INDEX] != 0), error_state, failed_state)

    def decode_failure(self, error_state: np.ndarray) -> tuple[Failure, list[np.ndarray]]:
        failure, variables = self._failures[error_state[CODE_INDEX] - 1]
        return failure, decode_values_from_words(error_state[HEADER_WORD_COUNT:], variables)
