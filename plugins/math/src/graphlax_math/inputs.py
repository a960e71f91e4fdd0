"""Reading and validating the inputs that many ops share."""

from jax import Array

from graphlax import InvalidArgumentError, XlaOpKernelContext


def read_size(ctx: XlaOpKernelContext, name: str) -> int:
    (size,) = ctx.constant_ints(name, rank=0)
    if size < 0:
        raise InvalidArgumentError(f"{name} must be non-negative, got {size}")
    return size


def read_axis(ctx: XlaOpKernelContext, name: str, rank: int) -> int:
    (axis,) = ctx.constant_ints(name, rank=0)
    if not -rank <= axis < rank:
        raise InvalidArgumentError(f"{name} must be in the range [{-rank}, {rank}), got {axis}")
    return axis % rank


def require_same_shape(names: str, *operands: Array) -> None:
    if any(x.shape != operands[0].shape for x in operands):
        shapes = " and ".join(str(list(x.shape)) for x in operands)
        raise InvalidArgumentError(
            f"{names} must have the same size and shape, got shapes {shapes}"
        )


def require_sparse_tensor(names: str, indices: Array, values: Array, shape: Array) -> None:
    if values.ndim != 1 or shape.ndim != 1 or indices.shape != (*values.shape, *shape.shape):
        raise InvalidArgumentError(
            f"{names} of a sparse tensor must have shapes [N, rank], [N] and "
            f"[rank], got {list(indices.shape)}, {list(values.shape)} and {list(shape.shape)}"
        )
