"""The type of a lookup table."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal

import attrs
import numpy as np

from graphlax.errors import InvalidArgumentError
from graphlax.op_defs import DType, Opaque


def get_array_dtype(dtype: DType | None) -> np.dtype[Any]:
    """Return the NumPy dtype of a tensor of `dtype`, which is `object` for strings."""
    if dtype is Opaque.STRING:
        return np.dtype(object)
    if not isinstance(dtype, np.dtype):
        raise InvalidArgumentError(
            f"key_dtype and value_dtype must be numeric or string, got {dtype}"
        )
    return dtype


@attrs.frozen
class TableSpec:
    """A "static" table is initialized once. A "dense" one is mutable, and has reserved keys."""

    kind: Literal["static", "mutable", "dense"]
    key_dtype: np.dtype[Any]
    value_dtype: np.dtype[Any]
    key_shape: tuple[int, ...] = ()
    value_shape: tuple[int, ...] = ()
    # In the form of `convert_keys`.
    empty_key: Hashable = None
    deleted_key: Hashable = None
    max_load_factor: float = 0.8

    @classmethod
    def from_op(
        cls, op: str, attributes: Mapping[str, Any], inputs: Sequence[np.ndarray]
    ) -> "TableSpec":
        """Return the spec of the table that a node of `op` creates."""
        value_shape = attributes.get("value_shape", ())
        ranks = (1,) if "OfTensors" in op else (0, 1)
        if value_shape is None or None in value_shape or len(value_shape) not in ranks:
            raise InvalidArgumentError(
                f"value_shape must be fully defined with a rank in {ranks}, got {value_shape}"
            )
        spec = cls(
            "dense" if "Dense" in op else "mutable" if "Mutable" in op else "static",
            get_array_dtype(attributes.get("key_dtype")),
            get_array_dtype(attributes.get("value_dtype")),
            value_shape=value_shape,
        )
        if spec.kind != "dense":
            return spec
        return spec._add_dense_fields(inputs, attributes["max_load_factor"])

    def _add_dense_fields(self, keys: Sequence[np.ndarray], max_load_factor: float) -> "TableSpec":
        if not 0 < max_load_factor < 1:
            raise InvalidArgumentError(f"max_load_factor must be in (0, 1), got {max_load_factor}")
        if keys[0].ndim > 1 or not keys[0].size or keys[0].shape != keys[-1].shape:
            raise InvalidArgumentError(
                "empty_key and deleted_key must be scalars or non-empty vectors of one shape, got "
                f"shapes {[list(key.shape) for key in keys]}"
            )
        spec = attrs.evolve(self, key_shape=keys[0].shape, max_load_factor=max_load_factor)
        # The op MutableDenseHashTable has no deleted_key.
        empty_key, deleted_key, *_ = *(spec.convert_keys(key)[0] for key in keys), None
        if empty_key == deleted_key:
            raise InvalidArgumentError(
                f"empty_key and deleted_key must differ, got {empty_key!r} for both"
            )
        return attrs.evolve(spec, empty_key=empty_key, deleted_key=deleted_key)

    def convert_keys(self, keys: np.ndarray) -> list[Any]:
        """Return `keys` as a flat list of dict keys: scalars, or tuples for vector keys."""
        if self.key_shape:
            return list(map(tuple, keys.reshape(-1, *self.key_shape).tolist()))
        items: list[Any] = keys.ravel().tolist()
        return items
