"""The output shape of a random op, split into sample dimensions and batch dimensions."""

import math

import attrs
import numpy as np
from jax import Array, lax

from graphlax import InvalidArgumentError, XlaOpKernelContext

Shape = tuple[int, ...]


def read_shape(ctx: XlaOpKernelContext) -> Shape:
    shape = ctx.constant_ints("shape", rank=1)
    for size in shape:
        if size < 0:
            raise InvalidArgumentError(
                f"every dimension in shape must be >= 0, got shape={list(shape)}"
            )
    return shape


@attrs.frozen
class SampleLayout:
    """An output of shape `samples + batch`, where the parameters have the shape `batch`."""

    samples: Shape
    batch: Shape

    @property
    def shape(self) -> Shape:
        return self.samples + self.batch

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def compute_output_indices(self) -> Array:
        """Return the index of each output in TensorFlow's order, which is batch-major."""
        counts = math.prod(self.batch), math.prod(self.samples)
        return lax.iota(np.uint64, self.size).reshape(counts).T.reshape(self.shape)


def read_sample_layout(ctx: XlaOpKernelContext, *parameters: Array) -> SampleLayout:
    """Split the input `shape` into sample dimensions and the broadcast shape of `parameters`.

    `shape` includes the batch dimensions, except in ops that have seed attributes.
    """
    shape, batch = read_shape(ctx), lax.broadcast_shapes(*(x.shape for x in parameters))
    if ctx.has_attr("seed"):
        return SampleLayout(shape, batch)
    layout = SampleLayout(shape[: len(shape) - len(batch)], batch)
    if layout.shape != shape:
        raise InvalidArgumentError(
            "shape must end with the broadcast shape of the distribution parameters, "
            f"{list(batch)}, got shape={list(shape)}"
        )
    return layout
