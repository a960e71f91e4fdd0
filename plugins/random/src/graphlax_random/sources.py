"""The sources of a stream: seed inputs or attributes, a key and counter, a Generator, or `rng`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from graphlax import InvalidArgumentError, Undefined, UnsupportedOpError, XlaOpKernelContext
from graphlax_random.philox import Stream, join_words
from graphlax_random.registry import family
from graphlax_random.variates import draw_bits, make_stream_positions

PHILOX, THREEFRY, AUTO_SELECT = 1, 2, 3
SEED_SCRAMBLING_KEY = 0x02461E29_3EC8F720
BLOCKS_PER_OUTPUT = 256  # TensorFlow's reservation for an output that may take many attempts.


def open_stream(
    ctx: XlaOpKernelContext, output_count: int, *, block_count: int | None = None
) -> Stream:
    """Return the stream of any random op, and reserve a part of it for this execution.

    A Generator or a seeded op reserves `BLOCKS_PER_OUTPUT` blocks per output. A seeded op for which
    TensorFlow reserves another amount passes that as `block_count`.
    """
    if ctx.has_input("seed"):
        return _derive_stream_from_seed(ctx.input("seed"))
    if ctx.has_input("key"):
        return _read_keyed_stream(ctx)
    if ctx.has_input("resource"):
        return _advance_generator(ctx, jnp.asarray(output_count, np.uint64))
    if not has_seed_attributes(ctx):
        return _derive_stream_from_rng(ctx)
    if block_count is None:
        block_count = output_count * BLOCKS_PER_OUTPUT
    return make_seeded_stream(ctx, ctx.advance_counter(block_count))


def has_seed_attributes(ctx: XlaOpKernelContext) -> bool:
    """Return whether the op has a non-zero `seed` or `seed2` attribute."""
    return ctx.has_attr("seed") and bool(ctx.attr("seed") or ctx.attr("seed2"))


def make_seeded_stream(ctx: XlaOpKernelContext, first_block: Array) -> Stream:
    """Return the stream whose key is `seed` and whose counter is (`first_block`, `seed2`)."""
    seed, seed2 = (jnp.asarray(ctx.attr(name) % 2**64, np.uint64) for name in ("seed", "seed2"))
    return Stream(first_block, seed2, seed)


@family.kernel("StatelessRandomGetAlg")
def lower_get_algorithm(ctx: XlaOpKernelContext) -> Array:
    return jnp.asarray(PHILOX, np.int32)


@family.kernel("StatelessRandomGetKeyCounter")
def lower_get_key_counter(ctx: XlaOpKernelContext) -> tuple[Array, Array]:
    low, high, key = _derive_stream_from_seed(ctx.input("seed"))
    return key.reshape(1), jnp.stack([low, high])


@family.kernel("StatelessRandomGetKeyCounterAlg")
def lower_get_key_counter_algorithm(ctx: XlaOpKernelContext) -> tuple[Array, Array, Array]:
    return *lower_get_key_counter(ctx), lower_get_algorithm(ctx)


@family.kernel("RngSkip")
def lower_rng_skip(ctx: XlaOpKernelContext) -> None:
    _advance_generator(ctx, ctx.input("delta", rank=0).astype(np.uint64))


@family.kernel("RngReadAndSkip")
def lower_rng_read_and_skip(ctx: XlaOpKernelContext) -> Array:
    return jnp.stack(_advance_generator(ctx, ctx.input("delta", rank=0))).astype(np.int64)


def _derive_stream_from_seed(seed: Array) -> Stream:
    """Return the stream of `seed`, encrypted first so that similar seeds are uncorrelated."""
    if seed.shape != (2,):
        raise InvalidArgumentError(f"seed must have shape [2], got shape {list(seed.shape)}")
    low, high = _unpack_prefix(seed, 2)
    scrambler = Stream(low, high, jnp.asarray(SEED_SCRAMBLING_KEY, np.uint64))
    key, high = _unpack_prefix(draw_bits(scrambler, make_stream_positions((2,)), np.uint64), 2)
    return Stream(jnp.zeros((), np.uint64), high, key)


def _read_keyed_stream(ctx: XlaOpKernelContext) -> Stream:
    _require_philox_algorithm(ctx, "alg")
    key, counter = ctx.input("key"), ctx.input("counter")
    if key.shape != (1,):
        raise InvalidArgumentError(f"key must have shape [1], got shape {list(key.shape)}")
    if counter.ndim != 1 or counter.size < 2:
        raise InvalidArgumentError(
            f"counter must be a vector of at least 2 elements, got shape {list(counter.shape)}"
        )
    return Stream(*_unpack_prefix(counter, 2), *_unpack_prefix(key, 1))


def _advance_generator(ctx: XlaOpKernelContext, output_count: Array) -> Stream:
    """Return a Generator's stream, and advance its variable past `output_count` outputs.

    The first three elements of the variable are the fields of a `Stream`.
    """
    _require_philox_algorithm(ctx, "alg" if ctx.has_input("alg") else "algorithm")
    variable = ctx.resource("resource")
    state = variable.value
    if isinstance(state, Undefined):
        raise InvalidArgumentError(
            "input 'resource' is an uninitialized variable, but must contain an int64 RNG state"
        )
    if state.dtype != np.int64 or state.ndim != 1:
        raise InvalidArgumentError(
            f"resource must contain an int64 vector, got {state.dtype}{list(state.shape)}"
        )
    if state.size < 3:
        raise InvalidArgumentError(
            f"resource must contain at least 3 elements for the Philox algorithm, got {state.size}"
        )
    stream = Stream(*_unpack_prefix(state, 3))
    advanced = jnp.stack(stream.skip_blocks(output_count * BLOCKS_PER_OUTPUT)).astype(np.int64)
    variable.value = jnp.concatenate([advanced, state[3:]])
    return stream


def _derive_stream_from_rng(ctx: XlaOpKernelContext) -> Stream:
    """Return a stream with a new key from `ctx.random_key()`."""
    words, zero = jax.random.key_data(ctx.random_key()), jnp.zeros((), np.uint64)
    return Stream(zero, zero, join_words(words[0], words[1]))


def _require_philox_algorithm(ctx: XlaOpKernelContext, name: str) -> None:
    algorithm = ctx.input(name, rank=0)
    if ctx.try_constant(algorithm) == THREEFRY:
        raise UnsupportedOpError(
            f"{name} must be {PHILOX} (Philox) or {AUTO_SELECT} (auto-select), "
            f"got {THREEFRY} (ThreeFry), which TensorFlow implements only with XLA"
        )
    is_philox = (algorithm == PHILOX) | (algorithm == AUTO_SELECT)
    ctx.check(
        is_philox,
        f"{name} must be {PHILOX} (Philox) or {AUTO_SELECT} (auto-select), got {{}}",
        algorithm,
    )


def _unpack_prefix(vector: Array, count: int) -> list[Array]:
    vector = vector.astype(np.uint64)
    return [lax.index_in_dim(vector, index, keepdims=False) for index in range(count)]
