"""The ops that translate axes and sizes from one data format to another."""

import jax
import jax.numpy as jnp
import numpy as np

from graphlax import XlaOpKernelContext
from graphlax_nn.registry import family
from graphlax_nn.validation import check_argument


def read_formats(ctx: XlaOpKernelContext) -> tuple[str, str]:
    source, target = ctx.attr("src_format"), ctx.attr("dst_format")
    check_argument(len(source) in (4, 5), f"src_format must have length 4 or 5, got {source!r}")
    check_argument(
        sorted(source) == sorted(target),
        f"dst_format must be a permutation of src_format={source!r}, got {target!r}",
    )
    return source, target


@family.kernel("DataFormatDimMap")
def lower_data_format_dim_map(ctx: XlaOpKernelContext) -> jax.Array:
    x = ctx.input("x")
    source, target = read_formats(ctx)
    target_axes = jnp.asarray([target.index(letter) for letter in source], x.dtype)
    return target_axes[x % len(source)]


@family.kernel("DataFormatVecPermute")
def lower_data_format_vec_permute(ctx: XlaOpKernelContext) -> jax.Array:
    x = ctx.input("x")
    source, target = read_formats(ctx)
    rank = len(source)
    check_argument(
        x.ndim > 0 and x.shape[0] in (rank, rank - 2) and x.shape[1:] in ((), (2,)),
        f"x must have shape [N] or [N, 2] with N = {rank - 2} or {rank}, got shape {list(x.shape)}",
    )
    if x.shape[0] < rank:
        source, target = (name.replace("N", "").replace("C", "") for name in (source, target))
    return x[np.array([source.index(letter) for letter in target], np.int32)]
