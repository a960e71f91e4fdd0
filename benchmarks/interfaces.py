"""Times each workload through each calling interface."""

import argparse
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import tensorflow as tf

import graphlax
from benchmarks import timing
from benchmarks.workloads import LOOPS, STRAIGHT_LINE

add_arguments = timing.add_size_argument
INTERFACES = "direct", "checks=False", "optimize=False", "jit", "vmap, per element", "grad"
VMAP_BATCH_SIZE = 2


def make_calls(
    function: Callable[..., Any], args: Sequence[Any]
) -> Iterator[tuple[Any, Sequence[Any]]]:
    f = graphlax.convert(tf.function(function)).trace(*args)
    first, *rest = args = jax.device_put(list(args))

    def apply_function(variables: Any, first: Any) -> Any:
        return f.apply(variables, first, *rest)[0]

    def compute_loss(variables: Any, first: Any) -> Any:
        return sum(
            jnp.sum(leaf.astype(float) ** 2)
            for leaf in jax.tree.leaves(apply_function(variables, first))
        )

    argnum = 0 if f.variables else 1
    yield f, args
    yield f.with_options(checks=False), args
    yield f.with_options(optimize=False), args
    yield jax.jit(apply_function), [f.variables, first]
    yield (
        jax.jit(jax.vmap(apply_function, (None, 0))),
        [f.variables, jnp.stack([first] * VMAP_BATCH_SIZE)],
    )
    yield jax.jit(jax.grad(compute_loss, argnum, allow_int=True)), [f.variables, first]


def main(options: argparse.Namespace) -> None:
    for size in options.size:
        timing.print_header(f"{size}, ms per call (first call, s)", *INTERFACES)
        ratios: dict[str, list[float]] = {key: [] for key in INTERFACES}
        for name, build in (LOOPS | STRAIGHT_LINE).items():
            if not options.is_selected(name):
                continue
            tf.keras.utils.set_random_seed(0)
            runs, first_call_seconds = {}, {}
            for interface, call in zip(
                INTERFACES, make_calls(*build(timing.SIZES[size])), strict=True
            ):
                run = timing.make_blocking_call(*call)
                runs[interface], _, first_call_seconds[interface], _ = timing.measure_first_call(
                    lambda run=run: run
                )
            times = timing.measure_seconds_per_call(runs)
            times["vmap, per element"] /= VMAP_BATCH_SIZE
            cells = (
                f"{timing.format_milliseconds(times[key])} ({first_call_seconds[key]:.1f})"
                for key in INTERFACES
            )
            timing.print_row(name, *cells)
            for key in INTERFACES:
                ratios[key].append(times[key] / times["direct"])
        for label, summarize in ("geometric mean", statistics.geometric_mean), ("maximum", max):
            timing.print_row(
                f"{label} over direct", *(f"{summarize(x):.2f}x" for x in ratios.values())
            )
