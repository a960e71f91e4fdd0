"""Discrete Fourier transforms."""

import functools
from collections.abc import Callable, Sequence

import attrs
import jax
import jax.numpy as jnp
import numpy as np

from graphlax import InvalidArgumentError, XlaOpKernelContext, is_known_equal
from graphlax_signal.registry import family


@attrs.frozen
class Transform:
    """One direction of the transform. A real signal has only half a spectrum on its last axis."""

    function: Callable[[jax.Array, Sequence[int], Sequence[int]], jax.Array]
    has_real_input: bool = False
    has_real_output: bool = False

    def make_kernel(self, rank: int | None) -> Callable[[XlaOpKernelContext], jax.Array]:
        """Return a kernel for the last `rank` axes, or for the input `axes` if `rank` is None."""
        return lambda ctx: self._lower_transform(ctx, _read_axes(ctx, rank))

    def _lower_transform(self, ctx: XlaOpKernelContext, axes: Sequence[int]) -> jax.Array:
        x, lengths = ctx.input("input"), _read_fft_lengths(ctx, axes)
        dtype = np.dtype(ctx.output_dtype())  # type: ignore[arg-type]
        if np.finfo(dtype).bits != np.finfo(x.dtype).bits:
            raise InvalidArgumentError(
                f"Treal and Tcomplex must have the same precision, got input dtype {x.dtype} and "
                f"output dtype {dtype}"
            )
        *leading, last = lengths
        spectrum_lengths = [*leading, 0 if last == 0 else last // 2 + 1]
        if self.has_real_input or self.has_real_output:
            min_sizes = spectrum_lengths if self.has_real_output else lengths
            _require_min_sizes(x, axes, min_sizes, lengths)
        if is_known_equal(x.size, 0) or 0 in lengths:
            sizes = dict(
                zip(axes, spectrum_lengths if self.has_real_input else lengths, strict=True)
            )
            return jnp.zeros([sizes.get(axis, size) for axis, size in enumerate(x.shape)], dtype)
        return self.function(x, lengths, axes)


def _read_axes(ctx: XlaOpKernelContext, rank: int | None) -> list[int]:
    shape = ctx.input_shape("input")
    axes = ctx.constant_ints("axes") if rank is None else range(-rank, 0)
    if len(shape) < len(axes):
        raise InvalidArgumentError(f"input must have rank >= {len(axes)}, got shape {list(shape)}")
    if not axes or not all(-len(shape) <= axis < len(shape) for axis in axes):
        raise InvalidArgumentError(
            f"axes must be non-empty and in [{-len(shape)}, {len(shape)}), got {list(axes)}"
        )
    return [axis % len(shape) for axis in axes]


def _read_fft_lengths(ctx: XlaOpKernelContext, axes: Sequence[int]) -> Sequence[int]:
    if not ctx.has_input("fft_length"):
        return [ctx.input_shape("input")[axis] for axis in axes]
    if ctx.input_shape("fft_length") != (len(axes),):
        raise InvalidArgumentError(
            f"fft_length must have shape [{len(axes)}], got {list(ctx.input_shape('fft_length'))}"
        )
    lengths = ctx.constant_ints("fft_length")
    if any(length < 0 for length in lengths):
        raise InvalidArgumentError(f"fft_length must be >= 0, got {list(lengths)}")
    return lengths


def _require_min_sizes(
    x: jax.Array, axes: Sequence[int], sizes: Sequence[int], fft_length: Sequence[int]
) -> None:
    """Raise if `x` is non-empty but shorter than `sizes` along `axes`.

    The real transforms only crop. Their padding is a separate op that `tf.signal` adds.
    """
    for axis, size in zip(axes, sizes, strict=True):
        if 0 < x.shape[axis] < size:
            raise InvalidArgumentError(
                f"input.shape[{axis}] must be at least {size} for fft_length={list(fft_length)}, "
                f"got shape {list(x.shape)}"
            )


TRANSFORMS = {
    "FFT": Transform(jnp.fft.fftn),
    "IFFT": Transform(jnp.fft.ifftn),
    "RFFT": Transform(jnp.fft.rfftn, has_real_input=True),
    "IRFFT": Transform(jnp.fft.irfftn, has_real_output=True),
}
RANKS = {"": 1, "2D": 2, "3D": 3}
register_kernel = functools.partial(
    family.kernel, static_shape_reason="padding would change the length of the transform"
)

for name, transform in TRANSFORMS.items():
    register_kernel(f"{name}ND")(transform.make_kernel(None))
    for suffix, rank in RANKS.items():
        deprecated_ops = [f"Batch{name}{suffix}"] if name in ("FFT", "IFFT") else []
        register_kernel(name + suffix, *deprecated_ops)(transform.make_kernel(rank))
