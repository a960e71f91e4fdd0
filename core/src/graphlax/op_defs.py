"""Op definitions: the names of an op's arguments, and its attributes with their defaults."""

import enum
import functools
import json
from collections.abc import Mapping
from importlib import resources
from typing import Any

import attrs
import ml_dtypes  # noqa: F401  (Registers the dtype name "bfloat16" with NumPy.)
import numpy as np


class Opaque(enum.Enum):
    """The TensorFlow dtypes that are not numeric."""

    STRING = "string"
    RESOURCE = "resource"
    VARIANT = "variant"


# A quantized dtype maps to its integer storage type, and `float_ref` to `float32`.
DType = np.dtype[Any] | Opaque


@attrs.frozen
class ArgDef:
    """An input or output. It is a list if it has `number_attr` or `type_list_attr`."""

    name: str
    dtype: DType | None = None
    type_attr: str | None = None
    number_attr: str | None = None
    type_list_attr: str | None = None
    is_ref: bool = False

    @property
    def is_list(self) -> bool:
        return bool(self.number_attr or self.type_list_attr)

    def get_dtypes(self, attributes: Mapping[str, Any]) -> tuple[DType | None, ...]:
        """Return the dtype of each tensor of this argument, for a node with `attributes`."""
        if self.type_list_attr:
            return tuple(attributes[self.type_list_attr])
        dtype = attributes.get(self.type_attr) if self.type_attr else self.dtype
        return (dtype,) * (attributes[self.number_attr] if self.number_attr else 1)


@attrs.frozen(eq=False)
class OpDef:
    name: str
    inputs: tuple[ArgDef, ...] = ()
    outputs: tuple[ArgDef, ...] = ()
    defaults: Mapping[str, Any] = attrs.field(factory=dict)
    is_stateful: bool = False


CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})

# The ops that importers synthesize.
_INTERNAL_OPS = {
    # Reads the current value of a TF1 ref variable.
    "_ReadRef": OpDef(
        "_ReadRef",
        inputs=(ArgDef("ref", type_attr="T", is_ref=True),),
        outputs=(ArgDef("value", type_attr="T"),),
    ),
    # An IdentityN whose derivative is the function `gradient`, or unknown if that is None. It takes
    # a cotangent per input and then the captures, and returns the gradients of the inputs at the
    # indices `differentiated`.
    "_CustomGradient": OpDef(
        "_CustomGradient",
        inputs=(
            ArgDef("input", type_list_attr="T"),
            ArgDef("captures", type_list_attr="Tcaptures"),
        ),
        outputs=(ArgDef("output", type_list_attr="T"),),
        defaults={"Tcaptures": (), "gradient": None, "differentiated": ()},
    ),
}


@functools.lru_cache(maxsize=4096)
def get_standard_op(name: str) -> OpDef | None:
    """Return the definition of the TensorFlow op or internal op `name`, or else None."""
    if name not in _load_op_table():
        return _INTERNAL_OPS.get(name)
    fields = json.loads(_load_op_table()[name], object_hook=_decode_json_object)
    return OpDef(
        name,
        inputs=tuple(ArgDef(**argument) for argument in fields.get("inputs", ())),
        outputs=tuple(ArgDef(**argument) for argument in fields.get("outputs", ())),
        defaults=fields.get("defaults", {}),
        is_stateful=fields.get("is_stateful", False),
    )


@functools.cache
def _load_op_table() -> dict[str, str]:
    """Return the JSON definition of each op by name, from scripts/generate_schemas.py's output."""
    rows = (resources.files("graphlax") / "data" / "ops.tsv").read_text("utf-8").splitlines()
    return dict(row.split("\t") for row in rows)


def _decode_json_object(fields: dict[str, Any]) -> Any:
    match fields:
        case {"$opaque": name}:
            return Opaque(name)
        case {"$dtype": name}:
            return np.dtype(name)
        case {"$array": values, "of": dtype}:
            return np.array(values, dtype)
    return {key: tuple(item) if isinstance(item, list) else item for key, item in fields.items()}
