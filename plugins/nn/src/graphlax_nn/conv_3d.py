"""The CPU lowering of a 3-D convolution, as 2-D convolutions."""

import jax
import jax.numpy as jnp
from jax import lax

from graphlax_nn.arrays import apply_transpose, sum_arrays
from graphlax_nn.conv_cpu import CpuConvolution
from graphlax_nn.conv_xla import Convolution
from graphlax_nn.windows import Axis, Window


class DecomposedConvolution3D(Convolution):
    """A 3-D convolution computed as a sum of 2-D convolutions, one per filter plane."""

    def compute_output(self, x: jax.Array, w: jax.Array) -> jax.Array:
        return sum_arrays(map(self.convolution_2d.compute_output, self.slice_planes(x), w)).reshape(
            self.output_shape
        )

    def compute_input_gradient(self, w: jax.Array, g: jax.Array) -> jax.Array:
        parts = [
            self.convolution_2d.compute_input_gradient(plane, lax.collapse(g, 0, 2)) for plane in w
        ]
        return apply_transpose(self.slice_planes, self.input_shape, parts)

    def compute_filter_gradient(self, x: jax.Array, g: jax.Array) -> jax.Array:
        g = lax.collapse(g, 0, 2)
        return jnp.stack(
            [
                self.convolution_2d.compute_filter_gradient(plane, g)
                for plane in self.slice_planes(x)
            ]
        )

    @property
    def convolution_2d(self) -> CpuConvolution:
        first_axis, *other_axes = self.window.axes
        batch_size = self.batch_size * first_axis.output_length
        return CpuConvolution(
            Window(other_axes), batch_size, self.input_depth, self.output_depth, self.group_count
        )

    def slice_planes(self, x: jax.Array) -> list[jax.Array]:
        """Return the batch of 2-D images of `x` that each filter plane is applied to."""
        first_axis, *other_axes = self.window.axes
        window = Window([first_axis, *(Axis(axis.length) for axis in other_axes)])
        return [lax.collapse(tap, 0, 2) for tap in window.extract_taps(x)]
