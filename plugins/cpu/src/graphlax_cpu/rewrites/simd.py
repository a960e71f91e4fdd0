"""Limits and helpers for generating code that LLVM vectorizes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_SIMD_EXTENSIONS = np.show_config(mode="dicts").get("SIMD Extensions", {}).get("found", ())
HAS_AVX512 = not {"AVX512F", "X86_V4"}.isdisjoint(_SIMD_EXTENSIONS)

LANE_COUNT = 16
# LLVM may unroll the loop over a shorter row instead of vectorizing it.
MIN_VECTORIZED_ROW_LENGTH = 2 * LANE_COUNT
# An expression with more terms costs more compile time than it saves in run time.
MAX_TERM_COUNT = 64

Combine = Callable[[Any, Any], Any]


def reduce_terms_pairwise(combine: Combine, terms: Sequence[Any]) -> Any:
    """Reduce `terms` with `combine` as a balanced tree, whose subtrees are independent."""
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    return combine(
        reduce_terms_pairwise(combine, terms[:half]), reduce_terms_pairwise(combine, terms[half:])
    )
