"""Padding rules for primitives that slide a window over an array."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from graphlax.dimensions.dimension import has_dimensions
from graphlax.ir.ops import Apply
from graphlax.ir.values import Shape, get_dtype_extremes
from graphlax.padding.bucket import Bucket, resize_buffer
from graphlax.padding.rules.rule_table import bind_padded_operands, register_rule, require_support
from graphlax.padding.rules.slices import read_slice


class WindowAlignment:
    """Replaces the symbolic edge widths of a windowed primitive by static ones.

    A low width that varies, as that of a strided SAME convolution does, shifts the input. If the
    input is dilated, it shifts the output instead. A high width only has to reach the capacity.
    """

    def __init__(
        self, bucket: Bucket, op: Apply, x: Any, fill_value: Any, output_shape: Shape
    ) -> None:
        self._bucket, self._op, self._x, self._fill_value = bucket, op, x, fill_value
        self._output_capacities = bucket.compute_capacity(output_shape)
        self._input_config = [(0, 0, 0)] * x.ndim
        self._input_starts, self._output_starts = [0] * x.ndim, [0] * x.ndim
        self._input_shape = list(x.shape)
        self.padding: list[tuple[int, int]] = []

    def add_axis(
        self, axes: Sequence[int], low: Any, extent: int, stride: int, input_dilation: int
    ) -> None:
        """Append to `padding` for the input and output `axes`. `extent` is the dilated window's."""
        input_axis, output_axis = axes
        min_low, max_low = self._bucket.compute_bounds(low)
        output_size = self._output_capacities[output_axis]
        static_low, spread = max_low, max_low - min_low
        if spread and input_dilation > 1:
            require_support(stride == 1, self._op, "stride 1 for a dilated input", stride)
            self._output_starts[output_axis], output_size = max_low - low, output_size + spread
        elif spread:
            self._input_config[input_axis] = spread, spread, 0
            self._input_starts[input_axis], static_low = max_low - low, min_low
            self._input_shape[input_axis] += spread
        input_extent = (self._input_shape[input_axis] - 1) * input_dilation + 1
        required_extent = (output_size - 1) * stride + extent
        self.padding.append((static_low, max(required_extent - input_extent - static_low, 0)))

    def shift_input(self) -> Any:
        padded = lax.pad(self._x, jnp.asarray(self._fill_value, self._x.dtype), self._input_config)
        return read_slice(self._bucket, padded, self._input_starts, tuple(self._input_shape))

    def shift_output(self, output: Any) -> Any:
        return read_slice(self._bucket, output, self._output_starts, self._output_capacities)

    def undo_input_shift(self, x: Any) -> Any:
        """Move the elements of `x`, which is aligned with `shift_input()`, to their old indices."""
        pairs = zip(self._input_config, self._input_starts, strict=True)
        starts = [spread - start for (spread, _, _), start in pairs]
        return read_slice(self._bucket, x, starts, self._x.shape)


def _require_static_window(op: Apply) -> None:
    for name, value in op.params.items():
        require_support(
            name == "padding" or not has_dimensions(value), op, f"a static {name}", value
        )


@register_rule("conv_general_dilated")
def lower_convolution(bucket: Bucket, op: Apply, x: Any, kernel: Any) -> Any:
    params, (shape, kernel_shape) = op.params, (var.shape for var in op.operands)
    _require_static_window(op)
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    # Groups divide the axes, so padding on those would move elements to another group.
    grouped_sizes = [shape[lhs_spec[1]]] * (params["feature_group_count"] > 1)
    grouped_sizes += [shape[lhs_spec[0]]] * (params["batch_group_count"] > 1)
    grouped_sizes += [kernel_shape[rhs_spec[0]]] * bool(grouped_sizes)
    require_support(not has_dimensions(grouped_sizes), op, "static groups", grouped_sizes)

    # A window within the input reads no padding, so only a high width needs zeros there.
    masked_axes = [
        axis
        for axis, kernel_axis, (_, high) in zip(
            lhs_spec[2:], rhs_spec[2:], params["padding"], strict=True
        )
        if bucket.compute_bounds(high)[1] > 0 or has_dimensions(kernel_shape[kernel_axis])
    ]
    x = bucket.mask_padding(x, shape, [lhs_spec[1], *masked_axes], 0)
    kernel = bucket.mask_padding(kernel, kernel_shape, rhs_spec[1:], 0)
    alignment = WindowAlignment(bucket, op, x, 0, op.output.shape)
    for i, (low, _) in enumerate(params["padding"]):
        extent = (kernel.shape[rhs_spec[2 + i]] - 1) * params["rhs_dilation"][i] + 1
        axes = lhs_spec[2 + i], out_spec[2 + i]
        alignment.add_axis(
            axes, low, extent, params["window_strides"][i], params["lhs_dilation"][i]
        )
    (output,) = bind_padded_operands(
        bucket, op, alignment.shift_input(), kernel, padding=tuple(alignment.padding)
    )
    return alignment.shift_output(output)


def _align_pooling_input(
    bucket: Bucket, op: Apply, x: Any, shapes: tuple[Shape, Shape], identity: Any
) -> WindowAlignment:
    """Return the alignment of `x`, given the symbolic `shapes` of `x` and of the pooled array."""
    params, unit_dilations = op.params, [1] * x.ndim
    _require_static_window(op)
    masked_axes = [
        axis
        for axis, (_, high) in enumerate(params["padding"])
        if bucket.compute_bounds(high)[1] > 0
    ]
    x = bucket.mask_padding(x, shapes[0], masked_axes, identity)
    alignment = WindowAlignment(bucket, op, x, identity, shapes[1])
    for i, (low, _) in enumerate(params["padding"]):
        dilation = params.get("window_dilation", unit_dilations)[i]
        extent = (params["window_dimensions"][i] - 1) * dilation + 1
        input_dilation = params.get("base_dilation", unit_dilations)[i]
        alignment.add_axis((i, i), low, extent, params["window_strides"][i], input_dilation)
    return alignment


@register_rule("reduce_window_sum", "reduce_window_max", "reduce_window_min")
def lower_reduce_window(bucket: Bucket, op: Apply, x: Any) -> Any:
    is_sum = op.name == "reduce_window_sum"
    identity = 0 if is_sum else get_dtype_extremes(x.dtype)[op.name == "reduce_window_min"]
    shapes = op.operands[0].shape, op.output.shape
    alignment = _align_pooling_input(bucket, op, x, shapes, identity)
    (output,) = bind_padded_operands(
        bucket, op, alignment.shift_input(), padding=tuple(alignment.padding)
    )
    return alignment.shift_output(output)


@register_rule("reduce_window")
def lower_variadic_reduce_window(bucket: Bucket, op: Apply, *operands: Any) -> Any:
    """XLA extends each array with its initial value, so that is what the padding must contain."""
    arrays, initials = operands[: len(op.outputs)], operands[len(op.outputs) :]
    shapes = op.operands[0].shape, op.output.shape
    alignments = [
        _align_pooling_input(bucket, op, x, shapes, initial)
        for x, initial in zip(arrays, initials, strict=True)
    ]
    inputs, padding = [x.shift_input() for x in alignments], tuple(alignments[0].padding)
    outputs = bind_padded_operands(bucket, op, *inputs, *initials, padding=padding)
    return list(map(alignments[0].shift_output, outputs))


@register_rule("select_and_scatter_add")
def lower_select_and_scatter_add(bucket: Bucket, op: Apply, source: Any, x: Any) -> Any:
    """Scatter `source`, which has one element for each window of `x`, to the selected elements."""
    params, (source_shape, shape) = op.params, (var.shape for var in op.operands)
    identity = get_dtype_extremes(x.dtype)[params["select_prim"] is lax.le_p]
    alignment = _align_pooling_input(bucket, op, x, (shape, source_shape), identity)
    x, padding = alignment.shift_input(), tuple(alignment.padding)
    axes = zip(x.shape, padding, params["window_dimensions"], params["window_strides"], strict=True)
    counts = tuple((n + sum(widths) - size) // stride + 1 for n, widths, size, stride in axes)
    source = resize_buffer(bucket.mask_padding(source, source_shape, range(x.ndim), 0), counts)
    (output,) = bind_padded_operands(bucket, op, source, x, padding=padding)
    return alignment.undo_input_shift(output)
