"""Reading and validating inputs. Images are [batch, height, width, channels]."""

from typing import Any

import jax

from graphlax import InvalidArgumentError, XlaOpKernelContext


def read_image_input(ctx: XlaOpKernelContext, name: str) -> jax.Array:
    x: jax.Array = ctx.input(name, rank=4)
    if 0 in x.shape[1:3]:
        raise InvalidArgumentError(
            f"{name} must have non-zero height and width, got shape {list(x.shape)}"
        )
    return x


def read_resize_input(ctx: XlaOpKernelContext) -> jax.Array:
    """Return the input `images`, of which only the batch dimension may be empty."""
    x = read_image_input(ctx, "images")
    if x.shape[-1] == 0:
        raise InvalidArgumentError(
            f"images must have at least one channel, got shape {list(x.shape)}"
        )
    return x


def read_input_with_shape(ctx: XlaOpKernelContext, name: str, *shape: int | None) -> jax.Array:
    """Return the input `name`, which must have `shape`. A None dimension matches any size."""
    x: jax.Array = ctx.input(name)
    if x.ndim != len(shape) or any(a not in (None, b) for a, b in zip(shape, x.shape, strict=True)):
        expected = str(list(shape)).replace("None", "?")
        raise InvalidArgumentError(f"{name} must have shape {expected}, got {list(x.shape)}")
    return x


def read_output_size(ctx: XlaOpKernelContext, name: str) -> tuple[int, int]:
    read_input_with_shape(ctx, name, 2)
    height, width = ctx.constant_ints(name)
    if height <= 0 or width <= 0:
        raise InvalidArgumentError(f"{name} must be positive, got {[height, width]}")
    return height, width


def select_option_by_attr(ctx: XlaOpKernelContext, name: str, options: dict[str, Any]) -> Any:
    """Return the value in `options` whose key is the string attribute `name`."""
    if (key := ctx.attr(name)) not in options:
        raise InvalidArgumentError(f"{name} must be one of {', '.join(options)}, got {key!r}")
    return options[key]
