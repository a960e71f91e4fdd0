"""The string ops that build the text of messages. Host kernels render the same text at once."""

import math
from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np

import graphlax
from graphlax import InvalidArgumentError, NodeContext, XlaOpKernelContext
from graphlax_control_flow.deferred import (
    DeferredString,
    JoinedString,
    String,
    encode_text,
    is_string,
    make_literal,
    register_string_kernels,
    render_string,
)
from graphlax_control_flow.summaries import EdgeSummary


@graphlax.pytree
@attrs.frozen
class FormattedElements(DeferredString):
    """Each element, formatted as by `printf("%{fill}{width}{conversion}")`."""

    values: Any
    fill: str = graphlax.static()
    width: str = graphlax.static()
    conversion: str = graphlax.static()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    def render_items(self) -> Iterable[bytes]:
        values = render_string(self.values) if is_string(self.values) else self.values
        items = values.ravel().tolist()
        if values.dtype == bool:
            return (b"true" if item else b"false" for item in items)
        if values.dtype.kind == "c":
            return (
                b"(%b,%b)" % (self._format_float(x.real), self._format_float(x.imag)) for x in items
            )
        if values.dtype.kind in "iuO" or np.isfinite(values).all():
            return map(f"%{self.fill}{self.width}{self.conversion}".encode().__mod__, items)
        return map(self._format_float, items)

    def _format_float(self, value: float) -> bytes:
        # C pads only finite numbers with zeros, and prints the sign of a NaN.
        fill = self.fill if math.isfinite(value) else self.fill.strip("0")
        template = f"%{fill}{self.width}{self.conversion}".encode()
        if math.isnan(value):
            return (template % math.copysign(math.inf, value)).replace(b"inf", b"nan")
        return template % value


@graphlax.pytree
@attrs.frozen
class ReducedString(DeferredString):
    """Strings joined along `axes`, the first of which varies fastest."""

    strings: String
    axes: tuple[int, ...] = graphlax.static()
    keep_dims: bool = graphlax.static()
    separator: str = graphlax.static()

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = enumerate(self.strings.shape)
        return tuple(
            1 if i in self.axes else n for i, n in sizes if self.keep_dims or i not in self.axes
        )

    def render_items(self) -> Iterable[bytes]:
        strings = np.moveaxis(
            render_string(self.strings), self.axes, range(-1, -len(self.axes) - 1, -1)
        )
        kept_rank = strings.ndim - len(self.axes)
        sizes = map(math.prod, (strings.shape[:kept_rank], strings.shape[kept_rank:]))
        return map(encode_text(self.separator).join, strings.reshape(*sizes).tolist())


@register_string_kernels("StringFormat", "template", "placeholder", "summarize")
def build_formatted_string(ctx: NodeContext) -> String:
    if isinstance(ctx, XlaOpKernelContext) and not ctx.supports_host_callbacks:
        # Nothing can display the text, and formatting it needs static shapes.
        return make_literal("")
    first, *pieces = map(make_literal, ctx.attr("template").split(ctx.attr("placeholder")))
    summarize = ctx.attr("summarize")
    summaries = [EdgeSummary.from_value(value, summarize) for value in ctx.inputs()]
    if len(pieces) != len(summaries):
        raise InvalidArgumentError(
            f"template must have one placeholder for each of the {len(summaries)} inputs, "
            f"got {len(pieces)} in template={ctx.attr('template')!r}"
        )
    return JoinedString((first, *map(JoinedString, zip(summaries, pieces, strict=True))))


@register_string_kernels("StringJoin", "separator")
def build_joined_string(ctx: NodeContext) -> JoinedString:
    shapes = [part.shape for part in ctx.inputs() if part.shape]
    if any(shape != shapes[0] for shape in shapes):
        first, second, *_ = map(list, sorted(set(shapes)))
        raise InvalidArgumentError(
            f"non-scalar inputs must have the same shape, got shapes {first} and {second}"
        )
    return JoinedString(tuple(ctx.inputs()), ctx.attr("separator"))


@register_string_kernels("ReduceJoin", "keep_dims", "separator")
def build_reduced_string(ctx: NodeContext) -> ReducedString:
    strings, indices = ctx.inputs()
    indices = ctx.constant(indices) if isinstance(ctx, XlaOpKernelContext) else indices
    axes = tuple(indices.ravel().tolist())
    rank = len(strings.shape)
    for axis in axes:
        if not -rank <= axis < rank:
            raise InvalidArgumentError(
                f"reduction_indices must be in [{-rank}, {rank}) for inputs of rank {rank}, "
                f"got {axis}"
            )
    axes = tuple(axis % rank for axis in axes)
    if len(set(axes)) < len(axes):
        raise InvalidArgumentError(
            f"reduction_indices must not contain duplicate dimensions, got {list(axes)}"
        )
    return ReducedString(strings, axes, ctx.attr("keep_dims"), ctx.attr("separator"))


@register_string_kernels("AsString", "fill", "width", "precision", "scientific", "shortest")
def build_formatted_elements(ctx: NodeContext) -> FormattedElements:
    values, fill, width = ctx.input("input"), ctx.attr("fill"), ctx.attr("width")
    precision, scientific, shortest = map(ctx.attr, ("precision", "scientific", "shortest"))
    if fill not in ("", *" +-0#"):
        raise InvalidArgumentError(f"fill must be '', ' ', '+', '-', '0' or '#', got {fill!r}")
    if scientific and shortest:
        raise InvalidArgumentError(
            "scientific and shortest are mutually exclusive, got scientific=True and shortest=True"
        )
    conversion = f".{precision}" if precision >= 0 else ""
    if ctx.attr("T") is graphlax.Opaque.STRING:
        conversion = "s"
    elif isinstance(ctx.attr("T"), graphlax.Opaque):
        raise graphlax.UnsupportedOpError(
            f"input must be a numeric or string tensor, got {type(values).__name__}"
        )
    elif values.dtype.kind not in "biu":
        conversion += "e" if scientific else "g" if shortest else "f"
    elif conversion or scientific or shortest:
        raise InvalidArgumentError(
            f"precision={precision}, scientific={scientific} and shortest={shortest} require a "
            f"floating-point input, got dtype {values.dtype}"
        )
    else:
        conversion = "d"
    return FormattedElements(values, fill, str(width) if width > 0 else "", conversion)
