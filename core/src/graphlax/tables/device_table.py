"""A static lookup table with integer keys and numeric values, which compiled programs can read."""

from typing import Any

import attrs
import jax
import numpy as np

from graphlax.tables.spec import TableSpec
from graphlax.values import pytree, static

# The multipliers of the SplitMix64 finalizer.
_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


@pytree
@attrs.frozen(eq=False)
class DeviceTable:
    """A hash table whose entries are sorted by bucket. A lookup is three gathers, with no loop."""

    keys: Any
    values: Any
    # The index in `keys` of the first entry of each bucket. The length is a power of 2.
    bucket_starts: Any
    max_bucket_size: int = static()
    spec: TableSpec = static()

    @classmethod
    def from_arrays(cls, spec: TableSpec, keys: np.ndarray, values: np.ndarray) -> "DeviceTable":
        """Return a table of the non-empty vectors `keys` and `values`."""
        keys, indices = np.unique(keys, return_index=True)
        bucket_count = 2 << (len(keys) - 1).bit_length()
        buckets = _compute_buckets(keys, bucket_count)
        order, sizes = np.argsort(buckets), np.bincount(buckets, minlength=bucket_count)
        arrays = keys[order], values[indices[order]], (np.cumsum(sizes) - sizes).astype(np.int32)
        with jax.core.eval_context(), jax.enable_x64(True):
            table: DeviceTable = jax.device_put(cls(*arrays, int(sizes.max()), spec))
        return table

    @property
    def size(self) -> int:
        return len(self.keys)

    def find_values(self, keys: Any, default: Any) -> Any:
        """Return the value of each of `keys`, or the scalar `default`.

        The result is computed with NumPy if `keys` is a NumPy array, and else with JAX.
        """
        xp = keys.__array_namespace__()

        def gather_elements(array: Any, indices: Any) -> Any:
            return xp.take(xp.asarray(array), indices, mode="clip")

        starts = gather_elements(
            self.bucket_starts, _compute_buckets(keys, len(self.bucket_starts))
        )
        candidates = starts[..., None] + np.arange(self.max_bucket_size, dtype=np.int32)
        is_match = gather_elements(self.keys, candidates) == keys[..., None]
        indices = xp.max(xp.where(is_match, candidates, np.int32(-1)), axis=-1)
        return xp.where(indices < 0, default, gather_elements(self.values, indices))

    def export_entries(self) -> tuple[np.ndarray, np.ndarray]:
        return np.asarray(self.keys), np.asarray(self.values)


def _compute_buckets(keys: Any, bucket_count: int) -> Any:
    hashes = keys.astype(np.uint64)
    with np.errstate(over="ignore"):
        for multiplier in _MULTIPLIERS:
            hashes = (hashes ^ (hashes >> np.uint64(30))) * multiplier
    return (hashes >> np.uint64(65 - bucket_count.bit_length())).astype(np.int32)
