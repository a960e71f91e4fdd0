"""A convolution and its two gradients, lowered to XLA's convolution."""

import enum
from collections.abc import Collection, Mapping, Sequence

import attrs
import jax
from jax import lax

from graphlax_nn.arrays import Shape, apply_transpose
from graphlax_nn.windows import Window, pad_spatial_axes


class Role(enum.IntEnum):
    """The three arrays of a convolution. A gradient has the same role as its primal."""

    INPUT = 0
    FILTER = 1
    OUTPUT = 2

    @classmethod
    def find_missing_role(cls, roles: Collection["Role"]) -> "Role":
        return next(role for role in cls if role not in roles)


@attrs.frozen
class Convolution:
    """The geometry of a channels-last convolution.

    Input `x` is `[batch_size, *lengths, input_depth]`. Filter `w` is `[*sizes, input_depth /
    group_count, output_depth]`. Output `y` and its gradient `g` are `[batch_size, *output_lengths,
    output_depth]`.
    """

    window: Window
    batch_size: int
    input_depth: int
    output_depth: int
    group_count: int

    @property
    def input_shape(self) -> Shape:
        return (self.batch_size, *self.window.input_lengths, self.input_depth)

    @property
    def filter_shape(self) -> Shape:
        return (*self.window.sizes, self.input_depth // self.group_count, self.output_depth)

    @property
    def output_shape(self) -> Shape:
        return (self.batch_size, *self.window.output_lengths, self.output_depth)

    def get_shape(self, role: Role) -> Shape:
        return (self.input_shape, self.filter_shape, self.output_shape)[role]

    def compute_missing_operand(self, operands: Mapping[Role, jax.Array]) -> jax.Array:
        """Return the array of the one role that is not in `operands`."""
        methods = self.compute_input_gradient, self.compute_filter_gradient, self.compute_output
        return methods[Role.find_missing_role(operands)](
            *(operands[role] for role in sorted(operands))
        )

    @property
    def is_single_matmul(self) -> bool:
        """Whether no input pixel is read twice, so that the convolution is one matmul."""
        return self.group_count == 1 and (self.window.is_tiling or self.window.tap_count == 1)

    def compute_output(self, x: jax.Array, w: jax.Array) -> jax.Array:
        return compute_xla_convolution(self.window, x, w, group_count=self.group_count)

    def compute_input_gradient(self, w: jax.Array, g: jax.Array) -> jax.Array:
        return apply_transpose(lambda x: self.compute_output(x, w), self.input_shape, g)

    def compute_filter_gradient(self, x: jax.Array, g: jax.Array) -> jax.Array:
        return apply_transpose(lambda w: self.compute_output(x, w), self.filter_shape, g)


def compute_xla_convolution(
    window: Window,
    x: jax.Array,
    w: jax.Array,
    *,
    input_dilation: Shape | None = None,
    group_count: int = 1,
) -> jax.Array:
    """Convolve `x` with `w`. `input_dilation` is the distance between the elements of `x`."""
    if not all(axis.has_static_padding for axis in window.axes):
        return _convolve_with_separate_padding(window, x, w, input_dilation, group_count)
    return _convolve(window, window.padding, x, w, input_dilation, group_count)


def _convolve_with_separate_padding(
    window: Window, x: jax.Array, w: jax.Array, input_dilation: Shape | None, group_count: int
) -> jax.Array:
    """Apply symbolic padding with `lax.pad`, since `lax.conv_general_dilated` rejects it."""
    if input_dilation is None:
        # With no element after the last window, JAX's transposes have static padding as well.
        x = Window(axis.trim_to_last_window() for axis in window.axes).pad_input(x)
        return _convolve(window, [(0, 0)] * len(window.axes), x, w, None, group_count)
    # A dilated input has stride 1, so the result is a shifted part of the full convolution.
    widths = [axis.dilated_size - 1 for axis in window.axes]
    full = _convolve(window, [(n, n) for n in widths], x, w, input_dilation, group_count)
    pairs = zip(window.padding, widths, strict=True)
    return pad_spatial_axes(full, 0, [(before - n, after - n, 0) for (before, after), n in pairs])


def _convolve(
    window: Window,
    padding: Sequence[tuple[int, int]],
    x: jax.Array,
    w: jax.Array,
    input_dilation: Shape | None,
    group_count: int,
) -> jax.Array:
    spatial = "DHW"[-len(window.axes) :]
    layouts = f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"
    return lax.conv_general_dilated(
        x, w, window.strides, padding, input_dilation, window.dilations, layouts, group_count
    )
