"""The files that `record` writes and `replay` reads: a SavedModel with an `.npz` for each call."""

import dataclasses
from pathlib import Path

import numpy as np

from graphlax import Opaque
from graphlax.extend import parse_tensor, serialize_tensor

DIFFERENTIABLE_DTYPES = (np.float32, np.float64)
_GROUPS = ("inputs", "outputs", "gradients")
# Marks a string tensor, which is stored as the bytes of a TensorProto.
_STRING_SUFFIX = ":string"


@dataclasses.dataclass
class Recording:
    """One call of a graph, and TensorFlow's results.

    `gradients` maps input names to the gradient of the sum of the outputs, each weighted by
    `make_cotangent`. `modes` are those of "direct", "jit", "grad" and "raises" that apply, or
    "stream" for one of several direct calls with varying shapes. "jit-static" is "jit" with the
    integer scalars as constants, since they may determine a shape.
    """

    inputs: dict[str, np.ndarray]
    outputs: dict[str, np.ndarray]
    gradients: dict[str, np.ndarray]
    modes: list[str]
    tolerance: float

    def save_arrays(self, directory: Path, call_index: int = 0) -> None:
        arrays = dict(
            _encode_array(f"{group}.{key}", x)
            for group in _GROUPS
            for key, x in getattr(self, group).items()
        )
        path = directory / f"call_{call_index:03}.npz"
        np.savez_compressed(path, **arrays, modes=self.modes, tolerance=self.tolerance)


def _encode_array(name: str, value: object) -> tuple[str, np.ndarray]:
    value = value.numpy() if hasattr(value, "numpy") else value
    array = np.asarray(value, object if isinstance(value, bytes) else None)
    if array.dtype.hasobject:
        return name + _STRING_SUFFIX, np.frombuffer(serialize_tensor(array), np.uint8)
    return name, array


def _decode_array(name: str, array: np.ndarray) -> tuple[str, np.ndarray]:
    if name.endswith(_STRING_SUFFIX):
        return name.removesuffix(_STRING_SUFFIX), parse_tensor(array.tobytes(), Opaque.STRING, name)
    return name, array


def list_recorded_models(directory: Path, group: str = "*") -> list[Path]:
    return sorted({path.parent for path in directory.glob(f"{group}/*/call_*.npz")})


def read_recordings(directory: Path) -> list[Recording]:
    """Return the calls of the model in `directory`, in order."""
    return list(map(_read_recording, sorted(directory.glob("call_*.npz"))))


def _read_recording(path: Path) -> Recording:
    arrays = dict(_decode_array(*item) for item in np.load(path).items())

    def get_group(prefix: str) -> dict[str, np.ndarray]:
        return {k.removeprefix(prefix): x for k, x in arrays.items() if k.startswith(prefix)}

    inputs, outputs, gradients = (get_group(f"{group}.") for group in _GROUPS)
    modes, tolerance = arrays["modes"].tolist(), float(arrays["tolerance"])
    return Recording(inputs, outputs, gradients, modes, tolerance)


def make_cotangent(name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return distinct weights for the elements of the output `name`, which is "out_<index>".

    They differ between outputs, so that gradients such as those of erf and erfc do not cancel.
    """
    phase = int(name.removeprefix("out_")) / 2
    return np.cos(phase + np.arange(np.prod(shape, dtype=int))).reshape(shape).astype(dtype)
