"""Converts AttrValue and OpDef messages to Python values."""

from collections.abc import Callable
from typing import Any

from graphlax import limits
from graphlax.errors import LimitError, ModelFormatError
from graphlax.graph import Graph
from graphlax.importers.graph_def.schemas import Proto
from graphlax.importers.graph_def.tensors import read_dtype, read_shape, read_tensor
from graphlax.op_defs import ArgDef, OpDef


class AttributeReader:
    """Converts the AttrValues of one model to the Python values of `Node.attrs`."""

    def __init__(self, read_function: Callable[[str], Graph | None]) -> None:
        self._padding_bytes = 0
        self._readers: dict[str, Callable[[Any], Any]] = {
            "type": read_dtype,
            "i": int,
            "f": float,
            "b": bool,
            "s": lambda raw: raw.decode(errors="surrogateescape"),
            "shape": read_shape,
            "tensor": self.read_tensor,
            "func": lambda proto: read_function(proto.name) if proto.name else None,
        }

    def __call__(self, proto: Proto) -> Any:
        kind = proto.WhichOneof("value")
        if kind in self._readers:
            return self._readers[kind](getattr(proto, kind))
        if kind == "placeholder":
            raise ModelFormatError(
                "an attribute must have a concrete value, got the unbound "
                f"placeholder={proto.placeholder!r}"
            )
        # Old files leave an empty list unset.
        fields = proto.list.ListFields()
        return tuple(self._readers[field.name](item) for field, items in fields for item in items)

    def read_tensor(self, proto: Proto) -> Any:
        return read_tensor(proto, self._reserve_padding)

    def _reserve_padding(self, byte_count: int) -> None:
        self._padding_bytes += byte_count
        if self._padding_bytes > limits.MAX_PADDING_BYTES:
            raise LimitError(
                f"total constant padding of {self._padding_bytes:,} bytes (declared size minus "
                f"stored size) exceeds MAX_PADDING_BYTES={limits.MAX_PADDING_BYTES:,}"
            )


def read_op_definition(proto: Proto) -> OpDef:
    read_attribute = AttributeReader(read_function=lambda name: None)
    return OpDef(
        proto.name,
        inputs=tuple(map(_read_arg_def, proto.input_arg)),
        outputs=tuple(map(_read_arg_def, proto.output_arg)),
        defaults={
            a.name: read_attribute(a.default_value)
            for a in proto.attr
            if a.HasField("default_value")
        },
        is_stateful=proto.is_stateful,
    )


def _read_arg_def(proto: Proto) -> ArgDef:
    return ArgDef(
        proto.name,
        dtype=read_dtype(proto.type),
        type_attr=proto.type_attr or None,
        number_attr=proto.number_attr or None,
        type_list_attr=proto.type_list_attr or None,
        is_ref=proto.is_ref,
    )
