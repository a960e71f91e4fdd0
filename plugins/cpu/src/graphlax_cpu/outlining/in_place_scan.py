"""Lowers a scan so that each iteration, with its slice reads and writes, is one region."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from graphlax.extend import Loop, lower_scan
from graphlax_cpu.outlining import outlined_call

# Takes the constants, the state and the input slices. Returns the next state and the output slices.
Step = Callable[[list[Any], list[Any], list[Any]], tuple[list[Any], list[Any]]]


def lower_scan_in_place(
    loop: Loop, step: Step, constants: Sequence[Any], state: Sequence[Any], arrays: Sequence[Any]
) -> Any:
    """Return the final state and the scan outputs of `loop`. `state[0]` is the iteration index."""
    operands, structure = jax.tree.flatten((constants, state, arrays))

    def run_reference_scan(*operands: Any) -> list[Any]:
        with jax.enable_x64(True):
            results = lower_scan(loop, step, *jax.tree.unflatten(structure, operands))
        return jax.tree.leaves(results)

    def run_in_place_scan(*operands: Any) -> list[Any]:
        constants, state, arrays = jax.tree.unflatten(structure, operands)
        with jax.enable_x64(True):
            outputs = [
                jnp.zeros(write.array.shape, write.array.dtype) for write in loop.scan_outputs
            ]
        leaves, leaf_structure = jax.tree.flatten((state, outputs, arrays, constants))
        carry_count = len(state) + len(outputs)
        overwrites = [len(state) <= index < carry_count for index in range(len(leaves))]

        def run_iteration(*leaves: Any) -> list[Any]:
            state, outputs, arrays, constants = jax.tree.unflatten(leaf_structure, leaves)
            next_state, rows = step(
                constants, state, [_read_row(array, state[0]) for array in arrays]
            )
            return [
                *next_state,
                *(_write_row(*pair, state[0]) for pair in zip(outputs, rows, strict=True)),
            ]

        def run_body(carried: list[Any], _: None) -> Any:
            return list(
                outlined_call.call_outlined_function(
                    run_iteration, [*carried, *leaves[carry_count:]], overwrites
                )
            ), None

        with jax.enable_x64(True):
            return lax.scan(run_body, leaves[:carry_count], None, loop.trip_count)[0]

    results = outlined_call.call_with_reference_derivative(
        run_reference_scan, run_in_place_scan, *operands
    )
    return results[: len(state)], results[len(state) :]


def _read_row(array: Any, index: Any) -> Any:
    return lax.dynamic_index_in_dim(array, index, 0, False, allow_negative_indices=False)


def _write_row(array: Any, row: Any, index: Any) -> Any:
    return lax.dynamic_update_index_in_dim(array, row, index, 0, allow_negative_indices=False)
