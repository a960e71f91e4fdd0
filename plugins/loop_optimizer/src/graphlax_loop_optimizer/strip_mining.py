"""Strip-mines a loop into a loop over tiles of iterations and a remainder loop."""

from collections.abc import Sequence
from typing import Any

from jax import lax

from graphlax.extend import (
    STEP_DTYPE,
    Builder,
    CompileConfig,
    Loop,
    Remarks,
    ValueMap,
    Var,
    make_constant,
)


def choose_tile_size(trip_count: int, max_size: int) -> int:
    """Return a tile size up to `max_size`, preferring a nearby one that divides `trip_count`."""
    max_size = min(max_size, trip_count // 2)
    sizes = range(max_size, max_size // 2, -1)
    # An even tile count can be partitioned across cores.
    return next(
        (size for divisor in (2, 1) for size in sizes if trip_count % (divisor * size) == 0),
        max_size,
    )


def strip_mine_loop(loop: Loop, size: int, config: CompileConfig) -> tuple[Builder, list[Var]]:
    """Tile `loop` by `size` iterations, and return the builder and the values of its outputs.

    `loop` must have no predicate carry.
    """
    builder, tile_size = config.make_builder(), make_constant(size, STEP_DTYPE)
    tile_count = builder.emit_call(lax.div, loop.limit, tile_size)
    tiled_iteration_count = builder.emit_call(lax.mul, tile_count, tile_size)
    arrays = [scan_input.array for scan_input in loop.scan_inputs]
    tiled_row_count = (
        int(tiled_iteration_count.value) if tiled_iteration_count.value is not None else 0
    )

    def build_inner_loop(
        builder: Builder,
        start: Var,
        trip_count: Var,
        state: Sequence[Var],
        scan_arrays: Sequence[Var],
    ) -> Loop:
        def build_iteration(
            builder: Builder, step: Var, currents: list[Var], rows: list[Var]
        ) -> Any:
            values = [builder.emit_call(lax.add, start, step), *currents, *rows]
            results = builder.copy_ops(
                loop.body, ValueMap(zip(loop.parameters, values, strict=True))
            ).map_values(loop.results)
            return results[: len(currents)], results[len(currents) :]

        return builder.build_loop(
            trip_count,
            state,
            build_iteration,
            loop.remarks,
            arrays=scan_arrays,
            reverse=loop.reverse,
        )

    def build_tile_loop(state: Sequence[Var]) -> Loop:
        def build_tile(
            builder: Builder, tile_index: Var, currents: list[Var], rows: list[Var]
        ) -> Any:
            inner_loop = build_inner_loop(
                builder,
                builder.emit_call(lax.mul, tile_index, tile_size),
                tile_size,
                currents,
                rows,
            )
            return [carry.final for carry in inner_loop.carries], [
                output.array for output in inner_loop.scan_outputs
            ]

        scan_arrays = [
            builder.emit_reshape(
                builder.emit_slice(x, 0, 0, tiled_row_count),
                (tiled_row_count // size, size, *x.shape[1:]),
            )
            for x in arrays
        ]
        remarks = Remarks(f"{loop.remarks.location}, outer loop over tiles")
        return builder.build_loop(
            tile_count, state, build_tile, remarks, arrays=scan_arrays, reverse=loop.reverse
        )

    def build_remainder_loop(state: Sequence[Var]) -> Loop:
        scan_arrays = [builder.emit_slice(x, 0, tiled_row_count, x.shape[0]) for x in arrays]
        return build_inner_loop(
            builder,
            tiled_iteration_count,
            builder.emit_call(lax.rem, loop.limit, tile_size),
            state,
            scan_arrays,
        )

    state, loops = [carry.initial for carry in loop.carries], {}
    loop_builders = (
        [build_tile_loop]
        if tiled_row_count == loop.trip_count
        else [build_remainder_loop, build_tile_loop]
        if loop.reverse
        else [build_tile_loop, build_remainder_loop]
    )
    for build_loop in loop_builders:
        loops[build_loop] = build_loop(state)
        state = [carry.final for carry in loops[build_loop].carries]
    stacked = [
        builder.emit_concatenate(
            [
                builder.emit_reshape(
                    loops[build_tile_loop].scan_outputs[i].array,
                    (tiled_row_count, *output.row.shape),
                ),
                *(
                    [loops[build_remainder_loop].scan_outputs[i].array]
                    if build_remainder_loop in loops
                    else []
                ),
            ],
            0,
        )
        for i, output in enumerate(loop.scan_outputs)
    ]
    return builder, [*state, *stacked, loop.limit]
