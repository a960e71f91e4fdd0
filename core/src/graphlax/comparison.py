"""Comparison of an array with TensorFlow's result."""

import numpy as np

# Relative to each element, and also to the largest finite one. Other dtypes must be equal.
TOLERANCES = {
    "float16": 1e-2,
    "bfloat16": 5e-2,
    "float32": 2e-5,
    "complex64": 2e-5,
    "float64": 1e-10,
    "complex128": 1e-10,
}


def describe_difference(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> str | None:
    """Return a description of how `actual` differs from `expected`, or None if they match.

    The larger of `tolerance` and the dtype's entry in `TOLERANCES` applies.
    """
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"got {format_type(actual)}, expected {format_type(expected)}"
    if expected.dtype.name in TOLERANCES:
        relative_tolerance = max(TOLERANCES[expected.dtype.name], tolerance)
        wide_actual, wide_expected = (
            _widen_array_to_64_bits(actual),
            _widen_array_to_64_bits(expected),
        )
        scale = np.abs(wide_expected[np.isfinite(wide_expected)]).max(initial=0)
        is_mismatch = ~np.isclose(
            wide_actual,
            wide_expected,
            relative_tolerance,
            relative_tolerance * scale,
            equal_nan=True,
        )
    else:
        is_mismatch = np.asarray(actual != expected)
    if not is_mismatch.any():
        return None
    first_index = tuple(np.argwhere(is_mismatch)[0].tolist())
    return (
        f"{is_mismatch.sum()} of {is_mismatch.size} {_format_dtype(expected)} values differ; "
        f"at index {list(first_index)} got {actual[first_index]!s:.200}, "
        f"expected {expected[first_index]!s:.200}"
    )


def compute_max_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the maximum absolute error over the elements that are finite in both arrays."""
    wide_actual, wide_expected = _widen_array_to_64_bits(actual), _widen_array_to_64_bits(expected)
    is_finite = np.isfinite(wide_actual) & np.isfinite(wide_expected)
    return float(np.abs(wide_actual[is_finite] - wide_expected[is_finite]).max(initial=0))


def format_type(array: np.ndarray) -> str:
    return f"{_format_dtype(array)}{list(array.shape)}"


def _format_dtype(array: np.ndarray) -> str:
    return "string" if array.dtype.hasobject else str(array.dtype)


def _widen_array_to_64_bits(array: np.ndarray) -> np.ndarray:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)
