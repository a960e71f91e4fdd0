"""DrawBoundingBoxes: one-pixel outlines, where later boxes overwrite earlier ones."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import InvalidArgumentError, XlaOpKernelContext
from graphlax_image.arguments import read_input_with_shape
from graphlax_image.registry import family

DEFAULT_COLORS = {
    "yellow": (1, 1, 0),
    "blue": (0, 0, 1),
    "red": (1, 0, 0),
    "lime": (0, 1, 0),
    "purple": (0.5, 0, 0.5),
    "olive": (0.5, 0.5, 0),
    "maroon": (0.5, 0, 0),
    "navy": (0, 0, 0.5),
    "aqua": (0, 1, 1),
    "fuchsia": (1, 0, 1),
}
NO_BOX = -1


@family.kernel("DrawBoundingBoxes", "DrawBoundingBoxesV2")
def lower_draw_bounding_boxes(ctx: XlaOpKernelContext) -> jax.Array:
    x = ctx.input("images", rank=4)
    batch_size, height, width, depth = x.shape
    if depth not in (1, 3, 4):
        raise InvalidArgumentError(
            f"images.shape[3] (depth) must be 1, 3 or 4, got shape {list(x.shape)}"
        )
    boxes = read_input_with_shape(ctx, "boxes", batch_size, None, 4)
    colors = _read_colors(ctx, depth).astype(x.dtype)
    corners = (boxes * jnp.array([height - 1, width - 1] * 2, np.float32)).astype(np.int32)
    rows, columns = lax.iota(np.int32, height)[:, None], lax.iota(np.int32, width)

    def draw_box(
        color_indices: jax.Array, box: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, None]:
        box_index, (top, left, bottom, right) = box
        is_inside = (rows >= top) & (rows <= bottom) & (columns >= left) & (columns <= right)
        is_on_edge = (rows == top) | (rows == bottom) | (columns == left) | (columns == right)
        return jnp.where(is_inside & is_on_edge, box_index % colors.shape[0], color_indices), None

    initial_indices = jnp.full((batch_size, height, width), NO_BOX, np.int32)
    scan_inputs = lax.iota(np.int32, boxes.shape[1]), jnp.moveaxis(corners, 0, -1)[..., None, None]
    color_indices, _ = lax.scan(draw_box, initial_indices, scan_inputs)
    return jnp.where(color_indices[..., None] == NO_BOX, x, colors[color_indices])


def _read_colors(ctx: XlaOpKernelContext, depth: int) -> jax.Array:
    """Return the input `colors`, or else the defaults: opaque, and white if `depth` is 1."""
    if ctx.has_input("colors"):
        colors = ctx.input("colors", rank=2)
        if colors.shape[1] < depth:
            raise InvalidArgumentError(
                f"colors.shape[1] must be >= the {depth} channels of images, got shape "
                f"{list(colors.shape)}"
            )
        if colors.size != 0:
            return colors[:, :depth]
    if depth == 1:
        return jnp.ones((1, 1), np.float32)
    return jnp.array([(*rgb, 1)[:depth] for rgb in DEFAULT_COLORS.values()], np.float32)
