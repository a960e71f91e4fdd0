"""The interface between a kernel and the compiler."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax.dimensions.scope import is_known_equal
from graphlax.graph import Graph, Node
from graphlax.node_context import NodeContext

# A template for `str.format`, or a function. Either receives NumPy arrays, only on failure.
Message = str | Callable[..., str]


class Compiler(Protocol):
    """The compiler services to which an `XlaOpKernelContext` delegates."""

    @property
    def has_runtime_checks(self) -> bool: ...
    @property
    def backend(self) -> str: ...
    @property
    def supports_host_callbacks(self) -> bool: ...
    def try_get_constant(self, value: Any) -> np.ndarray | None: ...
    def is_shape_arithmetic(self, value: Any) -> bool: ...
    def resolve_constant(
        self, value: Any, speculate: Any, input_name: str | None
    ) -> np.ndarray: ...
    def insert_graph_break(self, size: Any, intermediates: Any) -> tuple[np.ndarray, Any]: ...
    def choose_capacity(self, required_length: Any, current_capacity: int, /) -> int: ...
    def resolve_length(self, length: Any) -> int: ...
    def add_check(self, ok: Any, message: Message, values: Sequence[Any]) -> None: ...
    def add_effect(self, callback: Callable[..., None], values: Sequence[Any]) -> None: ...
    def draw_random_key(self) -> jax.Array: ...
    def advance_counter(self, increment: Any) -> jax.Array: ...
    def call_function(self, function: Graph, operands: Sequence[Any]) -> list[Any]: ...
    def call_pure_function(
        self, function: Graph, operands: Sequence[Any], check_if: Any
    ) -> list[Any]: ...


class XlaOpKernelContext(NodeContext):
    """A node's inputs and attributes, by their TensorFlow names, and the compiler's services.

    A kernel is a pure function of its context. The core may trace it several times for one node,
    or once for many equal nodes. It runs with 64-bit types enabled, so it must specify every dtype.

    `attrs_read` is the set of names passed to `attr`. After the kernel returns, the core rejects
    any other attribute that has a non-default value and that the kernel does not declare ignored.
    """

    def __init__(self, node: Node, operands: Sequence[Any], compiler: Compiler) -> None:
        """Assign the flat list `operands` to the inputs in the op definition of `node`."""
        super().__init__(node, operands)
        self._compiler = compiler

    @property
    def backend(self) -> str:
        """The target platform of the compilation: "cpu", "gpu" or "tpu"."""
        return self._compiler.backend

    @property
    def checks(self) -> bool:
        """Whether run-time checks are enabled. If not, `check` does nothing."""
        return self._compiler.has_runtime_checks

    @property
    def supports_host_callbacks(self) -> bool:
        """Whether the program can call Python. It is False in an exported program."""
        return self._compiler.supports_host_callbacks

    def constant_input(self, name: str, *, rank: int | None = None) -> np.ndarray:
        """Return `constant(input(name, rank=rank))`, for an input that determines a shape."""
        return self._compiler.resolve_constant(self.input(name, rank=rank), None, name)

    def constant_ints(self, name: str, *, rank: int | None = None) -> tuple[int, ...]:
        """Return `constant_input` as a flat tuple. A size may be a symbolic dimension."""
        return tuple(self.constant_input(name, rank=rank).ravel().tolist())

    def constant(self, value: Any, *, speculate: Any = None) -> np.ndarray:
        """Return `value`, an input or an array computed from the inputs, as a NumPy array.

        For run-time integers, its elements may be symbolic dimensions. Otherwise a run-time value
        inserts a graph break. So request little: a count, not the mask that it counts. With
        `speculate`, the core first compiles for that value under a guard, and inserts the break
        only if the guard fails. Under the caller's `jax.jit`, a break raises `DynamicShapeError`.
        """
        inputs = ((name, self.inputs(name)) for name in self._slices)
        names = (name for name, xs in inputs if len(xs) == 1 and xs[0] is value)
        return self._compiler.resolve_constant(value, speculate, next(names, None))

    def cut(self, size: Any, found: Any) -> tuple[np.ndarray, Any]:
        """Return `constant(size)` and the pytree of arrays `found`, carried across the graph break.

        Use it to compute a result at its maximum size and then slice it to `size`. If the rest of
        the kernel uses only the returned values, the computation of `found` is compiled and run
        once, for any `size`.
        """
        return self._compiler.insert_graph_break(size, found)

    def try_constant(self, value: Any) -> np.ndarray | None:
        """Return `value` as a NumPy array if it is a compile-time constant, and else None.

        It never inserts a graph break. Use it to select a faster lowering.
        """
        return self._compiler.try_get_constant(value)

    def is_shape_arithmetic(self, value: Any) -> bool:
        """Return whether only sizes and constants determine `value`.

        For static shapes, TensorFlow's graph optimizer folds such a value into a constant.
        """
        return self._compiler.is_shape_arithmetic(value)

    def capacity(self, required_length: Any, current_capacity: int) -> int:
        """Return the static capacity for a buffer that must contain `required_length` elements.

        `required_length` is an integer scalar array. The result is at least `current_capacity`. If
        the length is a run-time value with no small bound, the core chooses a capacity under a
        guard, and reruns with a larger one on overflow. Under the caller's `jax.jit` it cannot
        rerun, and uses `max_list_size`.
        """
        return self._compiler.choose_capacity(required_length, current_capacity)

    def length(self, length: Any) -> int:
        """Return the scalar `length`, the row count of the node's first output, as an integer.

        It is `constant(length)`, with one exception: under the caller's `jax.jit`, if the model
        only returns that output, the result may be `max_list_size`. The kernel must then fill the
        rows from `length` on with zeros.
        """
        return self._compiler.resolve_length(length)

    def check(self, ok: Any, message: Message, *values: Any) -> None:
        """Raise `InvalidArgumentError` at run time unless every element of `ok` is true.

        `message` is a `str.format` template or a function, and receives `values`, which are small
        arrays, as NumPy arrays. The kernel's code still runs after a failure, so it must terminate
        for any input. Call this outside of the kernel's own `lax` loops.
        """
        self._compiler.add_check(ok, message, values)

    def check_indices(
        self, indices: Any, limit: Any, name: str = "indices", start: int = 0
    ) -> None:
        """Check at run time that `start <= indices < limit`. `limit` may broadcast to `indices`.

        The message reports the first invalid index, and refers to `indices` as `name`.
        """
        if is_known_equal(indices.size, 0) or not self.checks:
            return
        # Every gather and scatter calls this, and `lax` traces several times as fast as `jnp`.
        shape, limit = indices.shape, jnp.asarray(limit)
        can_use_int32 = np.can_cast(indices.dtype, np.int32)
        dtype = jnp.result_type(np.int32 if can_use_int32 else np.int64, limit)
        indices, limit = (lax.convert_element_type(x, dtype) for x in (indices, limit))
        limit = jnp.broadcast_to(limit, shape) if limit.ndim else limit
        is_valid = lax.bitwise_and(
            lax.ge(indices, np.asarray(start, dtype)), lax.lt(indices, limit)
        )

        def format_message(flat_index: np.ndarray, index: np.ndarray, end: np.ndarray) -> str:
            coordinates = ",".join(map(str, np.unravel_index(flat_index, shape))) if shape else ""
            subscript = f"[{coordinates}]" if shape else ""
            return f"{name}{subscript} = {index} is not in [{start}, {end})"

        first_invalid = (
            np.int32(0)
            if is_known_equal(indices.size, 1)
            else lax.argmin(_flatten_array(is_valid), 0, np.int32)
        )
        index, end = _select_element(indices, first_invalid), _select_element(limit, first_invalid)
        self.check(is_valid, format_message, first_invalid, index, end)

    def effect(self, callback: Callable[..., None], *values: Any) -> None:
        """Call `callback` on the host with NumPy `values`, once per execution and in order."""
        self._compiler.add_effect(callback, values)

    def random_key(self) -> jax.Array:
        """Return a JAX PRNG key that is distinct for each call and for each loop iteration."""
        return self._compiler.draw_random_key()

    def advance_counter(self, increment: Any) -> jax.Array:
        """Add the scalar `increment` to this node's uint64 counter, and return its previous value.

        A stateful node with a non-zero `seed` or `seed2` attribute has a counter. It starts at 0,
        and persists across loop iterations and direct calls. In `Function.apply` it starts at a
        hash of `rng` instead. Call this outside of the kernel's own `lax` loops.
        """
        return self._compiler.advance_counter(increment)

    def call(self, function: Graph, *operands: Any) -> list[Any]:
        """Call `function`, a function attribute, with `operands`, and return its results.

        The call includes the function's checks, effects and writes to resources.
        """
        return self._compiler.call_function(function, operands)

    def pure_function(self, function: Graph) -> Callable[..., list[Any]]:
        """Return the attribute `function` as a stateless JAX function, such as a reducer.

        The result takes the operands and returns a list. It performs the function's checks only if
        it is called with `check_if`, a boolean scalar, and that is true. A failure then raises from
        a host callback, so it also works in a derivative rule.
        """

        def call_function(*operands: Any, check_if: Any = None) -> list[Any]:
            return self._compiler.call_pure_function(function, operands, check_if)

        return call_function


def _flatten_array(x: jax.Array) -> jax.Array:
    return lax.reshape(x, [x.size])


def _select_element(x: jax.Array, flat_index: Any) -> jax.Array:
    """Return the element of `x` at `flat_index`. A scalar `x` is broadcast."""
    if not x.ndim:
        return x
    element = lax.dynamic_slice(_flatten_array(x), [flat_index], [1], allow_negative_indices=False)
    return lax.reshape(element, [])
